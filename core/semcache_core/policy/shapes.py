"""Prompts whose exact wording matters, or that are more than a question."""

import re
import threading
from collections.abc import Iterator

from cachetools import LRUCache, cached

from semcache_core.matching.wording import trim
from semcache_core.policy.classifier import orders_a_transformation
from semcache_core.request import Request, strings_in

_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_LABEL = re.compile(
    r"\b(?:context|document|passage|source|text|input|answer|assistant|human|user)s?\s?:\s"
    r"|(?<!^)(?<!quick )\b(?:question|query|q):|</\w+>",
    re.IGNORECASE,
)
_ASKED = re.compile(r".*\b(?:question|query|q|human|user):\s*([^\n]+)", re.IGNORECASE | re.DOTALL)
_CODE = re.compile(r"```|\n[ \t]+\S|[{}]|\);|==|=>|\bdef \w+\(|\bSELECT\b.+\bFROM\b")
_TRANSFORM = re.compile(
    r"(?:^|[.?!:,] |\b(?:you|please|to|and|then|will|must|should|only|always) )"
    r"(?:translate|proofread|rewrite|rephrase|paraphrase|classify|categori[sz]e|transcribe)\b"
    r"|^(?:summari[sz]e|extract|correct|spell|reformat|repeat|echo)\b"
    r"|\b(?:fix|correct|check) (?:\w+ ){0,2}(?:grammar|spelling|typos?)\b",
    re.IGNORECASE,
)
_HOW_TO = re.compile(r"how (?:do|can|to)\b[^:\"'`]*$", re.IGNORECASE)
_STANDING_ORDER = re.compile(
    r"\b(?:from now|every|each|whatever|anything|all my|next|following)", re.I
)
_ORDER = re.compile(
    r"(?<!not )(?<!never )\b(?:translat|proofread|rewrit|rephras|paraphras|classif|transcrib|echo)"
    r"(?:e|es|y|ies|s)?\b|\b(?:translator|proofreader|classifier|converter|summari[sz]er)\b"
    r"|\b(?:translation|classification|extraction|summari[sz]ation) (?:model|engine|system|bot)"
    r"|\b(?:summari[sz]e|extract|correct|fix|label)s? (?:\S+ ){0,6}"
    r"(?:user's|input|message|text|following|grammar|spelling)\b",
    re.IGNORECASE,
)
_OPENING_SENTENCES = 5
_INSTRUCTION_CHARACTERS = 20_000  # past this, a system prompt is documents


def wording_matters(question: str) -> str | None:
    text = trim(question)
    if _CODE.search(question):
        return "the prompt holds code"
    if _LABEL.search(text) or ("\n" in question.strip() and re.search(r"[.?!:] ", text)):
        return "the question cannot be told from its context"
    if _TRANSFORM.search(text) and not _HOW_TO.match(text):
        return "the text is to be transformed"
    return None


def asked_part(prompt: str) -> str:
    """The best guess at the request within a long or composite prompt."""
    tail = prompt[-2000:].strip()
    labelled = _ASKED.match(tail)
    return (labelled[1] if labelled else tail.rpartition("\n")[2])[-400:]


def told_to_transform(request: Request) -> bool:
    """Whether the system prompt, or an earlier turn, makes the user's text material to work on."""
    return any(map(_orders_transformation, _instructions(request)))


def _instructions(request: Request) -> Iterator[str]:
    if request.system:
        yield request.system
    for turn in request.history:
        for text in strings_in(turn.get("content")):
            if turn.get("role") in ("system", "developer") or (
                turn.get("role") == "user"
                and (_TRANSFORM.search(text[:500]) or _STANDING_ORDER.search(text[:500]))
            ):
                yield text


@cached(LRUCache(1024), key=hash, lock=threading.Lock())
def _orders_transformation(instructions: str) -> bool:
    pieces = _SENTENCE_END.split(instructions[:_INSTRUCTION_CHARACTERS])
    sentences = [piece for piece in pieces if piece.strip()]
    opening = sentences[:_OPENING_SENTENCES]
    # Further down, a sentence is more likely a retrieved document's than an order.
    return any(_ORDER.search(s) or orders_a_transformation(s) > 0.6 for s in opening) or any(
        orders_a_transformation(s) > 0.85 for s in sentences[_OPENING_SENTENCES:]
    )
