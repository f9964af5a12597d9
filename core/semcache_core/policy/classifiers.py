"""The policy's models: small classifiers on words, and a tuned model that reads with care.

A small classifier sorts questions, with the help of their embedding. In answers and instructions
the grammar decides, so there it only picks out the passages that the tuned model then reads.
"""

import math
import re
import textwrap
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, JsonValue
from safetensors.numpy import load_file

from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import Deadline
from semcache_core.matching.models.defaults import model_pool
from semcache_core.matching.models.encoders import Deberta, same_odds
from semcache_core.matching.models.files import DEBERTA, FITTED, fingerprint
from semcache_core.matching.vocabulary import NUMBERS
from semcache_core.policy.calls import scanned

M = TypeVar("M", bound=BaseModel)
WEIGHTS = FITTED / "policy.safetensors"  # from training/fit_policy.py
TUNING = FITTED / "policy-tuning.safetensors"  # from training/tune_policy.py
PASSAGE_TOKENS = 80
BUCKETS = 1 << 16
CLASSES = {
    "question": (
        *("info", "report", "personal", "live", "action", "creative", "restricted"),
        *("records", "transform", "code", "followup", "chat", "foreign"),
    ),
    "instruction": ("answer", "transform"),
    "answer": ("general", "own", "failure"),
}
_PASSAGE_CHARACTERS, _READ_PASSAGES = 240, 3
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
# "The new one", "a second card" and "charged twice" state no figure.
_NO_COUNT = re.compile("one|first|second|twice|third|half|th$")
COUNTS = {word: digits for word, digits in NUMBERS.items() if not _NO_COUNT.search(word)}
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
        "0": " ".join(COUNTS),
    }.items()
    for word in words.split()
}


class Trait(NamedTuple):
    head: str  # the small classifier that picks out passages which may have it
    cue: str  # tells the tuned model what to look for
    suspicion: float  # below this, by the small classifier, a later passage is not read


TRAITS = {
    "own": Trait("answer", "", 0.02),
    "failure": Trait("answer", "refusal", 0.02),
    "transform": Trait("instruction", "order", 0.05),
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


class Inspector:
    """Looks for a trait in texts. Without the tuned model, it goes by their words alone."""

    def __init__(self, model: Deberta | None) -> None:
        self._model = model
        self._pool = model_pool("policy's model")
        self._known: Memo[tuple[str, str], float] = Memo(8192)
        self.name = fingerprint(WEIGHTS)[:6] + (fingerprint(TUNING)[:6] if model else "")

    def chance(
        self, trait: str, texts: Sequence[str], deadline: Deadline, *, read_first: bool = False
    ) -> Steps[float]:
        """The highest probability of the trait in any text. Only a few suspects are read."""
        scores = yield from scanned(texts, partial(_suspicions, trait, texts), deadline)
        if not self._model:
            return max(scores.values(), default=0)
        suspects = [text for text in scores if scores[text] > TRAITS[trait].suspicion]
        chosen = [*texts[:read_first], *sorted(suspects, key=lambda text: -scores[text])]
        highest = 0.0
        for text in list(dict.fromkeys(chosen))[:_READ_PASSAGES]:
            if (found := self._known.get((trait, text))) is None:
                found = yield from deadline.spend(self._pool, partial(self._read, trait, text))
            if trait == "own":
                found = _pooled(found, scores[text], len(scores))
            highest = max(highest, found)
        return highest

    def restored(self, kind: type[M], recorded: JsonValue) -> M | None:
        """What was recorded of a text, if these models made it, and with no less care."""
        if isinstance(recorded, dict) and str(recorded.get("by")).startswith(self.name):
            return kind.model_validate(recorded)
        return None

    def _read(self, trait: str, text: str) -> float:
        assert self._model
        if (found := self._known.get((trait, text))) is None:  # or it was read while we waited
            pair = self._model.tokens(text)[:PASSAGE_TOKENS], self._model.tokens(TRAITS[trait].cue)
            found = round(1 / (1 + math.exp(-same_odds(self._model.logits(*pair)))), 3)
            self._known.put((trait, text), found)
        return found


def tuned_inspector(folder: Path | None) -> Inspector:
    return Inspector(Deberta(DEBERTA.locate(folder), load_file(TUNING)))


@cache
def plain_inspector() -> Inspector:
    return Inspector(None)


def passages(text: str) -> list[str]:
    """The text in runs of whole sentences, each short enough for the tuned model."""
    found = [""]
    for sentence in sentences(text):
        # In even parts, since a few words that are left over would be misread.
        even = len(sentence) // (len(sentence) // _PASSAGE_CHARACTERS + 1) + 20
        for part in textwrap.wrap(sentence, min(even, _PASSAGE_CHARACTERS)):
            if len(found[-1]) + len(part) > _PASSAGE_CHARACTERS:
                found.append("")
            found[-1] = f"{found[-1]} {part}".lstrip()
    return list(filter(None, found))


def sentences(text: str) -> list[str]:
    return [piece.strip() for piece in _SENTENCE_END.split(text) if piece.strip()]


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


def tells_of_a_time(text: str) -> bool:
    """Whether it has a verb in the past, or names a day or a part of one."""
    return any(_part(word, bool) in ("-ed", "-when") for word in words_in(text))


def is_english_word(word: str) -> bool:
    """Whether it is in everyday use in lower case, as names and foreign words are not."""
    return hashed(word) in _vocabulary()


def hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _pooled(read: float, suspicion: float, among: int) -> float:
    """The two models err in different places, and of many passages one is likelier to mislead."""
    sure, rough = ((chance + 1e-4) / (1 - chance + 1e-4) for chance in (read, suspicion))
    odds = math.sqrt(sure * math.sqrt(rough) / among)
    return round(odds / (1 + odds), 3)


def _suspicions(trait: str, texts: Sequence[str]) -> dict[str, float]:
    head = TRAITS[trait].head
    return {
        text: max((probabilities(head, part)[trait] for part in sentences(text)), default=0)
        for text in texts
    }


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
