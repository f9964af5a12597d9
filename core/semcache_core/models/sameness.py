"""The default verifier: the tuned cross-encoder, weighed with the questions' distance."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from safetensors.numpy import load_file

from semcache_core.matching.wording import canonical, trim
from semcache_core.models.deberta import Deberta
from semcache_core.models.files import FITTED
from semcache_core.models.odds import ENTAILMENT, Logistic, log_odds
from semcache_core.vectors import Vector, distance

TUNING, WEIGHTS = FITTED / "verifier.safetensors", FITTED / "verifier.json"


class Sameness:
    """Measures distance with the default embedder itself, so it suits any cache's embedder."""

    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        self._model = Deberta(folder, load_file(TUNING))
        self._embed = embed
        self._weigh = Logistic(WEIGHTS)
        self.name = hashlib.sha256(TUNING.read_bytes() + WEIGHTS.read_bytes()).hexdigest()

    def __call__(self, a: str, b: str) -> float:
        """The probability that one answer serves both."""
        signals = self.signals(a, b)
        return self._weigh(signals) if signals else 0.0

    def signals(self, a: str, b: str) -> dict[str, float]:
        """Empty if the pair is too long to read."""
        logits = self._model.logits(canonical(a), canonical(b))
        if logits is None:
            return {}
        return {
            "constant": 1.0,
            "log_odds": log_odds(logits, ENTAILMENT),
            "distance": distance(self._embed(trim(a)), self._embed(trim(b))),
        }
