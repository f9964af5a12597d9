"""Small fitted classifiers on a text's words and, where there is one, its embedding."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, JsonValue
from safetensors.numpy import load_file

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.models.files import FITTED, fingerprint
from semcache_core.policy.calls import scanned

M = TypeVar("M", bound=BaseModel)
WEIGHTS = FITTED / "policy.safetensors"  # from training/fit_policy.py
BUCKETS = 1 << 16
CLASSES = {
    "question": (
        *("info", "report", "personal", "live", "action", "creative", "restricted"),
        *("transform", "code", "followup", "chat", "foreign"),
    ),
    "instruction": ("answer", "transform"),
    "answer": ("general", "own", "failure"),
}
_SUSPECTS, _SUSPICION = 3, 0.02
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
GRAMMAR = frozenset(
    """a an the this that these those it its there here i im ive id ill me my mine we weve were well
    us our you youre youve youll your yours he she they them their his her is are am was be been
    being has have had do does did not no isnt arent wasnt hasnt havent dont doesnt didnt cant
    cannot wont couldnt thats theres to of for in on at by from with about as and or but so because
    since until after before if when once unless whether what whats which who where why how can
    could will would should may might must please just already still yet now want need like help
    any each every all some only up out""".split()
)
# Words that play the same part in a sentence, whatever its subject.
_ROLES = {
    word: role
    for role, words in {
        "-ed": """sent made took taken went gone came left paid got found put set done gave given
            held kept lost bought sold spent told ran froze frozen hit met saw seen began broke
            broken chose fell rose won wrote written withdrew stuck""",
        "-when": """today tonight tomorrow yesterday ago currently morning afternoon evening noon
            overnight monday tuesday wednesday thursday friday saturday sunday january february
            march april june july august september october november december""",
        "-often": """usually typically normally often generally sometimes always probably likely
            commonly automatically most many possibly perhaps depends depending""",
        "0": "two three four five six seven eight nine ten eleven twelve twenty thirty hundred",
    }.items()
    for word in words.split()
}


def probabilities(head: str, text: str, embedding: Vector | None = None) -> dict[str, float]:
    """The probability of each of the head's classes."""
    weights, found = _weights(), features(text, is_english_word)
    name = f"{head}.words" if embedding is None else f"{head}.both"
    logits = weights[name][found].sum(axis=0, dtype=np.float32) / len(found) ** 0.5
    logits += weights[f"{name}.bias"]
    if embedding is not None:
        logits += embedding @ weights[f"{name}.embedding"]
    odds = np.exp(logits - logits.max())
    return dict(zip(CLASSES[head], (odds / odds.sum()).tolist(), strict=True))


def likeliest(
    head: str, label: str, texts: Iterable[str], embedder: Embedder | None, deadline: Deadline
) -> Steps[float]:
    """The highest probability of the label in any text. Only a few suspects are embedded."""
    texts = set(texts)
    scores = yield from scanned(texts, partial(_scored, head, label, texts), deadline)
    suspects = [(score, text) for score, text in scores[:_SUSPECTS] if score > _SUSPICION]
    highest = 0.0
    for score, text in suspects:
        embedding = (yield from embedder.embed(text, deadline)) if embedder else None
        highest = max(highest, probabilities(head, text, embedding)[label] if embedder else score)
    return highest


def sentences(text: str) -> list[str]:
    return [piece.strip()[:400] for piece in _SENTENCE_END.split(text) if piece.strip()]


@cache
def version(embedder: Embedder | None) -> str:
    """Names the models that read a text: these weights, with or without the embedder."""
    return fingerprint(WEIGHTS)[:8] + ("+" if embedder else "")


def restored(kind: type[M], recorded: JsonValue, embedder: Embedder | None) -> M | None:
    """What was recorded of a text, if these models made it, and as carefully as we would."""
    if isinstance(recorded, dict) and str(recorded.get("by")).startswith(version(embedder)):
        return kind.model_validate(recorded)
    return None


def features(text: str, known: Callable[[str], bool]) -> list[int]:
    """Hashed runs of words, and of the sentence's outline, which carries over to new subjects."""
    words = words_in(text)
    outline = [part for part, _ in groupby(_part(word, known) for word in words)]
    grams = {*_runs(words, 3), *(f"~{run}" for run in _runs(outline, 4))}
    grams |= {part for word in words for part in (f"{word[:4]}-", f"-{word[-3:]}")}
    marks = ["<", *(part for part in outline if part != "-")]
    grams |= {f"{a}..{b}" for i, a in enumerate(marks) for b in marks[i + 1 : i + 5]}
    return sorted({hashed(gram) % BUCKETS for gram in grams})


def words_in(text: str) -> list[str]:
    """Case, punctuation and the value of a number play no part."""
    plain = re.sub(r"\d+(?:[.,:]\d+)*", "0", re.sub("['\u2019]", "", text.lower()))
    return re.findall(r"\w+|[$%]", re.sub("[€£]", "$", plain))


def is_english_word(word: str) -> bool:
    """Whether it is in everyday use in lower case, as names and foreign words are not."""
    return hashed(word) in _vocabulary()


def hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _scored(head: str, label: str, texts: Iterable[str]) -> list[tuple[float, str]]:
    return sorted(((probabilities(head, text)[label], text) for text in texts), reverse=True)


def _part(word: str, known: Callable[[str], bool]) -> str:
    if word in GRAMMAR or word in "$%":
        return word
    if role := _ROLES.get(word):
        return role
    if "0" in word:
        return "0"
    return next((f"-{e}" for e in ("ed", "ing") if word.endswith(e)), "-" if known(word) else "?")


def _runs(words: list[str], longest: int) -> Iterator[str]:
    marked = ["<", *words, ">"]
    for n in range(1, longest + 1):
        yield from (" ".join(marked[i : i + n]) for i in range(len(marked) - n + 1))


@cache
def _weights() -> dict[str, Any]:
    return load_file(WEIGHTS)


@cache
def _vocabulary() -> frozenset[int]:
    return frozenset(_weights()["vocabulary"].tolist())
