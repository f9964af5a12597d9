"""Writes in batches, off the response path. Readers in this process wait for what concerns them."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future

from semcache_core._runtime.breaker import Breaker
from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.forks import ForkSafe, at_fork
from semcache_core._runtime.steps import Steps
from semcache_core.stores.contract import Store, Write
from semcache_core.types import Fault

_MOST_WRITES, _MOST_BYTES, _BATCH = 2000, 64 << 20, 200
_PATIENCE_SECONDS = 30
_STUCK_SECONDS = 2  # a write that takes longer is not waited for by readers
# The latest write under way to each key and partition, by any cache of this process.
_pending: dict[str, tuple[Future[bool], float]] = {}


class WriteQueue(ForkSafe):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._breaker = Breaker()
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Write, Future[bool]]] = deque()
        self._bytes = 0
        self._draining = False
        self._last: list[Future[bool]] = []

    def put(self, write: Write) -> Future[bool]:
        """The future says whether the store took the record."""
        future: Future[bool] = Future()
        with self._lock:
            if len(self._waiting) >= _MOST_WRITES or self._bytes >= _MOST_BYTES:
                raise Fault("too many writes are waiting for the store")
            if not self._breaker.admits():
                raise Fault("the store keeps refusing writes, so it is left alone for a moment")
            if not self._draining:
                # Not a daemon, so that the process sees its writes through before it exits.
                threading.Thread(target=self._drain, name="semcache writes", daemon=False).start()
                self._draining = True
            self._waiting.append((write, future))
            self._bytes += len(write.record.body)
            self._last = [future]
            _pending.update(dict.fromkeys(_names(write), (future, time.monotonic())))
        return future

    def flush(self) -> None:
        futures.wait(self._last, _PATIENCE_SECONDS)

    def _drain(self) -> None:
        while batch := self._take(_BATCH):
            try:
                taken = self._store.write([write for write, _ in batch])
            except Exception as error:
                self._breaker.failed()
                with self._lock:  # each batch of the rest would wait for the same failure
                    batch += [self._waiting.popleft() for _ in range(len(self._waiting))]
                    self._bytes = 0
                for _, future in batch:
                    future.set_exception(Fault(f"the store failed ({type(error).__name__})"))
            else:
                self._breaker.succeeded()
                for (_, future), took in zip(batch, taken, strict=True):
                    future.set_result(took)
            with self._lock:
                for write, future in batch:
                    for name in _names(write):
                        if _pending.get(name, [None])[0] is future:
                            _pending.pop(name, None)

    def _take(self, count: int) -> list[tuple[Write, Future[bool]]]:
        with self._lock:
            batch = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
            self._bytes -= sum(len(write.record.body) for write, _ in batch)
            self._draining = bool(batch)
        return batch


def landed(names: Iterable[str], deadline: Deadline) -> Steps[None]:
    """Wait for this process's writes to these keys or partitions."""
    for future, since in filter(None, map(_pending.get, names)):
        if not future.done() and time.monotonic() - since < _STUCK_SECONDS:
            yield from deadline.wait_for(future, share=0.5)


def settle() -> None:
    """Wait for all the writes that this process has under way, unless they are stuck."""
    futures.wait({future for future, _ in _pending.copy().values()}, _STUCK_SECONDS)


def _names(write: Write) -> Iterable[str]:
    return filter(None, [write.record.key, write.record.partition])


at_fork(before=settle, after_in_child=_pending.clear)
