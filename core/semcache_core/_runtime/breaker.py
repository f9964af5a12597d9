"""Stops requests from waiting for a resource that keeps failing."""

import time

_FAILURES, _REST_SECONDS = 3, 2.0


class Breaker:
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
