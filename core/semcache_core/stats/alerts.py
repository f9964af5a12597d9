"""Watches one process's traffic for signs that something has gone wrong."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from statistics import fmean, variance

from semcache_core.rates import rate
from semcache_core.stats.trace import Trace
from semcache_core.types import Alert, AlertKind, Verdict

_BLOCK, _SIGMAS = 200, 4
_QUIET_SECONDS = 60  # between two alerts of one kind
_NOTICED: dict[AlertKind, str] = {
    "wrong_scope": "the store returned a record of another scope; it was not served.",
    "stale_source": "a request found an answer from another version of its source.",
}


class Watch:
    def __init__(self, max_false_hits: float, clock: Callable[[], float]) -> None:
        self._cap, self._clock = max_false_hits, clock
        self._hits, self._distances = _Shift(0.2), _Shift(0.08)
        self._matches: deque[bool] = deque(maxlen=5000)  # true for a semantic one
        self._wrong: deque[bool] = deque(maxlen=1000)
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

    def audit(self, verdict: Verdict) -> Iterator[Alert]:
        if verdict in ("right", "wrong"):
            self._wrong.append(verdict == "wrong")
        if (
            verdict == "wrong"
            and self._matches
            and (wrong := rate(sum(self._wrong), len(self._wrong)))
        ):
            per_hit = wrong.scaled(fmean(self._matches))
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
        noise = math.sqrt((variance(before) + variance(now)) / _BLOCK)
        moved = abs(fmean(now) - fmean(before)) > max(self._least, _SIGMAS * noise)
        return (fmean(before), fmean(now)) if moved else None
