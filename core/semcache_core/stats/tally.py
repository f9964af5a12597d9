"""Counts for the whole fleet: gathered in memory, and added to the store about once a second."""

import json
import multiprocessing.util
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from typing import Any, Literal

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.workers import WorkerPool
from semcache_core.stores.contract import Store
from semcache_core.types import SetupError

Counts = dict[tuple[str, str], dict[str, float]]  # (dimension, value) -> metric -> amount
Window = Literal["hour", "day", "week"]
WINDOWS: dict[Window, int] = {"hour": 1, "day": 24, "week": 168}  # minutes in each of its periods
FLUSH_SECONDS = 1
_PERIODS = 60  # in a window
_LIFETIME = ("", None)
_PATIENCE_SECONDS = 1
_Period = tuple[str, float | None]  # its name, and when it expires
_Amounts = defaultdict[tuple[Any, ...], float]
_tallies: weakref.WeakSet["Tally"] = weakref.WeakSet()


class Tally(ForkSafe):
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._timer, self._sender = WorkerPool("tally's timer", 1), WorkerPool("tally", 1)
        super().__init__()
        _tallies.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # collecting an abandoned stream counts from anywhere
        self._flushing = threading.RLock()
        self._minutes: defaultdict[int, _Amounts] = defaultdict(_amounts)
        self._unsent: defaultdict[_Period, _Amounts] = defaultdict(_amounts)
        self._scheduled, self._answering = False, True

    def add(self, labels: Mapping[str, str], **amounts: float) -> None:
        with self._lock:
            pending, slices = self._minutes[int(self._clock() // 60)], tuple(labels.items())
            for metric, amount in amounts.items():
                pending[slices, metric] += amount
            if not self._scheduled:
                self._scheduled = True
                _flush_at_exit(os.getpid())
                self._timer.submit(self._flush_soon)

    def request_ended(self) -> None:
        """A `multiprocessing.Pool` kills its workers without warning, so theirs cannot wait."""
        if "PoolWorker" in multiprocessing.current_process().name and self._answering:
            self._answering = False  # until a flush gets through, so an outage is awaited once
            wait([self._sender.submit(self.flush)], _PATIENCE_SECONDS)

    def flush(self) -> None:
        """If the store cannot be reached, the counts wait for the next time."""
        with self._flushing:
            with self._lock:
                minutes, self._minutes = self._minutes, defaultdict(_amounts)
            for minute, amounts in minutes.items():
                for period in (_LIFETIME, *(_period(window, minute) for window in WINDOWS)):
                    for (slices, metric), amount in amounts.items():
                        for dimension, value in slices:
                            self._unsent[period][dimension, value, metric] += amount
            for period in [p for p in self._unsent if p[1] and p[1] <= self._clock()]:
                del self._unsent[period]
            with suppress(Exception):
                for period, amounts in list(self._unsent.items()):
                    self._store.add_counts({json.dumps(k): n for k, n in amounts.items()}, *period)
                    del self._unsent[period]
                self._answering = True

    def totals(self, last: Window | None = None) -> Counts:
        """The store's counts or, if it cannot be reached, those that it has yet to get."""
        if last not in (None, *WINDOWS):
            raise SetupError(f'last is "hour", "day" or "week", not {last!r}.')
        periods: list[_Period] = [_LIFETIME]
        if last:
            now = int(self._clock() // 60)
            periods = [_period(last, now - n * WINDOWS[last]) for n in range(_PERIODS + 1)]
        with self._flushing:
            self.flush()
            flat = [item for period in periods for item in self._unsent.get(period, {}).items()]
            with suppress(Exception):
                stored = self._store.counts([name for name, _ in periods])
                flat += [(json.loads(key), amount) for key, amount in stored.items()]
        counts: Counts = defaultdict(lambda: defaultdict(float))
        for (dimension, value, metric), amount in flat:
            counts[dimension, value][metric] += amount
        return counts

    def remove(self, *label: str) -> None:
        """Remove the counts of one dimension's value or, with no label, all of them."""
        _flush_all()  # another cache of this process may be on the same store
        self._store.remove_counts(json.dumps(label).removesuffix("]"))

    def _flush_soon(self) -> None:
        time.sleep(FLUSH_SECONDS)
        self._scheduled = False
        self.flush()


def _amounts() -> _Amounts:
    return defaultdict(float)


def _period(window: Window, minute: int) -> _Period:
    """The one that holds this minute. It expires once the window has passed over it."""
    number = minute // WINDOWS[window]
    return f"{window}:{number}", (number + 1 + _PERIODS) * WINDOWS[window] * 60


@cache
def _flush_at_exit(pid: int) -> None:
    """Not `atexit`, which a child of `multiprocessing` skips. Each child starts with no hook."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)


def _flush_all() -> None:
    for tally in list(_tallies):
        tally.flush()
