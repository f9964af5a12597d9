"""What an application knows of a call, and the cache cannot see: its question, state and needs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, ValidationError
from pydantic.dataclasses import dataclass

from semcache_core._runtime.blocks import Block, bound
from semcache_core.types import Bypass, Request, SetupError


@dataclass(frozen=True, config={"extra": "forbid"})
class Control:
    refresh: StrictBool = False
    skip: StrictBool = False
    ttl: Annotated[float, Field(gt=0, le=1e9, strict=True)] | None = None
    max_age: Annotated[float, Field(ge=0, strict=True)] | None = None
    match: Literal["exact", "meaning"] | None = None
    published: StrictBool | None = None


_AS_USUAL = Control()


def control(
    *,
    refresh: bool | None = None,
    skip: bool | None = None,
    ttl: float | None = None,
    max_age: float | None = None,
    match: Literal["exact", "meaning"] | None = None,
    published: bool | None = None,
) -> Block:
    """Steer the cache for the calls in this block. Options left out keep an outer block's value.

    `refresh` asks the model and replaces the entry that would have been served. `skip` neither
    reads nor writes. `ttl` is the life of what is stored, and `max_age` the oldest that is served.
    `match="meaning"` vouches that the text is a general question. `published` says that the call
    answers a person. No option lifts the rules on scope, secrets or the kill switch.
    """
    options = _given(locals())
    Control(**options)
    return Block("control", options)


def control_of(request: Request) -> Control:
    """A call's own options come before those of the blocks around it."""
    try:
        options = bound("control") | (_given(request.control) if request.control else {})
        return Control(**options) if options else _AS_USUAL
    except (ValidationError, AttributeError, TypeError):
        raise Bypass("the call's semcache options are not those of control()") from None


def asking(question: str) -> Block:
    """Name the question within a prompt built by hand. The rest is then matched exactly."""
    return Block("hints", {"question": _required("asking", question)})


def history_as(summary: str) -> Block:
    """Let a stable summary of state stand for the history, for questions matched by meaning."""
    return Block("hints", {"summary": _required("history_as", summary)})


def with_hints(request: Request) -> Request:
    hints = bound("hints")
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
    template = _blanked(prompt, [part for part in fillings if part and part not in question])
    gaps = template.split(question)
    if len(gaps) == 1:
        return request
    if template == prompt:  # with no fillings known, an earlier one may be in a document
        gaps = [question.join(gaps[:-1]), gaps[-1]]
    context, start = [], 0
    for gap in gaps:
        context.append(prompt[start : start + len(gap)])
        start += len(gap) + len(question)
    return replace(
        request, question=question, context=context, template=None if answering else " ".join(gaps)
    )


def _blanked(text: str, fillings: Iterable[str]) -> str:
    """With line ends in place of each filling, the longest first."""
    left = _unblanked(text)
    for filling in sorted(fillings, key=len, reverse=True):
        # Documents come joined and also one by one. Once they are gone, none needs a search.
        if 0 < (size := _unblanked(filling)) <= left and len(parts := text.split(filling)) > 1:
            text = ("\n" * len(filling)).join(parts)
            left -= size * (len(parts) - 1)
    return text


def _unblanked(text: str) -> int:
    return len(text) - text.count("\n")


def _required(name: str, text: str) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise SetupError(f"{name}() needs a non-empty string.")
    return text


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def control_in(headers: Mapping[str, object]) -> dict[str, object]:
    """The options of `control` that a `Cache-Control` header asks for."""
    value = next((str(headers[name]) for name in headers if name.lower() == "cache-control"), "")
    parts = (directive.partition("=") for directive in value.lower().split(","))
    asked = {name.strip(): argument.strip(' "') for name, _, argument in parts}
    if "no-store" in asked:
        return {"skip": True}
    # As in HTTP, an age that cannot be read makes every entry too old.
    age = re.fullmatch(r"0*[1-9][0-9]{0,17}", asked.get("max-age", ""))
    if "no-cache" in asked or ("max-age" in asked and not age):
        return {"refresh": True}
    return {"max_age": int(age[0])} if age else {}
