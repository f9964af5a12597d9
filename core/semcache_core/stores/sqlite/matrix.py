"""One partition's vectors in memory.

A small partition is scanned exactly. In a large one, each vector's signs pick a shortlist, and
that is scanned exactly.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from semcache_core._runtime.vectors import Vector, tidy

_EXACT_ROWS, _LEAST_DIMENSIONS = 12_000, 256
_SHORTLIST = 1000
_SORTED_FIRST = 32


class Matrix:
    def __init__(self, dimensions: int, expected: int) -> None:
        room = _room_for(expected)  # at once, since the allocator would keep each outgrown copy
        self._vectors = np.empty((room, dimensions), np.float32)
        self._ids: list[int] = []
        self._centre: Vector | None = None
        self._signs = np.empty((-(-dimensions // 64), room), np.uint64)  # a column each
        self.last_id = 0

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Sequence[int], vectors: Vector) -> None:
        start, end = len(self), len(self) + len(ids)
        if end > len(self._vectors):
            room = _room_for(end)
            self._vectors = np.pad(self._vectors, [(0, room - len(self._vectors)), (0, 0)])
            self._signs = np.pad(self._signs, [(0, 0), (0, room - self._signs.shape[1])])
        self._vectors[start:end] = vectors
        self._ids += ids
        self.last_id = ids[-1]
        if self._centre is None and end > _EXACT_ROWS and vectors.shape[1] >= _LEAST_DIMENSIONS:
            self._centre, start = self._vectors[:end].mean(axis=0), 0
        if self._centre is not None:
            self._signs[:, start:end] = self._signs_of(self._vectors[start:end]).T

    def discard(self, rows: Sequence[int]) -> None:
        for row in sorted(rows, reverse=True):
            last, id_ = len(self) - 1, self._ids.pop()
            if row < last:
                self._ids[row], self._vectors[row] = id_, self._vectors[last]
                self._signs[:, row] = self._signs[:, last]

    def by_distance(self, vector: Vector) -> Iterator[tuple[int, int, float]]:
        """Rows with their ids, nearest first. Few are sorted unless more are asked for."""
        if self._centre is None or len(self) <= _EXACT_ROWS:
            rows, distances = np.arange(len(self)), 1 - self._vectors[: len(self)] @ vector
        else:
            rows = self._shortlist(vector)
            distances = 1 - self._vectors[rows] @ vector
        order = np.argpartition(distances, min(_SORTED_FIRST, len(rows) - 1)) if len(rows) else rows
        for part in (order[:_SORTED_FIRST], order[_SORTED_FIRST:]):
            for place in part[np.argsort(distances[part])]:
                yield int(row := rows[place]), self._ids[row], tidy(float(distances[place]))

    def _shortlist(self, vector: Vector) -> NDArray[np.intp]:
        unlike = np.zeros(len(self), np.uint16)
        for column, word in zip(self._signs, self._signs_of(vector[None])[0], strict=True):
            unlike += np.bitwise_count(column[: len(self)] ^ word)
        limit = np.searchsorted(np.bincount(unlike).cumsum(), _SHORTLIST)
        return np.flatnonzero(unlike <= limit)

    def _signs_of(self, vectors: Vector) -> NDArray[np.uint64]:
        assert self._centre is not None
        bits = np.zeros((len(vectors), 64 * len(self._signs)), bool)
        bits[:, : vectors.shape[1]] = vectors > self._centre
        return np.packbits(bits, axis=1).view(np.uint64)


def _room_for(rows: int) -> int:
    return rows + rows // 4
