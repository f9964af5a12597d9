"""Unit vectors and the one measure between them: cosine distance in [0, 2]."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[np.float32]


def unit(values: ArrayLike) -> Vector:
    vector = np.asarray(values, dtype=np.float32)
    length = np.linalg.norm(vector)
    if vector.ndim != 1 or not 0 < length < np.inf:
        raise ValueError("an embedding must be one list of finite numbers, not all zero")
    return vector / length


def tidy(distance: float) -> float:
    """Remove float32 noise, so that every store gives 0 for equal vectors and 2 for opposites."""
    return min(2.0, max(0.0, round(distance, 5)))


def distance(a: Vector, b: Vector) -> float:
    return tidy(1 - float(a @ b))
