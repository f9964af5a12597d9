"""Bounds how long one lookup waits."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from semcache_core.concurrency.lanes import Lane
from semcache_core.concurrency.steps import Steps, wait
from semcache_core.errors import Bypass, Fault

T = TypeVar("T")


class Budget:
    """The time that one lookup may still spend waiting."""

    def __init__(self, seconds: float) -> None:
        self._whole = self._left = seconds

    def spend(self, lane: Lane, job: Callable[[], T]) -> Steps[T]:
        """Run the job. A local model is waited for only until its turn; it then finishes."""
        if self._left <= 0:
            raise Fault(f"no time was left for the {lane.name}")
        if lane.backlog_seconds() > self._left:
            raise Fault(f"the {lane.name} is overloaded")
        if not (lane.local_model or lane.breaker.admits()):
            raise Fault(f"the {lane.name} keeps failing, so it is left alone for a moment")
        submitted = time.monotonic()

        def timed() -> tuple[T, float]:
            started, value = time.monotonic(), job()
            return value, (started if lane.local_model else time.monotonic()) - submitted

        future = lane.submit(timed)
        try:
            if not (yield from wait(future, self._left)):
                if future.cancel() or not lane.local_model:
                    had_its_chance, self._left = self._left > self._whole / 3, 0
                    lane.give_up_on(future, submitted, blame=had_its_chance)
                    raise Fault(f"the {lane.name} timed out")
                yield from wait(future, None)
        finally:
            future.cancel()
        if error := future.exception():
            if isinstance(error, Bypass):
                raise error
            lane.breaker.failed()
            raise Fault(f"the {lane.name} failed ({type(error).__name__})") from error
        lane.breaker.succeeded()
        value, waited = future.result()
        self._left -= waited
        return value

    def wait_for(self, future: Future[Any], share: float = 1.0) -> Steps[bool]:
        started = time.monotonic()
        done = yield from wait(future, max(self._left, 0) * share)
        self._left -= time.monotonic() - started
        return done
