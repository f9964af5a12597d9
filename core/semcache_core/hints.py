"""What an application or adapter knows of a prompt: its question, and its state."""

import re
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from types import MappingProxyType

from semcache_core.scope import Binding
from semcache_core.types import Request, SetupError

bound_hints: ContextVar[Mapping[str, str]] = ContextVar(
    "semcache_hints", default=MappingProxyType({})
)


def asking(question: str) -> Binding[str]:
    """Name the question within a prompt built by hand. The rest is then matched exactly."""
    return Binding(bound_hints, {"question": _required("asking", question)})


def history_as(summary: str) -> Binding[str]:
    """Let a stable summary of state stand for the history, for questions matched by meaning."""
    return Binding(bound_hints, {"summary": _required("history_as", summary)})


def with_hints(request: Request) -> Request:
    hints = bound_hints.get()
    if "question" in hints and not request.context:
        request = around(request, hints["question"])
    return replace(request, summary=hints["summary"]) if "summary" in hints else request


def around(
    request: Request, question: str, fillings: Iterable[str] = (), *, answering: bool = False
) -> Request:
    """Cut the question out of the last message, if it is there, and keep the rest as context.

    `fillings` are the template's other values. `answering` says that the template is known to
    ask for an answer, not for work on the question's wording.
    """
    prompt = request.question
    if request.continuation or not question.strip() or prompt == question:
        return request
    # A document may quote the question, so each filling is blanked before it is looked for.
    template = prompt
    for filling in sorted(filter(None, fillings), key=len, reverse=True):
        if filling not in question:
            template = template.replace(filling, "\n" * len(filling))
    starts = [match.start() for match in re.finditer(re.escape(question), template)]
    if not starts:
        return request
    if template == prompt:  # with no fillings known, an earlier one may be in a document
        starts = starts[-1:]
    gaps = list(
        zip([0, *(start + len(question) for start in starts)], [*starts, None], strict=True)
    )
    return replace(
        request,
        question=question,
        context=[prompt[start:end] for start, end in gaps],
        template=None if answering else " ".join(template[start:end] for start, end in gaps),
    )


def _required(name: str, text: str) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise SetupError(f"{name}() needs a non-empty string.")
    return text
