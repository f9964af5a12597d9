"""The arithmetic that the verifier and the judge share."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from semcache_core.vectors import Vector

CONTRADICTION, ENTAILMENT = 0, 1  # columns of the entailment model's logits


def log_odds(logits: Vector, label: int) -> float:
    """Of one label against the other two, as the mean over both orders of a pair."""
    others = np.delete(logits, label, axis=1)
    return float((logits[:, label] - np.logaddexp(others[:, 0], others[:, 1])).mean())


class Logistic:
    def __init__(self, weights: Path) -> None:
        self._weights: dict[str, float] = json.loads(weights.read_bytes())

    def __call__(self, signals: Mapping[str, float]) -> float:
        return 1 / (1 + math.exp(-sum(w * signals[name] for name, w in self._weights.items())))
