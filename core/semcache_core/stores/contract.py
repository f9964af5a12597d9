"""What the core asks of a store. A store keeps records and decides nothing about them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from semcache_core._runtime.vectors import Vector
from semcache_core.types import SetupError

FORMAT = 1
# An entry holds an answer. A note is bookkeeping, such as a remembered wording.
Kind = Literal["entry", "note"]
# A write is refused if more removals than this came while its answer was being made.
REMOVALS_REMEMBERED = 1000


@dataclass(frozen=True)
class Record:
    key: str
    kind: Kind
    body: bytes
    tags: frozenset[str]
    expires_at: float
    partition: str | None = None
    vector: Vector | None = None
    pinned: bool = False  # only expiry or a removal ends it, never eviction


class Write(NamedTuple):
    """It is refused if one of these flags is set, or a removal since the ticket matches it."""

    record: Record
    invalidation_token: str | None = None
    unless: Collection[str] = ()
    replacing: bytes | None = None  # if given, the body that the key must still have


@dataclass(frozen=True)
class Snapshot:
    invalidation_token: str  # stands for the latest removal, in the home of the first key read
    flags: frozenset[str]
    bodies: dict[str, bytes]


@dataclass(frozen=True)
class Neighbour:
    body: bytes
    distance: float


class Store(Protocol):
    """Keys, tags and partitions are hex digests. The core checks expiry again on what it reads.

    The first character of a key names its home, such as a shard. A record's partition and its
    ticket are of the same home.
    """

    concurrency: int
    shared: bool  # whether other processes can reach it

    def part_of(self, key: str) -> str:
        """Names the part that holds the key, where parts can fail one by one. It never waits."""

    def read(self, keys: Sequence[str]) -> Snapshot: ...

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        """The nearest records within the partitions, nearest first."""

    def write(self, writes: Sequence[Write]) -> list[bool]:
        """Check and write each record atomically, and say which were taken."""

    def remove(self, tags: Collection[str]) -> int:
        """Remove records that have all of the tags, and count the entries among them."""

    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None: ...

    def claim(self, key: str, holder: str, seconds: float) -> str:
        """Hold the key for this long, unless another does. Returns who holds it. 0 releases."""

    def count(self) -> int:
        """The number of entries."""

    def scan(self, kind: Kind, tags: Collection[str], limit: int) -> list[bytes]:
        """The bodies of some live records that have all of the tags."""

    def add_counts(self, amounts: Mapping[str, float]) -> None: ...

    def counts(self) -> dict[str, float]: ...

    def reset_counts(self) -> None: ...

    def hazards(self) -> list[str]:
        """Settings of the server that could do harm, each with its fix."""

    def close(self) -> None: ...


def check_format(found: object, store: str) -> None:
    if found != FORMAT:
        raise SetupError(
            f"{store} has store format {found}, and this version reads format {FORMAT}. "
            "Upgrade safe-semcache, or name another store."
        )
