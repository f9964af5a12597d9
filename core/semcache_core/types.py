"""The plain values that every part shares: errors, requests, replies, results and events."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, Literal


class SetupError(ValueError):
    """An option or a store that cannot work. The message names the fix."""


class StoreError(RuntimeError):
    """A change that had to reach the store, such as an invalidation, did not."""


class Bypass(Exception):
    """Inside the cache: this request or answer is not for it, for the reason given."""

    def __init__(self, reason: str, intent: str | None = None) -> None:
        super().__init__(reason)
        self.intent = intent


class Fault(Exception):
    """Inside the cache: a part of it failed. The message holds no text of the request."""


class Busy(Fault):
    """Inside the cache: a model or the store has more work than the request can wait for."""


# "cut" is a stream that ended early; "other" is any reason that is not known to be whole.
Finish = Literal["complete", "truncated", "cut", "refused", "failed", "other", "unreadable"]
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
    # The server that is called. One that is not a known provider's may know who is asking.
    host: str | None = None
    # Options of `control()` that came with this one call.
    control: Mapping[str, object] = field(default_factory=dict)

    def texts(self) -> list[str]:
        """All the text that the model reads, without encoded images and files."""
        texts = [self.question]
        if self.system or self.context:
            texts += strings_in([self.system, self.context])
        if self.history or self.attachments:
            texts += filterfalse(_ENCODED.match, strings_in([self.history, self.attachments]))
        return texts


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


def strings_in(value: object) -> list[str]:
    """In order, at any depth. A long history makes this the commonest loop of a request."""
    found: list[str] = []
    _gather([value], found)
    return found


def _gather(values: Iterable[object], found: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, (dict, Mapping)):  # the first is far quicker to test
            _gather(value.values(), found)
        elif isinstance(value, (list, tuple)):
            _gather(value, found)


Z95 = 1.96  # standard deviations to each side of a 95% interval
Outcome = Literal["exact", "semantic", "miss", "bypass"]
ArmName = Literal["control", "cached"]
Verdict = Literal["right", "wrong", "cannot_tell", "skipped"]
AlertKind = Literal["hit_rate_jump", "wrong_scope", "stale_source", "distance_drift", "false_hits"]


@dataclass(frozen=True)
class Alert:
    kind: AlertKind
    message: str


@dataclass(frozen=True)
class Candidate:
    question: str
    distance: float
    verdict: str
    confidence: float | None = None  # the verifier's, if it was asked
    risk: float | None = None  # of a wrong answer, as learned under an error budget


@dataclass(frozen=True)
class Estimate:
    """The share of semantic hits that are wrong now, with its 95% interval."""

    budget: float
    labels: int
    error: float | None = None  # None until matches are served by what was learned
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.error is None:
            return "not estimated yet"
        return f"{self.error:.2%} ({self.low:.2%} to {self.high:.2%})"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str
    answer: Any = None
    distance: float | None = None  # to the match or, on a miss, to the nearest entry
    matched: str | None = None
    age: float | None = None
    entry_id: str | None = None
    intent: str | None = None
    candidates: tuple[Candidate, ...] = ()
    stored: bool = False
    not_stored_because: str | None = None
    match: str | None = None  # names the two questions, unless it is the scope's own exact hit
    arm: ArmName | None = None  # in shadow mode
    estimate: Estimate | None = None  # under an error budget
    observation: str | None = field(default=None, repr=False)  # for `report_bad_hit`
    published: bool = False  # the hit is an answer that an operator published

    @property
    def hit(self) -> bool:
        return self.outcome in ("exact", "semantic")

    def __str__(self) -> str:
        lines = [f"{self.outcome}: {self.reason}"]
        for c in self.candidates:
            risk = "" if c.risk is None else f" (risk {c.risk:.2%})"
            lines.append(f"  {c.distance:.3f}  {c.question!r}: {c.verdict}{risk}")
        if e := self.estimate:
            lines.append(f"  error budget {e.budget:.2%}; error {e}, from {e.labels:,} labels")
        if self.not_stored_because:
            lines.append(f"  not stored: {self.not_stored_because}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Event:
    outcome: Outcome
    reason: str
    scope: str | None
    intent: str | None
    arm: ArmName | None
    distances: tuple[float, ...]
    entry_id: str | None
    age: float | None
    seconds: float  # in the lookup, not in the model
    seconds_in_all: float
    stored: bool
    not_stored_because: str | None
    tokens_saved: int  # by a hit or, otherwise, by the provider's prefix cache
    cost_saved: float | None  # None without a price for the model
    seconds_saved: float
    alerts: tuple[Alert, ...]  # raised since the last event
    audits: tuple[Verdict, ...]  # ended since the last event
    question: str | None  # only with `text_in_events`


# Not `matched` or `candidates`: they hold what other people asked, and a reply goes to the asker.
_FIELDS = """hit outcome reason distance age entry_id intent stored not_stored_because match
    published observation""".split()
# The keys and attributes that lead from a framework's reply to its details.
_PLACES = """semcache response_metadata message generation_info additional_kwargs raw
    response""".split()
_DEEPEST = 4


def details_of(result: Result) -> dict[str, Any]:
    """What every adapter puts on its replies, under the name `semcache`."""
    return {name: getattr(result, name) for name in _FIELDS}


def find_details(reply: object, depth: int = _DEEPEST) -> Mapping[str, Any] | None:
    """The details in a `Result`, in any adapter's reply, or given as they are."""
    if isinstance(reply, Result):
        return details_of(reply)
    if isinstance(reply, Mapping) and "outcome" in reply and "semcache" not in reply:
        return reply
    for place in _PLACES if depth and reply is not None else ():
        inner = reply.get(place) if isinstance(reply, Mapping) else getattr(reply, place, None)
        if details := find_details(inner, depth - 1):
            return details
    return None
