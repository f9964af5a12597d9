"""Learns from each request in the background: places its answer, labels its match, and refits."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from cachetools import LRUCache

from semcache_core.concurrency.forks import ForkSafe
from semcache_core.concurrency.lanes import Lane
from semcache_core.learning.evidence import Evidence
from semcache_core.learning.fitting import learn
from semcache_core.learning.grouping import group_of
from semcache_core.learning.rule import group_key
from semcache_core.learning.signals import Observation
from semcache_core.models.agreement import Agreement
from semcache_core.models.defaults import default_judge
from semcache_core.options import Options
from semcache_core.policy.sensitive import has_secret
from semcache_core.stores.contract import Record, Store, Write
from semcache_core.vectors import Vector

_MOST_WAITING = 2000  # past this, a request teaches nothing
_BATCH, _BATCH_SECONDS = 50, 5
_PATIENCE_SECONDS = 60


@dataclass
class Lesson:
    """What one request under an error budget can teach."""

    learner: str
    blank: Evidence  # for a learner that has seen nothing yet
    question: str
    neighbours: list[str] = field(default_factory=list)  # their answers
    offered: str = ""
    seen: Observation | None = None  # None if no entry got past the guards
    audit_rate: float = 0
    audited: bool = False  # it would have been served
    fresh: str = ""
    wrong: bool | None = None  # by the application's own judge
    stored: Write | None = None  # of the fresh answer


class Learner(ForkSafe):
    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        self._lane = Lane("learner", 1)
        # For each group, the mean of the questions that got its answer, and their number.
        self._askers: LRUCache[str, tuple[Vector, int]] = LRUCache(2000)
        super().__init__()

    def _reset(self) -> None:
        self._jobs: set[Future[None]] = set()
        self._batches: dict[str, tuple[float, Evidence, list[Observation]]] = {}

    def take(self, lesson: Lesson) -> None:
        if len(self._jobs) < _MOST_WAITING and (lesson.seen or lesson.fresh):
            self._jobs.add(job := self._lane.submit(partial(self._study, lesson)))
            job.add_done_callback(self._jobs.discard)

    def flush(self) -> None:
        if self._jobs or self._batches:
            wait([self._lane.submit(partial(self._refit, 0))], _PATIENCE_SECONDS)

    def _study(self, lesson: Lesson) -> None:
        seen = lesson.seen or Observation(
            learner=lesson.learner, signals=(), group="", eligible=False
        )
        judge = default_judge(self._options.models)
        if judge and lesson.fresh.strip() and not has_secret(lesson.fresh):
            seen = self._labelled(seen, lesson, judge)
        since, _, batch = self._batches.get(lesson.learner, (time.monotonic(), None, []))
        self._batches[lesson.learner] = since, lesson.blank, [*batch, seen]
        if len(batch) + 1 >= _BATCH or (seen.wrong and lesson.audited):
            self._fit(lesson.learner)
        self._refit(_BATCH_SECONDS)

    def _labelled(self, seen: Observation, lesson: Lesson, judge: Agreement) -> Observation:
        keys = {
            text: group_key(lesson.learner, text) for text in (lesson.fresh, *lesson.neighbours)
        }
        notes = self._store.read(list(keys.values())).bodies
        groups = {text: notes.get(key, key.encode()).decode() for text, key in keys.items()}
        own = groups[lesson.fresh] if keys[lesson.fresh] in notes else None
        group = group_of(lesson.fresh, own, lesson.neighbours, groups, judge)
        group = groups[lesson.fresh] = group or f"{time.time_ns() // 1000:016x}"
        if lesson.stored:
            entry, ticket, _ = lesson.stored
            note = Record(keys[lesson.fresh], "note", group.encode(), entry.tags, entry.expires_at)
            self._store.write([Write(note, ticket)])
        offered = groups.get(lesson.offered, "")
        return seen.model_copy(
            update={
                "group": offered,
                "wrong": offered != group if lesson.wrong is None else lesson.wrong,
                "fresh_group": group,
                "apart": self._apart(group, judge.embed(lesson.question)),
            }
        )

    def _apart(self, group: str, question: Vector) -> float | None:
        mean, count = self._askers.get(group, (np.zeros_like(question), 0))
        self._askers[group] = mean + (question - mean) / (count + 1), count + 1
        return float(1 - mean @ question) if count else None

    def _refit(self, older_than: float) -> None:
        while oldest := next(iter(self._batches), None):
            if time.monotonic() - self._batches[oldest][0] < older_than:
                break
            self._fit(oldest)

    def _fit(self, learner: str) -> None:
        _, blank, batch = self._batches.pop(learner)
        learn(self._store, batch, self._options.clock(), blank)
