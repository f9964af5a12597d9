"""What the cache asks of a store. A store keeps records and decides nothing about them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from semcache_core._runtime.vectors import Vector

# An entry holds an answer. A note is bookkeeping, such as a remembered wording.
Kind = Literal["entry", "note"]
# A store may refuse a write if more removals than this came while its answer was being made.
REMOVALS_REMEMBERED = 1000


@dataclass(frozen=True)
class Record:
    key: str
    kind: Kind
    body: bytes
    tags: frozenset[str]
    expires_at: float  # by the cache's clock
    partition: str | None = None  # where `nearest` finds it, if it has a vector
    vector: Vector | None = None  # float32, of length 1
    pinned: bool = False  # only expiry or a removal ends it, never eviction


class Write(NamedTuple):
    """A record, and the conditions under which the store must refuse it."""

    record: Record
    invalidation_token: str | None = None  # refused if a removal since this token selects it
    unless: Collection[str] = ()  # refused if one of these flags is set
    replacing: bytes | None = None  # refused unless the key still has this body


@dataclass(frozen=True)
class Snapshot:
    invalidation_token: str  # stands for the latest removal; never empty
    flags: frozenset[str]
    bodies: dict[str, bytes]  # of the keys that were found


@dataclass(frozen=True)
class Neighbour:
    body: bytes
    distance: float  # cosine distance, from 0 to 2


class Store(ABC):
    """Subclass this, and check the result with `semcache_core.stores.testing.StoreSuite`.

    Methods are called from several threads. They may block, and may raise any exception: a request
    then misses, and an operator gets a `StoreError`. The cache checks expiry again on what it
    reads.

    Keys, tags and partitions are hex digests. A store may shard by the first character of a key: a
    record's partition begins with the same character, and so does the first key of the read that
    gave its invalidation token.
    """

    concurrency = 1  # how many threads may usefully read at once
    shared = False  # whether other processes can reach it; if so, implement `claim`

    @abstractmethod
    def read(self, keys: Sequence[str]) -> Snapshot: ...

    @abstractmethod
    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        """The nearest records within the partitions, nearest first."""

    @abstractmethod
    def scan(
        self, kind: Kind, tags: Collection[str] = (), *, set_aside: bool = False
    ) -> Iterator[Record]:
        """Every live record that has all of the tags; with `set_aside`, also those set aside.

        The caller may stop early, and may write or remove as it goes.
        """

    @abstractmethod
    def write(self, writes: Sequence[Write]) -> list[bool]:
        """Check and write each record atomically, and say which were taken."""

    @abstractmethod
    def remove(self, *selections: Collection[str], keys: Collection[str] = ()) -> int:
        """Remove the records that have all the tags of any one selection, and those with the keys.

        An empty selection selects every record. Returns the number of live entries removed.
        """

    @abstractmethod
    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None:
        """Flags, such as the kill switch, come with every read. They never expire."""

    @abstractmethod
    def add_counts(
        self, amounts: Mapping[str, float], period: str = "", expires_at: float | None = None
    ) -> None:
        """Add to the named counts of a period, such as one hour. They expire together."""

    @abstractmethod
    def counts(self, periods: Collection[str] = ("",)) -> dict[str, float]:
        """Each count, summed over the periods."""

    @abstractmethod
    def remove_counts(self, prefix: str = "") -> None:
        """Remove, from every period, the counts whose names begin with the prefix."""

    def read_within(self, keys: Sequence[str], seconds: float) -> Snapshot | None:
        """`read` in the request's own thread, or None if the store cannot keep to the time.

        It may raise `TimeoutError` once the time is up. With 0, it must not wait at all.
        """
        return None

    def count(self) -> int:
        """The number of live entries."""
        return sum(1 for _ in self.scan("entry"))

    def claim(self, key: str, holder: str, seconds: float) -> str:
        """Hold the key for this long, unless another does. Returns who holds it. 0 releases."""
        return holder

    def part_of(self, key: str) -> str:
        """Names the part that holds the key, where parts can fail one by one. It never waits."""
        return ""

    def restore(self) -> int:
        """Bring back what was set aside, and count the entries.

        A store that may have lost a removal, as in a crash, sets its older records aside.
        """
        return 0

    def purge(self) -> None:
        """Finish an erasure: rid the store's logs and snapshots of all that has been removed."""
        return

    def hazards(self) -> list[str]:
        """What `semcache doctor` should report, each with its fix."""
        return []

    def close(self) -> None:
        return
