"""How a request reaches the store: never waiting past its budget, and seeing its own writes."""

from collections.abc import Collection, Sequence
from functools import partial

from semcache_core.concurrency.budget import Budget
from semcache_core.concurrency.lanes import Lane
from semcache_core.concurrency.steps import Steps
from semcache_core.errors import Fault
from semcache_core.stores.contract import Neighbour, Snapshot, Store, Write
from semcache_core.stores.queue import WriteQueue, landed
from semcache_core.vectors import Vector


class Access:
    def __init__(self, store: Store) -> None:
        self.store, self.queue = store, WriteQueue(store)
        self._lane = Lane("store", store.concurrency)

    def read(self, keys: Sequence[str], budget: Budget) -> Steps[Snapshot]:
        yield from landed(keys, budget)
        return (yield from budget.spend(self._lane, partial(self.store.read, keys)))

    def nearest(
        self, partitions: Sequence[str], vector: Vector, count: int, budget: Budget
    ) -> Steps[list[Neighbour]]:
        yield from landed(partitions, budget)
        search = partial(self.store.nearest, partitions, vector, count)
        return (yield from budget.spend(self._lane, search))

    def write(self, write: Write, budget: Budget) -> Steps[bool]:
        """Wait until the store has taken it, or refused."""
        if not (yield from budget.wait_for(taken := self.queue.put(write))):
            raise Fault("the store timed out")
        return taken.result()

    def remove(self, tags: Collection[str], budget: Budget) -> Steps[int]:
        def remove() -> int:
            self.queue.flush()
            return self.store.remove(tags)

        return (yield from budget.spend(self._lane, remove))
