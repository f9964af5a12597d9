"""Worker threads for all that can block, so that a request can stop waiting for it."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from semcache_core.concurrency.steps import Steps, wait

T = TypeVar("T")

_IDLE_SECONDS = 10
_inside = ContextVar("semcache_inside", default=False)
_lanes: weakref.WeakSet["Lane"] = weakref.WeakSet()


class Fault(Exception):
    """A part of the cache failed. The message holds no text of the request."""


def enter_cache() -> None:
    _inside.set(True)


def inside_cache() -> bool:
    """Whether this code was called by the cache itself, as for a judge or an audit."""
    return _inside.get()


class Lane:
    """The threads of one resource, so that a resource that hangs starves no other.

    ThreadPoolExecutor would do, except that a hung worker keeps the process from exiting and
    its threads are not replaced after a fork.
    """

    def __init__(self, name: str, workers: int, *, local_model: bool = False) -> None:
        self.name = name
        self.local_model = local_model
        self._workers = workers
        self._reset()
        _lanes.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = self._idle = 0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            while self._jobs and self._jobs[0][0].cancelled():
                self._jobs.popleft()
            self._jobs.append((future, job))
            if len(self._jobs) > self._idle and self._threads < self._workers:
                threading.Thread(
                    target=self._work, name=f"semcache {self.name}", daemon=True
                ).start()
                self._threads += 1
            self._changed.notify()
        return future

    def _work(self) -> None:
        enter_cache()
        while True:
            with self._changed:
                self._idle += 1
                busy = self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
                self._idle -= 1
                if not busy:
                    self._threads -= 1
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


class Budget:
    """The time that one lookup may still spend waiting."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds

    def spend(self, lane: Lane, job: Callable[[], T]) -> Steps[T]:
        """Run the job. A local model is waited for only until its turn; it then finishes."""
        submitted = time.monotonic()

        def timed() -> tuple[T, float]:
            started, value = time.monotonic(), job()
            return value, (started if lane.local_model else time.monotonic()) - submitted

        future = lane.submit(timed)
        try:
            if not (yield from wait(future, max(self._left, 0))):
                if future.cancel() or not lane.local_model:
                    raise Fault(f"the {lane.name} timed out")
                yield from wait(future, None)
        finally:
            future.cancel()
        if error := future.exception():
            raise Fault(f"the {lane.name} failed ({type(error).__name__})") from error
        value, waited = future.result()
        self._left -= waited
        return value


def _forget_threads() -> None:
    for lane in _lanes:
        lane._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
