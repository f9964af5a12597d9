"""Lets identical requests in one process wait for a single model call."""

import math
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.steps import Steps, current_task, wait

_STALL_SECONDS = 1.0


@dataclass(eq=False)
class Lease:
    key: str
    thread: int
    task: object
    ends: float
    released: Future[None] = field(default_factory=Future)
    paused_at: float = math.inf  # since then its holder has waited for a reader, not for the work

    def over(self) -> bool:
        """Whether others should stop waiting for it."""
        return time.monotonic() >= min(self.ends, self.paused_at + _STALL_SECONDS)


class SingleFlight(ForkSafe):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # collecting an abandoned stream releases from anywhere
        self._leases: dict[str, Lease] = {}
        self._held: Counter[object] = Counter()

    def join(self, key: str) -> Steps[Lease | None]:
        """Take the lease for a key, or wait for its holder and return None."""
        now, thread = time.monotonic(), threading.get_ident()
        mine = Lease(key, thread, (yield from current_task()), now + self._seconds)
        if (held := self._leases.get(key)) and held.over():
            self.release(held)
        with self._lock:
            held = self._leases.setdefault(key, mine)
            if held is mine:
                self._held[mine.task or thread] += 1
                return mine
            # One who holds a lease, or would block its holder's thread, could wait for itself.
            deadlock = self._held[mine.task or thread] or (not mine.task and held.thread == thread)
        while not (deadlock or held.released.done() or held.over()):
            seconds = min(held.ends - time.monotonic(), _STALL_SECONDS / 2)
            yield from wait(held.released, seconds)
        return None

    def is_only(self, lease: Lease) -> bool:
        """Whether its holder has no other, for which others could be waiting."""
        return self._held[lease.task or lease.thread] == 1

    def release(self, lease: Lease) -> None:
        with self._lock:
            if self._leases.get(lease.key) is not lease:
                return
            del self._leases[lease.key]
            holder = lease.task or lease.thread
            self._held[holder] -= 1
            if not self._held[holder]:
                del self._held[holder]
        lease.released.set_result(None)
