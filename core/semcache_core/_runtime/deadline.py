"""Bounds how long one lookup waits."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from semcache_core._runtime.steps import Steps, wait
from semcache_core._runtime.workers import WorkerPool
from semcache_core.types import Busy, Bypass, Fault

T = TypeVar("T")


class Deadline:
    """The time that one lookup may still spend waiting."""

    def __init__(self, seconds: float) -> None:
        self.whole = self._left = seconds

    def spend(self, pool: WorkerPool, job: Callable[[], T]) -> Steps[T]:
        """Run the job. A local model is waited for only until its turn; it then finishes."""
        late = Busy if pool.local_model else Fault
        if self._left <= 0:
            raise late(f"no time was left for the {pool.name}")
        if pool.backlog_seconds() > self._left:
            raise late(f"the {pool.name} is overloaded")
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
                    had_its_chance, self._left = self._left > self.whole / 3, 0
                    pool.give_up_on(future, submitted, blame=had_its_chance)
                    raise late(f"the {pool.name} timed out")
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
