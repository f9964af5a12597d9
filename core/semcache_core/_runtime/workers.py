"""Worker threads for all that can block, so that a request can stop waiting for it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from semcache_core._runtime.breaker import Breaker
from semcache_core._runtime.forks import ForkSafe

T = TypeVar("T")

_IDLE_SECONDS = 10
_MOST_HUNG = 256
_inside = ContextVar("semcache_inside", default=False)


def enter_cache() -> None:
    _inside.set(True)


def inside_cache() -> bool:
    """Whether this code was called by the cache itself, as for a judge or an audit."""
    return _inside.get()


class WorkerPool(ForkSafe):
    """The threads of one resource, so that a resource that hangs starves no other.

    ThreadPoolExecutor would do, except that a hung worker keeps the process from exiting, and
    its threads are replaced neither when they hang nor after a fork.
    """

    def __init__(self, name: str, workers: int, *, local_model: bool = False) -> None:
        self.name = name
        self.local_model = local_model
        self.breaker = Breaker()
        self._workers = workers
        self._usual_seconds = self._last_success = 0.0
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._hung: set[Future[Any]] = set()
        self._threads = self._idle = 0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append((future, job))
            if len(self._jobs) > self._idle and self._threads < self._workers + len(self._hung):
                threading.Thread(
                    target=self._work, name=f"semcache {self.name}", daemon=True
                ).start()
                self._threads += 1
            self._changed.notify()
        return future

    def backlog_seconds(self) -> float:
        """How long a new job would wait for its turn."""
        with self._changed:
            while self._jobs and self._jobs[0][0].cancelled():
                self._jobs.popleft()
            return len(self._jobs) // self._workers * self._usual_seconds

    def give_up_on(self, future: Future[Any], submitted: float, *, blame: bool) -> None:
        """Let another thread stand in for one that may have hung."""
        if blame and self._last_success < submitted:  # else the resource works, and is only busy
            self.breaker.failed()
        if len(self._hung) < _MOST_HUNG:
            self._hung.add(future)
            future.add_done_callback(self._hung.discard)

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
                self._run(future, job)

    def _run(self, future: Future[T], job: Callable[[], T]) -> None:
        started = time.monotonic()
        try:
            value = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            if future not in self._hung:
                self._last_success = time.monotonic()
                self._usual_seconds += (self._last_success - started - self._usual_seconds) / 20
            future.set_result(value)
