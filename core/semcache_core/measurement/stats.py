"""Counts this process's decisions and passes them to the application's hook."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, replace

from semcache_core.options import Options
from semcache_core.path.turn import Lookup
from semcache_core.results import Event, Result

log = logging.getLogger("semcache")
_ENOUGH_REQUESTS, _NEARLY_ALL = 20, 0.9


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
    tokens_saved: int
    seconds_saved: float
    cost_saved: float | None
    entries: int | None  # in the whole store; None if it cannot be reached


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._outcomes: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._bypasses: Counter[str] = Counter()
        self._not_stored: Counter[str] = Counter()
        self._tokens, self._seconds = 0, 0.0
        self._cost: float | None = None
        self._said: set[str] = set()

    def record(self, lookup: Lookup, result: Result) -> None:
        event = self._event(lookup, result)
        with self._lock:
            self._outcomes[event.outcome] += 1
            if event.outcome == "miss":
                self._misses[event.reason] += 1
            if event.outcome == "bypass":
                self._bypasses[event.reason] += 1
                self._notice_bypasses()
            if event.not_stored_because:
                self._not_stored[event.not_stored_because] += 1
            self._tokens += event.input_tokens_saved + event.output_tokens_saved
            self._seconds += event.seconds_saved
            if event.cost_saved is not None:
                self._cost = (self._cost or 0) + event.cost_saved
        try:
            if self._options.on_event:
                self._options.on_event(event)
        except Exception as error:
            self.warn_once(f"on_event raised {type(error).__name__}; requests are not affected.")

    def warn_once(self, message: str, about: str | None = None) -> None:
        if (about or message) not in self._said:
            self._said.add(about or message)
            log.warning("SemCache: %s", message)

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
                reasons=dict((self._misses + self._bypasses).most_common()),
                not_stored=dict(self._not_stored.most_common()),
                tokens_saved=self._tokens,
                seconds_saved=self._seconds,
                cost_saved=self._cost,
                entries=entries,
            )

    def _event(self, lookup: Lookup, result: Result) -> Event:
        distances = tuple(candidate.distance for candidate in result.candidates)
        # A request that was never admitted may hold a secret.
        with_text = self._options.text_in_events and lookup.turn is not None
        event = Event(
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
            question=lookup.question if with_text else None,
        )
        if not (result.hit and lookup.turn and (entry := lookup.turn.served)):
            return event
        price = self._options.prices.get(entry.model or "")
        return replace(
            event,
            input_tokens_saved=entry.input_tokens,
            output_tokens_saved=entry.output_tokens,
            seconds_saved=max(0.0, entry.generation_seconds - lookup.seconds),
            cost_saved=price
            and (entry.input_tokens * price[0] + entry.output_tokens * price[1]) / 1e6,
        )

    def _notice_bypasses(self) -> None:
        requests, bypassed = self._outcomes.total(), self._outcomes["bypass"]
        if requests >= _ENOUGH_REQUESTS and bypassed >= _NEARLY_ALL * requests:
            reason = self._bypasses.most_common(1)[0][0]
            message = f"{bypassed} of {requests} requests bypassed the cache, mostly: {reason}."
            self.warn_once(message, about="bypasses")
