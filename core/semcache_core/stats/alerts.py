"""Watches one process's traffic for faults, for a useless set-up, and for unhappy askers."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np
from cachetools import LRUCache, TTLCache

from semcache_core._runtime.digests import digest
from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.wording import canonical, trim
from semcache_core.scope import partitioning, person
from semcache_core.stats import Trace
from semcache_core.stats.stats import wrong_share
from semcache_core.types import Alert, AlertKind

log = logging.getLogger("semcache")
_ENOUGH_REQUESTS, _NEARLY_ALL = 20, 0.9
_SECONDS, _SAME_SUBJECT = 120, 0.45
_BLOCK, _SIGMAS = 200, 4
_QUIET_SECONDS = 60  # between two alerts of one kind
_NOTICED: dict[AlertKind, str] = {
    "wrong_scope": "the store returned a record of another scope; it was not served.",
    "stale_source": "a request found an answer from another version of its source.",
}


class Watch:
    """Raises the alerts."""

    def __init__(self, max_false_hits: float, clock: Callable[[], float]) -> None:
        self._cap, self._clock = max_false_hits, clock
        self._hits, self._distances = _Shift(0.2), _Shift(0.08)
        self._matches: deque[bool] = deque(maxlen=5000)  # true for a semantic one
        self._audits: deque[list[str]] = deque(maxlen=2000)
        self._last: dict[AlertKind, float] = {}

    def request(self, trace: Trace) -> Iterator[Alert]:
        result = trace.withheld or trace.result
        for kind in trace.alerts:
            yield from self._alert(kind, _NOTICED[kind])
        if result.hit:
            self._matches.append(result.outcome == "semantic")
        if moved := self._hits.add(result.hit):
            yield from self._alert(
                "hit_rate_jump", "the hit rate went from {:.0%} to {:.0%}.".format(*moved)
            )
        if result.candidates and (moved := self._distances.add(result.candidates[0].distance)):
            message = "the mean distance to the nearest entry went from {:.2f} to {:.2f}."
            yield from self._alert("distance_drift", message.format(*moved))

    def audit(self, metrics: list[str]) -> Iterator[Alert]:
        self._audits.append(metrics)
        if "audit_wrong" not in metrics:
            return
        counts = Counter(metric for audit in self._audits for metric in audit)
        if wrong := wrong_share(counts, counts):
            per_hit = wrong.scaled(fmean(self._matches or [True]))
            if per_hit.low > self._cap:
                message = f"the false-hit rate is {per_hit}, over its cap of {self._cap:.1%}."
                yield from self._alert("false_hits", message)

    def _alert(self, kind: AlertKind, message: str) -> Iterator[Alert]:
        if self._clock() - self._last.get(kind, -math.inf) >= _QUIET_SECONDS:
            self._last[kind] = self._clock()
            yield Alert(kind, message)


class _Shift:
    """Compares each block of values with the one before. The first is a cache warming up."""

    def __init__(self, least: float) -> None:
        self._least = least
        self._blocks = 0
        self._before: list[float] = []
        self._now: list[float] = []

    def add(self, value: float) -> tuple[float, float] | None:
        self._now.append(float(value))
        if len(self._now) < _BLOCK:
            return None
        before, now = self._before, self._now
        self._blocks, self._before, self._now = self._blocks + 1, now, []
        if self._blocks < 3:
            return None
        noise = math.sqrt((np.var(before, ddof=1) + np.var(now, ddof=1)) / _BLOCK)
        moved = abs(fmean(now) - fmean(before)) > max(self._least, _SIGMAS * noise)
        return (fmean(before), fmean(now)) if moved else None


class Advice:
    """Notices a set-up under which the cache can do no good, and says so once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._requests = 0
        self._bypasses: Counter[str] = Counter()
        self._prompts: LRUCache[str, set[int]] = LRUCache(1024)
        self._new_prompt: deque[bool] = deque(maxlen=_ENOUGH_REQUESTS // 2)

    def say_once(self, message: str, about: str | None = None) -> None:
        if (about or message) not in self._said:
            self._said.add(about or message)
            log.warning("SemCache: %s", message)

    def consider(self, trace: Trace) -> None:
        self._requests += 1
        if trace.result.outcome == "bypass":
            self._consider_bypass(trace.result.reason)
        self._consider_system_prompt(trace)

    def _consider_bypass(self, reason: str) -> None:
        self._bypasses[reason] += 1
        bypassed = self._bypasses.total()
        if self._requests >= _ENOUGH_REQUESTS and bypassed >= _NEARLY_ALL * self._requests:
            commonest = self._bypasses.most_common(1)[0][0]
            message = (
                f"{bypassed} of {self._requests} requests bypassed the cache, mostly: {commonest}."
            )
            self.say_once(message, about="bypasses")

    def _consider_system_prompt(self, trace: Trace) -> None:
        request = trace.request
        # Retrieved documents in a system prompt change for a good reason.
        if not (trace.ruling and request.system) or request.sources:
            return
        seen = self._prompts.setdefault(digest(partitioning(trace.names), request.model), set())
        if seen:
            self._new_prompt.append(hash(request.system) not in seen)
        if len(seen) > 100:
            seen.clear()
        seen.add(hash(request.system))
        if sum(self._new_prompt) == self._new_prompt.maxlen:
            self.say_once(
                "the system prompt changes on nearly every call, which defeats this cache and "
                "the provider's. If it holds a timestamp or an id, take that out or coarsen it."
            )


class Rephrasing:
    """Notices a person who asks again, in other words, right after a hit."""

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
