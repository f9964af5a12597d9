"""Reads a model's published weights, and rounds them to bytes for ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from semcache_core._runtime.vectors import Vector
from semcache_core.matching.models.files import CHECKPOINT

_LEVELS = 63  # with 127, sums overflow on processors without VNNI

Dense = tuple[Vector, Vector]  # a weight and a bias
Weights = dict[str, np.ndarray]  # under the names that a graph knows them by


def opened(folder: Path) -> Any:
    return safe_open(folder / CHECKPOINT, "np")


class Words:
    """The table of word vectors is half of a file or more, so it stays mapped."""

    def __init__(self, folder: Path, name: str) -> None:
        self._table = opened(folder).get_slice(name)

    def __call__(self, texts: Sequence[list[int]]) -> Vector:
        rows = {token: self._table[token : token + 1][0] for token in set().union(*texts)}
        return np.array([[rows[token] for token in text] for text in texts])


def rounded(name: str, *side_by_side: Dense) -> Weights:
    weight, bias = map(np.concatenate, zip(*side_by_side, strict=True))
    scale = abs(weight).max(1) / _LEVELS
    levels = np.ascontiguousarray(np.round(weight.T / scale), np.int8)
    return {f"{name}.bytes": levels, f"{name}.scale": scale, f"{name}.bias": bias}
