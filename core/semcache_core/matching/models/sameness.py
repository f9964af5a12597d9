"""The default verifier: the tuned cross-encoder, weighed with the questions' distance."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from safetensors.numpy import load_file

from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.models.encoders import Deberta, same_odds
from semcache_core.matching.models.files import FITTED, VERIFIER_TUNING, fingerprint
from semcache_core.matching.wording import canonical, trim

WEIGHTS = FITTED / "verifier.json"
_MOST_TOKENS = 125


class Sameness:
    """Measures distance with the default embedder itself, so it suits any cache's embedder."""

    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        self._model = Deberta(folder, load_file(VERIFIER_TUNING))
        self._embed = embed
        self._weights: dict[str, float] = json.loads(WEIGHTS.read_bytes())
        self.name = fingerprint(VERIFIER_TUNING) + fingerprint(WEIGHTS)

    def __call__(self, a: str, b: str) -> float:
        """The probability that one answer serves both."""
        if not (signals := self.signals(a, b)):
            return 0.0
        return 1 / (1 + math.exp(-sum(w * signals[name] for name, w in self._weights.items())))

    def signals(self, a: str, b: str) -> dict[str, float]:
        """Empty if the pair is too long to read."""
        first, second = (self._model.tokens(canonical(text)) for text in (a, b))
        if len(first) + len(second) > _MOST_TOKENS:
            return {}
        logits = self._model.logits([(first, second), (second, first)])
        return {
            "constant": 1.0,
            "log_odds": same_odds(logits),
            "distance": distance(self._embed(trim(a)), self._embed(trim(b))),
        }
