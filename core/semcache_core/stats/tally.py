"""Counts for the whole fleet: gathered in memory, and added to the store about once a second."""

import atexit
import json
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.workers import WorkerPool
from semcache_core.stores.contract import Store

Counts = dict[tuple[str, str], dict[str, float]]  # (dimension, value) -> metric -> amount
_tallies: weakref.WeakSet["Tally"] = weakref.WeakSet()


class Tally(ForkSafe):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pool = WorkerPool("tally", 1)
        super().__init__()
        _tallies.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # collecting an abandoned stream counts from anywhere
        self._flushing = threading.Lock()
        self._pending: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        self._scheduled = False

    def add(self, labels: Mapping[str, str], **amounts: float) -> None:
        with self._lock:
            for dimension, value in labels.items():
                for metric, amount in amounts.items():
                    self._pending[dimension, value, metric] += amount
            if not self._scheduled:
                self._scheduled = True
                self._pool.submit(self._flush_soon)

    def flush(self) -> None:
        """If the store cannot be reached, the counts wait for the next time."""
        with self._flushing:
            with self._lock:
                sending = dict(self._pending)
            with suppress(Exception):
                if sending:
                    self._store.add_counts({json.dumps(key): n for key, n in sending.items()})
                with self._lock:
                    for key, amount in sending.items():
                        self._pending[key] -= amount
                        if not self._pending[key]:
                            del self._pending[key]

    def totals(self) -> Counts:
        """The store's counts or, if it cannot be reached, those that it has yet to get."""
        self.flush()
        with self._lock:
            flat = list(self._pending.items())
        with suppress(Exception):
            flat += [(json.loads(key), amount) for key, amount in self._store.counts().items()]
        counts: Counts = defaultdict(lambda: defaultdict(float))
        for (dimension, value, metric), amount in flat:
            counts[dimension, value][metric] += amount
        return counts

    def _flush_soon(self) -> None:
        time.sleep(1)
        self._scheduled = False
        self.flush()


@atexit.register
def _flush_all() -> None:
    for tally in list(_tallies):
        tally.flush()
