"""The forward pass of DeBERTa-v3-xsmall in NumPy, with optional low-rank tuning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from semcache_core.models.tokens import load_tokenizer
from semcache_core.vectors import Vector

_LAYERS, _HEADS, _HEAD_SIZE = 12, 6, 64
_START, _END, _UNKNOWN = 1, 2, 3
_WORDS = "deberta.embeddings.word_embeddings.weight"
# Up to this length the model's position buckets are plain offsets.
MAX_TOKENS = 128


class Deberta:
    """Reads a pair of texts in both orders."""

    def __init__(self, folder: Path, tuning: Mapping[str, Vector]) -> None:
        self._encode = load_tokenizer(folder / "tokenizer.json")
        file: Any = safe_open(folder / "model.safetensors", "np")
        self._words = file.get_slice(_WORDS)  # two thirds of the file, so it stays mapped
        self._weights = {n: file.get_tensor(n) for n in set(file.keys()) - {_WORDS}}
        for name, weight in self._weights.items():
            if f"{name}.up" in tuning:
                weight += tuning[f"{name}.up"].astype(np.float32) @ tuning[f"{name}.down"]
        table = self._weights["deberta.encoder.rel_embeddings.weight"]
        centre = len(table) // 2
        offsets = self._norm("deberta.encoder", table[centre - MAX_TOKENS : centre + MAX_TOKENS])
        self._offsets = {
            name: self._heads(name, offsets[None])
            for layer in range(_LAYERS)
            for part in ("query", "key")
            for name in [f"deberta.encoder.layer.{layer}.attention.self.{part}_proj"]
        }

    def logits(self, a: str, b: str) -> Vector | None:
        """Contradiction, entailment and neutral for (a, b), then (b, a); None if too long."""
        # The lowest ids are markers, which typed text such as "[SEP]" must not produce.
        first, second = ([*(max(t, _UNKNOWN) for t in self._encode(s)), _END] for s in (a, b))
        pairs = [[_START, *first, *second], [_START, *second, *first]]
        if len(pairs[0]) > MAX_TOKENS:
            return None
        rows = {token: self._words[token : token + 1][0] for token in set(pairs[0])}
        x = self._norm("deberta.embeddings", np.array([[rows[t] for t in ids] for ids in pairs]))
        for layer in range(_LAYERS):
            name = f"deberta.encoder.layer.{layer}"
            attended = self._attend(f"{name}.attention.self", x)
            x = self._add(f"{name}.attention.output", attended, x)
            inner = _gelu(self._dense(f"{name}.intermediate.dense", x))
            x = self._add(f"{name}.output", inner, x)
        return self._dense("classifier", _gelu(self._dense("pooler.dense", x[:, 0])))

    def _attend(self, name: str, x: Vector) -> Vector:
        query, key, value = (self._heads(f"{name}.{p}_proj", x) for p in ("query", "key", "value"))
        length = x.shape[1]
        i, j = np.indices((length, length))
        offset = i - j + length
        reach = slice(MAX_TOKENS - length, MAX_TOKENS + length)
        by_query = query @ self._offsets[f"{name}.key_proj"][:, :, reach].swapaxes(2, 3)
        by_key = key @ self._offsets[f"{name}.query_proj"][:, :, reach].swapaxes(2, 3)
        scores = query @ key.swapaxes(2, 3) + by_query[:, :, i, offset] + by_key[:, :, j, offset]
        scores = np.exp((scores - scores.max(-1, keepdims=True)) / (3 * _HEAD_SIZE) ** 0.5)
        mixed: Vector = scores / scores.sum(-1, keepdims=True) @ value
        return mixed.swapaxes(1, 2).reshape(x.shape)

    def _heads(self, name: str, x: Vector) -> Vector:
        return self._dense(name, x).reshape(len(x), -1, _HEADS, _HEAD_SIZE).swapaxes(1, 2)

    def _add(self, name: str, x: Vector, residual: Vector) -> Vector:
        return self._norm(name, self._dense(f"{name}.dense", x) + residual)

    def _dense(self, name: str, x: Vector) -> Vector:
        flat = x.reshape(-1, x.shape[-1]) @ self._weights[f"{name}.weight"].T
        result: Vector = (flat + self._weights[f"{name}.bias"]).reshape(*x.shape[:-1], -1)
        return result

    def _norm(self, name: str, x: Vector) -> Vector:
        x = x - x.mean(-1, keepdims=True)
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + 1e-7)
        result: Vector = x * self._weights[f"{name}.LayerNorm.weight"]
        result += self._weights[f"{name}.LayerNorm.bias"]
        return result


def _gelu(x: Vector) -> Vector:
    # NumPy has no erf. This polynomial, fitted to artanh(erf), is within 3e-5 of the exact GELU.
    square = np.minimum(x * x, 36)
    result: Vector = (
        0.5 * x * (1 + np.tanh(x * (0.7975079 + square * (0.0370056 - square * 0.00035152))))
    )
    return result
