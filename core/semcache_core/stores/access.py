"""How a request reaches the store: never waiting past its deadline, and seeing its own writes."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import WorkerPool
from semcache_core.stores.claims import Claims
from semcache_core.stores.contract import Neighbour, Snapshot, Store, Write
from semcache_core.stores.queue import WriteQueue, landed, settle
from semcache_core.types import Fault


class _Part(NamedTuple):
    """Each has its own breaker: a full store can still be read, and so can other shards."""

    reads: WorkerPool
    writes: WriteQueue
    claims: Claims


class Access:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._parts: dict[str, _Part] = {}

    def read(self, keys: Sequence[str], deadline: Deadline) -> Steps[Snapshot]:
        yield from landed(keys, deadline)
        return (
            yield from deadline.spend(self._part(keys[0]).reads, partial(self._store.read, keys))
        )

    def nearest(
        self, partitions: Sequence[str], vector: Vector, count: int, deadline: Deadline
    ) -> Steps[list[Neighbour]]:
        yield from landed(partitions, deadline)
        search = partial(self._store.nearest, partitions, vector, count)
        return (yield from deadline.spend(self._part(partitions[0]).reads, search))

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

        return (yield from deadline.spend(self._part("0").reads, remove))

    def set_flags(self, add: Collection[str], deadline: Deadline) -> Steps[None]:
        yield from deadline.spend(self._part("0").reads, partial(self._store.set_flags, add))

    def claims(self, key: str) -> Claims | None:
        return self._part(key).claims if self._store.shared else None

    def flush(self) -> None:
        for part in self._parts.copy().values():
            part.writes.flush()

    def _part(self, key: str) -> _Part:
        if (name := self._store.part_of(key)) not in self._parts:
            store = self._store
            new = _Part(
                WorkerPool("store", store.concurrency),
                WriteQueue(store),
                Claims(store, self._timeout),
            )
            self._parts.setdefault(name, new)
        return self._parts[name]
