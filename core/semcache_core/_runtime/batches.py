"""Runs a model once for several threads, since most of a short run goes on fetching its weights."""

import math
import os
import threading
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from semcache_core._runtime.forks import ForkSafe

T = TypeVar("T", bound=Sized)
R = TypeVar("R")
_MOST_RUNS = 4
_CPU_QUOTAS = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]  # cgroup 2, and 1


class Batcher(ForkSafe, Generic[T, R]):
    """Items that wait for a core share the next run. Nobody waits for others to arrive."""

    def __init__(self, run: Callable[[list[T]], Sequence[R]], room: int) -> None:
        self._run, self._room, self._cores = run, room, parallel_runs()
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[Future[R], T] = {}
        self._running = 0

    def __call__(self, item: T) -> R:
        mine: Future[R] = Future()
        with self._changed:
            self._waiting[mine] = item
            try:
                self._changed.wait_for(lambda: mine not in self._waiting or self._next() is mine)
                batch = self._batch_with(mine) if mine in self._waiting else {}
                self._running += bool(batch)
            finally:
                self._waiting.pop(mine, None)  # or an interrupted caller would hold up the rest
                self._changed.notify_all()
        if batch:
            self._finish(batch)
        return mine.result()

    def _next(self) -> Future[R] | None:
        """The oldest, or a thread that comes straight back would keep the core."""
        return next(iter(self._waiting)) if self._running < self._cores else None

    def _batch_with(self, first: Future[R]) -> dict[Future[R], T]:
        batch = {first: self._waiting.pop(first)}
        for future, item in list(self._waiting.items()):
            if sum(map(len, batch.values())) + len(item) <= self._room:
                batch[future] = self._waiting.pop(future)
        return batch

    def _finish(self, batch: dict[Future[R], T]) -> None:
        try:
            results = self._run(list(batch.values()))
        except BaseException as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                future.set_result(result)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


def parallel_runs() -> int:
    """Of one model. Each takes one core."""
    return min(usable_cores(), _MOST_RUNS)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or fewer if its container has a CPU limit."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for files in _CPU_QUOTAS:
        with suppress(OSError, ValueError):  # no limit is "max" or -1
            quota, period = (int(n) for file in files for n in (cgroup / file).read_bytes().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
