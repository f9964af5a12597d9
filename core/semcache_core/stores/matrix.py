"""One partition's vectors in memory, for an exact scan."""

from collections.abc import Iterator

import numpy as np

from semcache_core.vectors import Vector, tidy


class Matrix:
    def __init__(self, dimensions: int) -> None:
        self._vectors = np.empty((1, dimensions), np.float32)
        self._ids: list[int] = []
        self._rows: dict[int, int] = {}
        self.last_id = 0

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, id_: int, vector: Vector) -> None:
        if len(self) == len(self._vectors):
            self._vectors = np.concatenate([self._vectors, self._vectors[: len(self) // 2 + 1]])
        self._vectors[len(self)] = vector
        self._rows[id_] = len(self)
        self._ids.append(id_)
        self.last_id = id_

    def discard(self, id_: int) -> None:
        row, last = self._rows.pop(id_), self._ids.pop()
        if last != id_:
            self._vectors[row] = self._vectors[len(self)]
            self._ids[row] = last
            self._rows[last] = row

    def by_distance(self, vector: Vector) -> Iterator[tuple[int, float]]:
        """Ids, nearest first. Only the first few are sorted unless more are asked for."""
        distances = 1 - self._vectors[: len(self)] @ vector
        rows = np.argpartition(distances, 16) if len(self) > 16 else np.arange(len(self))
        for part in (rows[:16], rows[16:]):
            for row in part[np.argsort(distances[part])]:
                yield self._ids[row], tidy(float(distances[row]))
