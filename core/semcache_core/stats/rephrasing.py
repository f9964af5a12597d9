"""Notices a person who asks again, in other words, right after a hit."""

from collections.abc import Callable

from cachetools import TTLCache

from semcache_core._runtime.digests import digest
from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.wording import canonical, trim
from semcache_core.scope import person
from semcache_core.stats.trace import Trace

_SECONDS, _SAME_SUBJECT = 120, 0.45


class Rephrasing:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._hits: TTLCache[str, tuple[str, Vector, dict[str, str]]] = TTLCache(
            10_000, _SECONDS, clock
        )

    def consider(self, trace: Trace, labels: dict[str, str]) -> dict[str, str] | None:
        """The labels of the hit that this request rephrases, if it does."""
        if (who := person(trace.names)) is None:
            return None
        earlier, question = self._hits.pop(who, None), trace.request.question
        vector = trace.recall(trim(question)) if trace.recall else None
        if vector is None:
            return None
        wording = digest(canonical(question))
        if trace.result.hit:
            self._hits[who] = wording, vector, labels
        if earlier and earlier[0] != wording and distance(earlier[1], vector) <= _SAME_SUBJECT:
            return earlier[2]
        return None
