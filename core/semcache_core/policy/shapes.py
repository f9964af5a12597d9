"""Prompts whose exact wording matters, or that are more than a question."""

import re
import threading
from collections.abc import Iterator, Mapping
from itertools import pairwise

from cachetools import LRUCache, cached
from pydantic import BaseModel

from semcache_core.matching.wording import trim
from semcache_core.policy.classifier import orders_a_transformation
from semcache_core.types import Request, strings_in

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
_POINTING = re.compile(
    r"\b(?:he|she|they|him|her|them|his|hers|its|their|this|these|those|else|others?|another"
    r"|also|too|again|instead|then|same|former|latter|above|previous|next)\b"
    r"|\b(?:it|that|there|one)\W*$|(?<!\bis )(?<!\bdoes )\bit\b"
    r"|^\W*(?:and|but|or|so|(?:what|how) about)\b",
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
_THE_QUESTION = re.compile(r"(?i)\b(?:this|the|following) (?:user's )?(?:question|query)\b")
_ANSWER_IT = re.compile(
    r"(?i)\b(?:answer\w*|respon\w+|reply to|address|help\w*) (?:\S+ ){0,4}(?:question|query)"
)
_OPENING_SENTENCES = 5
_INSTRUCTION_CHARACTERS = 20_000  # past this, a system prompt is documents


def mixed_with_context(question: str) -> bool:
    text = trim(question)
    return bool(_LABEL.search(text) or ("\n" in question.strip() and re.search(r"[.?!:] ", text)))


def leans_on_history(question: str) -> bool:
    return bool(_POINTING.search(question))


def wording_matters(question: str) -> str | None:
    text = trim(question)
    if _CODE.search(question):
        return "the prompt holds code"
    if _TRANSFORM.search(text) and not _HOW_TO.match(text):
        return "the text is to be transformed"
    return None


def asked_parts(prompt: str) -> list[str]:
    """Where the request may be, within a long or composite prompt."""
    prompt = prompt.strip()
    if labelled := _ASKED.match(prompt[-2000:]):
        return [labelled[1][-400:]]
    head = [line[:400] for line in prompt[:2000].split("\n") if line.strip()]
    tail = [line[-400:] for line in prompt[-2000:].split("\n") if line.strip()]
    return list(dict.fromkeys([*head[:2], *tail[-2:]]))


def told_to_transform(request: Request) -> bool:
    """Whether the system prompt, or an earlier turn, makes the user's text material to work on."""
    template = request.template or ""
    about_the_question = _THE_QUESTION.search(template) and not _ANSWER_IT.search(template)
    ordered = any(map(_orders_transformation, _instructions(request)))
    return bool(ordered or about_the_question or _shown_by_example(request))


def _shown_by_example(request: Request) -> bool:
    """Earlier replies that all mirror their prompts' length and end mark are examples to follow."""
    examples = [
        (str(asked["content"]), str(replied["content"]))
        for asked, replied in pairwise(request.history)
        if (asked.get("role"), replied.get("role")) == ("user", "assistant")
    ]
    mirrored = all(
        len(a) < 2 * len(b) < 4 * len(a) and a.endswith("?") == b.endswith("?") for a, b in examples
    )
    return mirrored and (len(examples) > 1 or any(a.endswith("?") for a, _ in examples))


def _descriptions(schema: object) -> Iterator[str]:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    for key, value in schema.items() if isinstance(schema, Mapping) else ():
        if key == "description" and isinstance(value, str):
            yield value
        yield from _descriptions(value)


def _instructions(request: Request) -> Iterator[str]:
    yield from filter(None, [request.system, request.template])
    yield from _descriptions(request.output_schema)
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
