"""The default judge: whether two answers say the same."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from semcache_core.matching.guards import veto
from semcache_core.models.deberta import Deberta
from semcache_core.models.files import FITTED
from semcache_core.models.odds import CONTRADICTION, Logistic, log_odds
from semcache_core.models.sameness import Sameness
from semcache_core.vectors import Vector, distance

WEIGHTS = FITTED / "judge.json"
# The probability that the answers differ. Between the two, the judge cannot tell.
AGREE_BELOW, DIFFER_ABOVE = 0.5, 0.93
_OPENING_WORDS, _SENTENCE_WORDS, _MOST_SENTENCES = 40, 40, 16


class Agreement:
    """Compares the answers' subjects, and looks for a sentence that contradicts its twin."""

    def __init__(self, folder: Path, sameness: Sameness, embed: Callable[[str], Vector]) -> None:
        self._entailment = Deberta(folder, {})  # as published: our tuning is for questions
        self._sameness, self._embed = sameness, embed
        self._weigh = Logistic(WEIGHTS)

    def __call__(self, a: str, b: str) -> bool | None:
        sentences = max(len(_sentences(a)), len(_sentences(b)))
        if sentences == 1 and veto(a[:500], b[:500]) in ("numbers", "identifiers"):
            return False
        differ = self._weigh(self.signals(a, b))
        if differ > DIFFER_ABOVE:
            return False
        return True if differ < AGREE_BELOW and sentences <= _MOST_SENTENCES else None

    def signals(self, a: str, b: str) -> dict[str, float]:
        ours, theirs = (_sentences(text)[:_MOST_SENTENCES] for text in (a, b))
        alike = np.array(list(map(self._embed, ours))) @ np.array(list(map(self._embed, theirs))).T
        twins = {*enumerate(alike.argmax(1)), *((i, j) for j, i in enumerate(alike.argmax(0)))}
        logits = [
            self._entailment.logits(ours[i], theirs[j]) for i, j in twins if ours[i] != theirs[j]
        ]
        against = [log_odds(x, CONTRADICTION) for x in logits if x is not None]
        openings = (" ".join(text.split()[:_OPENING_WORDS]) for text in (a, b))
        return {
            "constant": 1.0,
            "distance": distance(self._embed(a), self._embed(b)),
            "same_subject": self._sameness.signals(*openings).get("log_odds", 0.0),
            "contradiction": max(against, default=-6.0),
        }


def _sentences(text: str) -> list[str]:
    pieces = re.split(r"(?<=[^\d][.!?])\s+|\n", text)
    words = (re.sub(r"^\s*(?:\d+[.)]|[-*•])\s", "", piece).split() for piece in pieces)
    return [" ".join(sentence[:_SENTENCE_WORDS]) for sentence in words if sentence] or [text]
