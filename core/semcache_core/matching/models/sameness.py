"""The default verifier: the tuned cross-encoder, weighed with what the questions' words show."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors.numpy import load_file

from semcache_core._runtime.digests import digest
from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.guards import stems, veto
from semcache_core.matching.models.encoders import Deberta, EarlyExit, same_odds
from semcache_core.matching.models.files import FITTED, VERIFIER_TUNING, fingerprint
from semcache_core.matching.models.lexicon import Lexicon, plain_words
from semcache_core.matching.wording import canonical, standardised, trim

WEIGHTS = FITTED / "verifier.json"
_MOST_TOKENS = 125
_EARLY_NO, _EARLY_YES = -0.6, 3.3  # log odds, past which the upper layers are not run
_CLEARLY_NOT, _CLEARLY_SO = 2.1, 2.8  # and past which the other order is not read
_HIDDEN_VETO, _ONE_WORD_REPLACED = -1.7, -0.6  # log odds: traps that the model takes too lightly

Signals = dict[str, float]


class Sameness:
    """Measures distance with the default embedder itself, so it suits any cache's embedder."""

    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        tuning = load_file(VERIFIER_TUNING)
        self._model, self._exit = Deberta(folder, tuning), EarlyExit(tuning)
        self._lexicon = Lexicon(self._model.tokens)
        self._embed = embed
        self._weights: Signals = json.loads(WEIGHTS.read_bytes())
        files = VERIFIER_TUNING, WEIGHTS, *Deberta.GRAPHS, EarlyExit.GRAPH
        bounds = _EARLY_NO, _EARLY_YES, _CLEARLY_NOT, _CLEARLY_SO
        self.name = digest(*map(fingerprint, files), bounds, _HIDDEN_VETO, _ONE_WORD_REPLACED)

    def __call__(self, stored: str, asked: str, apart: float | None = None) -> float:
        """The probability that one answer serves both. `apart` is their distance, if known."""
        a, b = self.as_meant(stored, asked)
        as_embedded = (a, b) == (trim(stored), trim(asked))
        if not (signals := self.signals(a, b, apart if as_embedded else None)):
            return 0.0
        weight = self._weights["log_odds"]
        rest = sum(self._weights[name] * value for name, value in signals.items())
        ours, theirs = stems(plain_words(a)), stems(plain_words(b))
        rest += _HIDDEN_VETO * self._hides_a_veto(a, b)
        rest += _ONE_WORD_REPLACED * _one_replaced(ours, theirs)
        estimates = (rest + weight * estimate for estimate in self.estimates(a, b))
        odds = next(estimates)
        # The lower layers see little of how words are composed.
        if not (odds < _EARLY_NO or (odds > _EARLY_YES and _in_one_order(ours, theirs))):
            odds = next(estimates)
            odds = next(estimates) if _CLEARLY_NOT < odds < _CLEARLY_SO else odds
        return 1 / (1 + math.exp(-odds))

    def as_meant(self, a: str, b: str) -> tuple[str, str]:
        a, b = standardised(a), standardised(b)
        return self._lexicon.respelled(a, b), self._lexicon.respelled(b, a)

    def estimates(self, a: str, b: str) -> Iterator[float]:
        """Ever better log odds: from the lower layers, from all of them, and from both orders."""
        ours, theirs = self._tokens(a), self._tokens(b)
        yield self._exit(states := self._model.partway(ours, theirs))
        yield (forward := same_odds(self._model.finished(states)))
        yield (forward + same_odds(self._model.logits(theirs, ours))) / 2

    def signals(self, a: str, b: str, apart: float | None = None) -> Signals:
        """What is cheap to know. Empty for a pair that the model is not to be trusted with."""
        if len(self._tokens(a) + self._tokens(b)) > _MOST_TOKENS or self._lexicon.look_alike(a, b):
            return {}
        apart = distance(self._embed(a), self._embed(b)) if apart is None else apart
        return {"constant": 1.0, "distance": apart}

    def _hides_a_veto(self, a: str, b: str) -> bool:
        """Lower case and typing errors can hide a difference from the guards."""
        return veto(self._lexicon.capitalised(a), self._lexicon.capitalised(b)) is not None

    def _tokens(self, text: str) -> list[int]:
        return self._model.tokens(canonical(text))


def _in_one_order(ours: list[str], theirs: list[str]) -> bool:
    return [stem for stem in ours if stem in theirs] == [stem for stem in theirs if stem in ours]


def _one_replaced(ours: list[str], theirs: list[str]) -> bool:
    return len({*ours} - {*theirs}) == len({*theirs} - {*ours}) == 1
