"""Counts this process's decisions and passes them to the application's hook."""

import threading
from collections import Counter
from dataclasses import dataclass

from semcache_core.measurement import savings
from semcache_core.measurement.advice import Advice
from semcache_core.measurement.savings import Saving
from semcache_core.options import Options
from semcache_core.path.turn import Lookup
from semcache_core.request import Usage
from semcache_core.results import Event, Result


@dataclass(frozen=True)
class Stats:
    requests: int
    exact: int
    semantic: int
    misses: int
    bypasses: int
    hit_rate: float | None  # None before the first request
    reasons: dict[str, int]  # of misses and bypasses, the most frequent first
    not_stored: dict[str, int]
    saved: dict[str, Saving]  # by tier: exact, semantic and prefix
    seconds_saved: float
    entries: int | None  # in the whole store; None if it cannot be reached


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.RLock()  # collecting an abandoned stream records from anywhere
        self._outcomes: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._not_stored: Counter[str] = Counter()
        self._saved = dict.fromkeys(["exact", "semantic", "prefix"], Saving())
        self._seconds = 0.0
        self.advice = Advice()

    def record(self, lookup: Lookup, result: Result, spent: Usage | None = None) -> None:
        price = self._options.prices.get(lookup.request.model or "")
        entry = lookup.turn.served if lookup.turn and result.hit else None
        if entry:
            saving = savings.of_a_hit(entry.usage, price)
        else:
            saving = savings.of_a_prefix(spent, price) if spent else Saving()
        seconds = max(0.0, entry.generation_seconds - lookup.seconds) if entry else 0.0
        with self._lock:
            self._outcomes[result.outcome] += 1
            self._saved[result.outcome if result.hit else "prefix"] += saving
            self._seconds += seconds
            if not result.hit:
                self._reasons[result.reason] += 1
            if result.not_stored_because:
                self._not_stored[result.not_stored_because] += 1
            self.advice.consider(lookup)
        try:
            if self._options.on_event:
                self._options.on_event(self._event(lookup, result, saving, seconds))
        except Exception as error:
            self.advice.say_once(f"on_event raised {type(error).__name__}; requests go on.")

    def stats(self, entries: int | None) -> Stats:
        with self._lock:
            counts, requests = self._outcomes, self._outcomes.total()
            return Stats(
                requests=requests,
                exact=counts["exact"],
                semantic=counts["semantic"],
                misses=counts["miss"],
                bypasses=counts["bypass"],
                hit_rate=(counts["exact"] + counts["semantic"]) / requests if requests else None,
                reasons=dict(self._reasons.most_common()),
                not_stored=dict(self._not_stored.most_common()),
                saved=dict(self._saved),
                seconds_saved=self._seconds,
                entries=entries,
            )

    def _event(self, lookup: Lookup, result: Result, saving: Saving, seconds: float) -> Event:
        distances = tuple(candidate.distance for candidate in result.candidates)
        # A request that was never admitted may hold a secret.
        with_text = self._options.text_in_events and lookup.turn is not None
        return Event(
            outcome=result.outcome,
            reason=result.reason,
            scope=lookup.turn.scope if lookup.turn else None,
            intent=result.intent,
            distances=distances or (() if result.distance is None else (result.distance,)),
            entry_id=result.entry_id,
            age=result.age,
            seconds=lookup.seconds,
            stored=result.stored,
            not_stored_because=result.not_stored_because,
            tokens_saved=saving.tokens,
            cost_saved=saving.cost,
            seconds_saved=seconds,
            question=lookup.request.question if with_text else None,
        )
