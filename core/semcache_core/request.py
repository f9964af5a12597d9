"""A model call and its reply, in the terms that every adapter translates into."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, Literal

# "cut" is a stream that ended early; "other" is any reason that is not known to be whole.
Finish = Literal["complete", "truncated", "cut", "refused", "failed", "other"]
_ENCODED = re.compile(r"data:[\w/+.-]+;base64,|[A-Za-z0-9+/]{500}")


@dataclass(frozen=True)
class Request:
    """The whole input of a model call. Only the question is ever matched by meaning."""

    question: str
    model: str | None = None
    system: str | None = None
    # Earlier turns, as {"role": ..., "content": ...}, without ids or usage.
    history: Sequence[Mapping[str, Any]] = ()
    # Stands for the history where the question is matched by meaning.
    summary: str | None = None
    # What surrounds the question, such as retrieved content, in the order the model sees it.
    context: Sequence[str] = ()
    # The instructions within that context. They are read only to see if the wording matters.
    template: str | None = None
    # What the answer is made from, as {id: version or None}.
    sources: Mapping[str, str | None] = field(default_factory=dict)
    # As sent to the provider: temperature, tools and so on.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    output_schema: Any = None
    # Images, files and anything else that comes with the question.
    attachments: Sequence[Any] = ()
    # All else that tells one model from another. It is kept only as a digest.
    endpoint: Any = None
    # Names that the framework carries. They must agree with those of `scope()`.
    names: Mapping[str, object] = field(default_factory=dict)
    # The question is not the last turn: it is in the history, with what followed it.
    continuation: bool = False

    def texts(self) -> Iterator[str]:
        """All the text that the model reads, without encoded images and files."""
        yield from strings_in([self.question, self.system, self.context])
        yield from filterfalse(_ENCODED.match, strings_in([self.history, self.attachments]))


@dataclass(frozen=True)
class Usage:
    """Tokens. `cached` and `cache_write` are the parts of `input` in the provider's own cache."""

    input: int
    output: int
    cached: int = 0
    cache_write: int = 0
    counted_by: Literal["provider", "tiktoken", "estimate"] = "provider"


@dataclass(frozen=True)
class Reply:
    """An answer with what the write gate needs to know of it."""

    answer: Any
    finish: Finish = "complete"
    # What a person would read, one for each choice, where the answer is a larger structure.
    texts: Sequence[str] | None = None
    # Names of the tools called, apart from one that only carries the requested output.
    tool_calls: Sequence[str] = ()
    # A deterministic "nothing found", to be kept for the policy's `no_result_ttl`.
    no_result: bool = False
    usage: Usage | None = None  # None: the cache counts


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)
