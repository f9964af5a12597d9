"""Runs all that can block in worker threads, so that a request waits only until its deadline."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.steps import Steps, wait
from semcache_core.types import Busy, Bypass, Fault

T = TypeVar("T")

_IDLE_SECONDS = 10
_MOST_HUNG = 256
_FAILURES, _REST_SECONDS = 3, 2.0
_inside = ContextVar("semcache_inside", default=False)


def enter_cache() -> None:
    _inside.set(True)


def inside_cache() -> bool:
    """Whether this code was called by the cache itself, as for a judge or an audit."""
    return _inside.get()


class Breaker:
    """Stops requests from waiting for a resource that keeps failing."""

    def __init__(self) -> None:
        self.failures = 0
        self._next_trial = 0.0

    def admits(self) -> bool:
        """While it is open, one caller in each rest gets through, to try the resource."""
        if self.failures < _FAILURES:
            return True
        if due := time.monotonic() >= self._next_trial:
            self._next_trial = time.monotonic() + _REST_SECONDS
        return due

    def succeeded(self) -> None:
        self.failures = 0

    def failed(self) -> None:
        self.failures += 1
        self._next_trial = time.monotonic() + _REST_SECONDS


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

    def lateness(self, since: float) -> type[Fault]:
        """A resource that has finished other jobs meanwhile is only busy."""
        return Busy if self.local_model or self._last_success > since else Fault

    def give_up_on(self, future: Future[Any]) -> None:
        """Let another thread stand in for one that may have hung."""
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


class Deadline:
    """The time that one lookup may still spend waiting."""

    def __init__(self, seconds: float) -> None:
        self.whole = self._left = seconds
        self._began = time.monotonic()

    def spend(self, pool: WorkerPool, job: Callable[[], T]) -> Steps[T]:
        """Run the job. A local model is waited for only until its turn; it then finishes."""
        if self._left <= 0:
            raise pool.lateness(self._began)(f"no time was left for the {pool.name}")
        if pool.backlog_seconds() > self._left:
            raise pool.lateness(self._began - self.whole)(f"the {pool.name} is overloaded")
        if not (pool.local_model or pool.breaker.admits()):
            raise Fault(f"the {pool.name} keeps failing, so it is left alone for a moment")
        submitted = time.monotonic()

        def timed() -> tuple[T, float]:
            started, value = time.monotonic(), job()
            return value, (started if pool.local_model else time.monotonic()) - submitted

        future = pool.submit(timed)
        try:
            if not (yield from wait(future, self._left)):
                if future.cancel() or not pool.local_model:
                    pool.give_up_on(future)
                    raise self._run_out(pool, submitted)
                yield from wait(future, None)
        finally:
            future.cancel()
        if error := future.exception():
            if isinstance(error, Bypass):
                raise error
            pool.breaker.failed()
            raise Fault(f"the {pool.name} failed ({type(error).__name__})") from error
        pool.breaker.succeeded()
        value, waited = future.result()
        self._left -= waited
        return value

    def attempt(self, pool: WorkerPool, job: Callable[[float], T | None]) -> T | None:
        """Spare the pool a job that keeps to the seconds it is given. None leaves it to `spend`."""
        if self._left <= 0 or pool.breaker.failures:
            return None
        started = time.monotonic()
        try:
            return job(self._left)
        except TimeoutError:
            pool.breaker.failed()
            raise Fault(f"the {pool.name} timed out") from None
        except Exception:
            return None
        finally:
            self._left -= time.monotonic() - started

    def wait_for(self, future: Future[Any], share: float = 1.0) -> Steps[bool]:
        started = time.monotonic()
        done = yield from wait(future, max(self._left, 0) * share)
        self._left -= time.monotonic() - started
        return done

    def _run_out(self, pool: WorkerPool, submitted: float) -> Fault:
        """End the time, and count a failure if the resource is to blame."""
        given, self._left = self._left, 0
        # A wait that overran shows that the process stalled, as in a burst on its event loop.
        stalled = time.monotonic() - submitted > given + self.whole
        lateness = Busy if stalled else pool.lateness(submitted)
        if lateness is not Busy and given > self.whole / 3:
            pool.breaker.failed()
        return lateness(f"the {pool.name} timed out")
