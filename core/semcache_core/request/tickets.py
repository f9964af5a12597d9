"""Lets a `store` after a `lookup` lose to an invalidation that came between the two."""

from contextvars import ContextVar
from uuid import uuid4

from semcache_core.state.turn import Lookup, Turn

_missed: ContextVar[tuple[tuple[str, Lookup], ...]] = ContextVar("semcache_missed", default=())
_REMEMBERED = 256


class Tickets:
    """The tickets of each thread's or task's latest misses in one cache."""

    def __init__(self) -> None:
        self._cache = uuid4().hex

    def keep(self, lookup: Lookup) -> None:
        if lookup.turn and lookup.turn.invalidation_token:
            _missed.set((*_missed.get()[-_REMEMBERED:], (self._cache + lookup.turn.key, lookup)))

    def restore(self, turn: Turn) -> Lookup | None:
        """Give a `store` the ticket and the sources of the `lookup` before it."""
        key, missed = self._cache + turn.key, _missed.get()
        if (earlier := dict(missed).get(key)) and earlier.turn:
            turn.invalidation_token, turn.sources = (
                earlier.turn.invalidation_token,
                turn.sources or earlier.turn.sources,
            )
            _missed.set(tuple(miss for miss in missed if miss[0] != key))
        return earlier
