"""Counts each decision, and passes it to the application's hook."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from semcache_core._runtime.forks import ForkSafe
from semcache_core.options import Options
from semcache_core.stats import Trace, labels_of
from semcache_core.stats.alerts import Advice, Rephrasing, Watch
from semcache_core.stats.costs import saved_by_hit, saved_by_prefix
from semcache_core.stats.stats import Saving
from semcache_core.stats.tally import Tally
from semcache_core.types import Alert, Event, Verdict

T = TypeVar("T")


class Recorder(ForkSafe):
    def __init__(self, tally: Tally, options: Options) -> None:
        self._tally, self._options = tally, options
        self._watch = Watch(options.max_false_hits, options.clock)
        self._rephrasing = Rephrasing(options.clock)
        # Audits end in the background, so what they find goes out with the next event.
        self._alerts: deque[Alert] = deque(maxlen=100)
        self._verdicts: deque[Verdict] = deque(maxlen=1000)
        self.advice = Advice()
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # collecting an abandoned stream records from anywhere

    def record(self, trace: Trace) -> None:
        result, saving, seconds = trace.result, self._saved(trace), trace.seconds_saved
        labels, add = labels_of(trace), self._tally.add
        add(labels, **{result.outcome: 1})
        if withheld := trace.withheld:
            add(labels, **{f"withheld_{withheld.outcome}": 1})
        if not result.hit:
            add({"reason": result.reason}, count=1)
        if result.not_stored_because:
            self.not_stored(result.not_stored_because)
        if result.arm:
            self.observe("seconds", result.arm, trace.seconds_in_all)
        add({"all": ""}, seconds_saved=seconds)
        priced = {} if saving.cost is None else {"cost": saving.cost, "priced": 1}
        add({"saved": result.outcome if result.hit else "prefix"}, **saving.counted_by, **priced)
        with self._lock:
            self.advice.consider(trace)
            self._raise(self._watch.request(trace))
            if earlier := self._rephrasing.consider(trace, labels):
                add(earlier, rephrased=1)
        self._tally.request_ended()
        try:
            if self._options.on_event:
                self._options.on_event(self._event(trace, saving))
        except Exception as error:
            self.advice.say_once(f"on_event raised {type(error).__name__}; requests go on.")

    def not_stored(self, reason: str) -> None:
        self._tally.add({"not_stored": reason}, count=1)

    def audited(self, trace: Trace, verdict: Verdict, *, by_local_models: bool = False) -> None:
        control = (trace.withheld or trace.result).outcome == "exact"
        metrics = [f"control_{verdict}" if control else f"audit_{verdict}"]
        if by_local_models and not control and verdict != "cannot_tell":
            metrics.append("judged_locally")
        self._tally.add(labels_of(trace), **dict.fromkeys(metrics, 1))
        with self._lock:
            self._verdicts.extend([] if control else [verdict])
            self._raise(self._watch.audit(metrics))

    def hits(self) -> float:
        """Of every process on the store. It waits for the store."""
        counts = self._tally.totals()["all", ""]
        return counts["exact"] + counts["semantic"]

    def observe(self, dimension: str, name: str, value: float) -> None:
        self._tally.add({dimension: name}, count=1, sum=value, squares=value * value)

    def _raise(self, alerts: Iterator[Alert]) -> None:
        for alert in alerts:
            self._alerts.append(alert)
            self._tally.add({"alert": alert.kind}, count=1)
            self.advice.say_once(alert.message, about=alert.kind)

    def _saved(self, trace: Trace) -> Saving:
        price = self._options.prices.get(trace.request.model or "")
        if trace.saved:
            return saved_by_hit(trace.saved, price)
        return saved_by_prefix(trace.spent, price) if trace.spent else Saving()

    def _event(self, trace: Trace, saving: Saving) -> Event:
        result = trace.result
        distances = tuple(candidate.distance for candidate in result.candidates)
        # A request that was never admitted may hold a secret.
        with_text = self._options.text_in_events and trace.ruling is not None
        return Event(
            outcome=result.outcome,
            reason=result.reason,
            scope=trace.scope,
            intent=result.intent,
            arm=result.arm,
            distances=distances or (() if result.distance is None else (result.distance,)),
            entry_id=result.entry_id,
            age=result.age,
            seconds=trace.seconds,
            seconds_in_all=trace.seconds_in_all,
            stored=result.stored,
            not_stored_because=result.not_stored_because,
            tokens_saved=saving.tokens,
            cost_saved=saving.cost,
            seconds_saved=trace.seconds_saved,
            alerts=tuple(_drained(self._alerts)),
            audits=tuple(_drained(self._verdicts)),
            question=trace.request.question if with_text else None,
        )


def _drained(queue: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()
