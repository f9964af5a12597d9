"""Small fitted classifiers on a text's words and, where there is one, its embedding."""

import re
import zlib
from functools import cache

import numpy as np
from safetensors.numpy import load_file

from semcache_core._runtime.vectors import Vector
from semcache_core.matching.models.files import FITTED

BUCKETS = 1 << 15
KINDS = (
    *("info", "personal", "live", "action", "creative", "restricted"),
    *("transform", "code", "followup", "chat", "foreign"),
)


def word_features(text: str) -> list[int]:
    """Hashed words, their stems, pairs and triples. Case and punctuation play no part."""
    words = re.findall(r"\w+", re.sub(r"\d+", "0", re.sub("['\u2019]", "", text.lower())))
    marked = ["<", *words, ">"]
    grams = {" ".join(marked[i : i + n]) for n in (1, 2, 3) for i in range(len(marked) - n + 1)}
    grams |= {part for word in words for part in (f"{word[:4]}-", f"-{word[-3:]}")}
    return sorted({zlib.crc32(gram.encode()) % BUCKETS for gram in grams})


def kinds(question: str, embedding: Vector | None) -> dict[str, float]:
    """The probability of each kind of question."""
    weights = _weights()
    if embedding is None:
        logits = _from_words("words", question)
    else:
        logits = _from_words("both", question) + embedding @ weights["both.embedding"]
    odds = np.exp(logits - logits.max())
    return dict(zip(KINDS, (odds / odds.sum()).tolist(), strict=True))


def orders_a_transformation(sentence: str) -> float:
    """The probability that a sentence of a system prompt treats the user's text as material."""
    return float(1 / (1 + np.exp(-_from_words("instructions", sentence)[0])))


def _from_words(head: str, text: str) -> Vector:
    features, weights = word_features(text), _weights()
    total: Vector = weights[f"{head}.words"][features].sum(axis=0) / len(features) ** 0.5
    return total + weights[f"{head}.bias"]


@cache
def _weights() -> dict[str, Vector]:
    return {k: v.astype(np.float32) for k, v in load_file(FITTED / "policy.safetensors").items()}
