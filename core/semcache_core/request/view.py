"""The store as one request may see it: within its time, its scope and its sources' versions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from semcache_core._runtime.steps import Steps
from semcache_core.freshness import outdated
from semcache_core.state.address import Space
from semcache_core.state.entries import Entry, parsed
from semcache_core.state.switch import DISABLED, off_flags
from semcache_core.state.turn import Turn
from semcache_core.stores.access import Access
from semcache_core.stores.contract import Record, Snapshot, Write
from semcache_core.types import Fault

T = TypeVar("T")


class View:
    CORRUPT = "the stored entry is corrupt"

    def __init__(self, turn: Turn, access: Access, clock: Callable[[], float]) -> None:
        self.turn, self._access, self.clock = turn, access, clock
        self.shared: list[Space] = []  # read, but never written by this request
        self.passed_over: str | None = None  # why an entry that was found is no use
        self._flags: frozenset[str] = frozenset()

    def read(self, keys: Sequence[str]) -> Steps[Snapshot]:
        snapshot = yield from self._reaching(self._access.read(keys, self.turn.deadline))
        self._flags = snapshot.flags
        return snapshot

    def nearest(self, count: int) -> Steps[list[tuple[Entry, float]]]:
        turn = self.turn
        assert turn.matcher and turn.vector is not None
        where = partial(Space.partition, embedder=turn.matcher.embedder.name, size=len(turn.vector))
        partitions = list(map(where, (turn.space, *self.shared)))
        found = yield from self._reaching(
            self._access.nearest(partitions, turn.vector, count, turn.deadline)
        )
        return [(entry, n.distance) for n in found if (entry := self.open(n.body))]

    def keep(self, note: Record) -> None:
        if self.turn.invalidation_token:
            with suppress(Fault):  # the lookup stands without it
                self._access.put(Write(note, self.turn.invalidation_token))

    def disabled(self) -> bool:
        return bool(self._flags & off_flags(self.turn.intent_name, self.turn.names))

    def open(self, body: bytes | None) -> Entry | None:
        """The entry, if this request may be served from it."""
        if body is None:
            return None
        if not (entry := parsed(Entry, body)):
            self.passed_over = self.CORRUPT
        elif entry.space not in [space.id for space in (self.turn.space, *self.shared)]:
            self.passed_over = "the store returned an entry of another scope"
            self.turn.noticed.add("wrong_scope")
        elif self._flags & off_flags(entry.intent, self.turn.names):  # it may be published
            self.passed_over = DISABLED
        elif entry.expires_at <= self.clock():
            self.passed_over = "the stored answer has expired"
        elif outdated(entry.sources, self.turn.sources):
            self.passed_over = "a source has another version"
            self.turn.noticed.add("stale_source")
        else:
            return entry
        return None

    def _reaching(self, steps: Steps[T]) -> Steps[T]:
        try:
            return (yield from steps)
        except Fault:
            self.turn.invalidation_token = (
                None  # a failing store is neither claimed in nor written to
            )
            raise
