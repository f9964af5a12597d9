"""The default judge: whether two answers say the same."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

from safetensors.numpy import load_file

from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.guards import veto
from semcache_core.matching.models.encoders import Deberta, same_odds
from semcache_core.matching.models.files import JUDGE_TUNING
from semcache_core.matching.vocabulary import FUNCTION_WORDS

READ_TOKENS = 127  # of each answer
AGREE, DIFFER = 1.0, -2.5  # log odds. Between the two, the judge cannot tell.
_CERTAIN = 6.0
_FEW_WORDS, _NEARLY_EQUAL = 12, 0.8
_DECISIVE = ("numbers", "identifiers", "negation", "opposite words")


class Agreement:
    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        self._model = Deberta(folder, load_file(JUDGE_TUNING))
        self.embed = embed
        self._remembered = lru_cache(8192)(self._log_odds)

    def __call__(self, a: str, b: str) -> bool | None:
        odds = (self.log_odds(a, b) + self.log_odds(b, a)) / 2
        return True if odds > AGREE else False if odds < DIFFER else None

    def distance(self, a: str, b: str) -> float:
        return distance(self.embed(a), self.embed(b))

    def log_odds(self, a: str, b: str) -> float:
        """Read in one order only, for half the time."""
        return self._remembered(a, b)

    def _log_odds(self, a: str, b: str) -> float:
        a, b = _without_shared(a, b)
        ours, theirs = (re.findall(r"\w+", text.lower()) for text in (a, b))
        short = max(len(ours), len(theirs)) <= _FEW_WORDS
        alike = SequenceMatcher(None, ours, theirs, autojunk=False).ratio() >= _NEARLY_EQUAL
        if (short or alike) and veto(a, b) in _DECISIVE[: 4 if alike else 2]:
            return -_CERTAIN
        first, second = (self._model.tokens(text)[:READ_TOKENS] for text in (a, b))
        odds = same_odds(self._model.logits([(first, second)]))
        # Where few words differ, each of them may be the whole point, as in a filled-in form.
        swapped = all({*x} - {*y} - FUNCTION_WORDS for x, y in [(ours, theirs), (theirs, ours)])
        return min(odds, 0.0) if swapped and (alike or max(len(ours), len(theirs)) < 5) else odds


def _without_shared(a: str, b: str) -> tuple[str, str]:
    """Sentences that both have say nothing of a difference, and could crowd it out."""
    ours, theirs = (re.split(r"(?<=[.!?])\s+|\n+", text.strip()) for text in (a, b))
    rests = [" ".join(s for s in x if s not in y) for x, y in [(ours, theirs), (theirs, ours)]]
    return (rests[0], rests[1]) if all(rests) else (a, b)
