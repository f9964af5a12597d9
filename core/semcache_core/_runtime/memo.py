"""A bounded memory of results, for any thread."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

from semcache_core._runtime.forks import ForkSafe

K = TypeVar("K")
V = TypeVar("V")


class Memo(ForkSafe, Generic[K, V]):
    def __init__(self, room: int, size: Callable[[V], int] = lambda value: 1) -> None:
        self._room, self._size = room, size
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._known: LRUCache[K, V] = LRUCache(self._room, self._size)

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._known.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._known[key] = value
