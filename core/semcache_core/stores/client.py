"""How requests reach a store: never waiting past their deadline, and seeing their own writes."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from uuid import uuid4

from semcache_core._runtime.forks import ForkSafe, at_fork
from semcache_core._runtime.steps import Steps, current_task, wait
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import Breaker, Deadline, WorkerPool
from semcache_core.stores.contract import Neighbour, Snapshot, Store, Write
from semcache_core.types import Fault

_MOST_WRITES, _MOST_BYTES, _BATCH = 2000, 64 << 20, 200
_PATIENCE_SECONDS = 30
_LINGER_SECONDS = 0.1  # for the next write, which would otherwise have to start a thread
_STUCK_SECONDS = 2  # a write that takes longer is not waited for by readers
_LAPSE_SECONDS, _RENEWAL_SECONDS = 3.0, 0.5
_FIRST_POLL, _LONGEST_POLL = 0.01, 0.1
_process = [uuid4().hex]
# The latest write under way to each key and partition, by any cache of this process.
_pending: dict[str, tuple[Future[bool], float]] = {}


class _Part(NamedTuple):
    """Each has its own breaker: a full store can still be read, and so can other shards."""

    reads: WorkerPool
    searches: WorkerPool  # apart, so that an exact hit never queues behind one
    writes: "WriteQueue"
    claims: "Claims"


class StoreClient:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._changes = WorkerPool("store", store.concurrency)  # they wait for disks and replicas
        self._parts: dict[str, _Part] = {}
        self._tokens: dict[str, str] = {}

    def read(self, keys: Sequence[str], deadline: Deadline) -> Steps[Snapshot]:
        yield from _landed(keys, deadline)
        pool, in_task = self._part(keys[0]).reads, (yield from current_task())
        # The hop to a worker costs more than most reads. An event loop cannot wait at all.
        found = deadline.attempt(
            pool, lambda left: self._store.read_within(keys, 0 if in_task else left)
        )
        found = found or (yield from deadline.spend(pool, partial(self._store.read, keys)))
        self._tokens[keys[0][0]] = found.invalidation_token
        return found

    def last_token(self, key: str) -> str | None:
        """An invalidation token that is older than a read's would be, and so only stricter."""
        return self._tokens.get(key[0])

    def nearest(
        self, partitions: Sequence[str], vector: Vector, count: int, deadline: Deadline
    ) -> Steps[list[Neighbour]]:
        yield from _landed(partitions, deadline)
        search = partial(self._store.nearest, partitions, vector, count)
        return (yield from deadline.spend(self._part(partitions[0]).searches, search))

    def put(self, write: Write) -> Future[bool]:
        """Queue it. The future says whether the store took it."""
        return self._part(write.record.key).writes.put(write)

    def write(self, write: Write, deadline: Deadline) -> Steps[bool]:
        if not (yield from deadline.wait_for(taken := self.put(write))):
            raise Fault("the store timed out")
        return taken.result()

    def remove(self, tags: Collection[str], deadline: Deadline) -> Steps[int]:
        def remove() -> int:
            settle()
            return self._store.remove(tags)

        return (yield from deadline.spend(self._changes, remove))

    def set_flags(self, add: Collection[str], deadline: Deadline) -> Steps[None]:
        yield from deadline.spend(self._changes, partial(self._store.set_flags, add))

    def claims(self, key: str) -> "Claims | None":
        return self._part(key).claims if self._store.shared else None

    def flush(self) -> None:
        for part in self._parts.copy().values():
            part.writes.flush()

    def _part(self, key: str) -> _Part:
        if (name := self._store.part_of(key)) not in self._parts:
            store = self._store
            new = _Part(
                WorkerPool("store", store.concurrency),
                WorkerPool("store", store.concurrency),
                WriteQueue(store),
                Claims(store, self._timeout),
            )
            self._parts.setdefault(name, new)
        return self._parts[name]


class WriteQueue(ForkSafe):
    """Writes in batches, off the response path."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._breaker = Breaker()
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Condition()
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
            self._lock.notify()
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
            if threading.main_thread().is_alive():  # else daemon threads could hold up the exit
                self._lock.wait_for(lambda: self._waiting, _LINGER_SECONDS)
            batch = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
            self._bytes -= sum(len(write.record.body) for write, _ in batch)
            self._draining = bool(batch)
        return batch


class Claims(ForkSafe):
    """Lets identical requests in several processes wait for a single model call.

    A claim in the store lapses within seconds unless its holder renews it, so a leader that dies
    releases the others.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._pool = WorkerPool("store", store.concurrency)
        self._renewals = WorkerPool("claims", 1)
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[str, tuple[str, Callable[[], bool]]] = {}  # holder -> key, `over`
        self._renewing = False

    def join(
        self, key: str, over: Callable[[], bool], deadline: Deadline, *, may_wait: bool
    ) -> Steps[Callable[[], None]]:
        """Claim the key, or wait for its holder, until `over`. Returns what releases the claim."""
        thread = f"{_process[-1]} {threading.get_ident()}"
        me, pause = f"{thread} {uuid4().hex}", _FIRST_POLL
        claim = partial(self._store.claim, key, me, _LAPSE_SECONDS)
        with suppress(Fault):  # at worst, the model is called twice
            holder = leader = yield from deadline.spend(self._pool, claim)
            may_wait = may_wait and not leader.startswith(thread)
            while may_wait and holder == leader and not over():
                yield from wait(Future(), pause)
                pause = min(2 * pause, _LONGEST_POLL)
                holder = yield from Deadline(self._timeout).spend(self._pool, claim)
            if holder == me:
                self._hold(me, key, over)
        return partial(self._release, me)

    def _hold(self, holder: str, key: str, over: Callable[[], bool]) -> None:
        with self._lock:
            self._held[holder] = key, over
            if not self._renewing:
                self._renewing = True
                self._renewals.submit(self._renew)

    def _release(self, holder: str) -> None:
        if held := self._held.pop(holder, None):
            self._pool.submit(partial(self._store.claim, held[0], holder, 0))

    def _renew(self) -> None:
        while self._renewing:
            time.sleep(_RENEWAL_SECONDS)
            for holder, (key, over) in self._held.copy().items():
                if over():
                    self._release(holder)
                elif holder in self._held:
                    with suppress(Exception):
                        self._store.claim(key, holder, _LAPSE_SECONDS)
            with self._lock:
                self._renewing = bool(self._held)


def _landed(names: Iterable[str], deadline: Deadline) -> Steps[None]:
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
at_fork(after_in_child=lambda: _process.append(uuid4().hex))
