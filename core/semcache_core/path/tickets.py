"""Lets a `store` after a `lookup` lose to an invalidation that came between the two."""

from contextvars import ContextVar
from uuid import uuid4

from semcache_core.freshness import Versions
from semcache_core.path.turn import Turn

_Miss = tuple[str, tuple[str, Versions]]
_missed: ContextVar[tuple[_Miss, ...]] = ContextVar("semcache_missed", default=())
_REMEMBERED = 256


class Tickets:
    """The tickets of each thread's or task's latest misses in one cache."""

    def __init__(self) -> None:
        self._cache = uuid4().hex

    def keep(self, turn: Turn) -> None:
        if turn.ticket:
            miss = self._cache + turn.key, (turn.ticket, turn.sources)
            _missed.set((*_missed.get()[-_REMEMBERED:], miss))

    def restore(self, turn: Turn) -> None:
        """Give a `store` the ticket and the sources of the `lookup` before it."""
        key, missed = self._cache + turn.key, _missed.get()
        if earlier := dict(missed).get(key):
            turn.ticket, turn.sources = earlier[0], turn.sources or earlier[1]
            _missed.set(tuple(miss for miss in missed if miss[0] != key))
