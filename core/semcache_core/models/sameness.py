"""The default verifier: the tuned cross-encoder, weighed with distance and word overlap."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import snowballstemmer
from safetensors.numpy import load_file

from semcache_core.matching.vocabulary import FUNCTION_WORDS
from semcache_core.matching.wording import canonical, trim
from semcache_core.models.deberta import Deberta
from semcache_core.models.files import FITTED
from semcache_core.vectors import Vector, distance

TUNING, WEIGHTS = FITTED / "verifier.safetensors", FITTED / "verifier.json"


class Sameness:
    """Measures distance with the default embedder itself, so it suits any cache's embedder."""

    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        self._model = Deberta(folder, load_file(TUNING))
        self._embed = embed
        self._weights: dict[str, float] = json.loads(WEIGHTS.read_bytes())
        self.name = hashlib.sha256(TUNING.read_bytes() + WEIGHTS.read_bytes()).hexdigest()

    def __call__(self, a: str, b: str) -> bool:
        signals = self.signals(a, b)
        return bool(signals) and sum(w * signals[name] for name, w in self._weights.items()) > 0

    def signals(self, a: str, b: str) -> dict[str, float]:
        """Empty if the pair is too long to read."""
        logits = self._model.logits(canonical(a), canonical(b))
        if logits is None:
            return {}
        log_odds = logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2])
        return {
            "constant": 1.0,
            "log_odds": float(log_odds.mean()),
            "distance": distance(self._embed(trim(a)), self._embed(trim(b))),
            **overlap(a, b),
        }


def overlap(a: str, b: str) -> dict[str, float]:
    ours, theirs = _content_stems(a), _content_stems(b)
    fewer, more = sorted([len(ours - theirs), len(theirs - ours)])
    return {
        "same_words": more == 0,
        "words_replaced": min(fewer, 3),
        "words_added": min(more - fewer, 3),
    }


def _content_stems(text: str) -> set[str]:
    words = set(re.findall(r"\w+", canonical(text).lower())) - FUNCTION_WORDS
    return set(snowballstemmer.stemmer("english").stemWords(words))
