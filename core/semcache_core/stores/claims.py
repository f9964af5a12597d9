"""Lets identical requests in several processes wait for a single model call.

A claim in the store lapses within seconds unless its holder renews it, so a leader that dies
releases the others.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from uuid import uuid4

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.forks import ForkSafe, at_fork
from semcache_core._runtime.steps import Steps, wait
from semcache_core._runtime.workers import WorkerPool
from semcache_core.stores.contract import Store
from semcache_core.types import Fault

_LAPSE_SECONDS, _RENEWAL_SECONDS = 3.0, 0.5
_FIRST_POLL, _LONGEST_POLL = 0.01, 0.1
_process = [uuid4().hex]
at_fork(after_in_child=lambda: _process.append(uuid4().hex))


class Claims(ForkSafe):
    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._pool = WorkerPool("store", store.concurrency)
        self._renewals = WorkerPool("claims", 1)
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[str, tuple[str, float]] = {}  # holder -> key, the time to give it up
        self._renewing = False

    def join(
        self, key: str, ends: float, deadline: Deadline, *, may_wait: bool
    ) -> Steps[Callable[[], None]]:
        """Claim the key, or wait for its holder. Returns what to call once the answer is in."""
        thread = f"{_process[-1]} {threading.get_ident()}"
        me, pause = f"{thread} {uuid4().hex}", _FIRST_POLL
        claim = partial(self._store.claim, key, me, _LAPSE_SECONDS)
        with suppress(Fault):  # at worst, the model is called twice
            holder = leader = yield from deadline.spend(self._pool, claim)
            may_wait = may_wait and not leader.startswith(thread)
            while may_wait and holder == leader and time.monotonic() < ends:
                yield from wait(Future(), pause)
                pause = min(2 * pause, _LONGEST_POLL)
                holder = yield from Deadline(self._timeout).spend(self._pool, claim)
            if holder == me:
                self._hold(me, key, ends)
        return partial(self._release, me)

    def _hold(self, holder: str, key: str, ends: float) -> None:
        with self._lock:
            self._held[holder] = key, ends
            if not self._renewing:
                self._renewing = True
                self._renewals.submit(self._renew)

    def _release(self, holder: str) -> None:
        if held := self._held.pop(holder, None):
            self._pool.submit(partial(self._store.claim, held[0], holder, 0))

    def _renew(self) -> None:
        while self._renewing:
            time.sleep(_RENEWAL_SECONDS)
            for holder, (key, ends) in self._held.copy().items():
                if time.monotonic() > ends:
                    self._release(holder)
                elif holder in self._held:
                    with suppress(Exception):
                        self._store.claim(key, holder, _LAPSE_SECONDS)
            with self._lock:
                self._renewing = bool(self._held)
