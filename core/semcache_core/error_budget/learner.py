"""Learns from each request in the background: places its answer, labels its match, and refits."""

import atexit
import threading
import time
import weakref
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import WorkerPool
from semcache_core.error_budget.evidence import Evidence
from semcache_core.error_budget.fitting import learn
from semcache_core.error_budget.grouping import group_of
from semcache_core.error_budget.rule import group_key
from semcache_core.error_budget.signals import Observation
from semcache_core.matching.models.agreement import Agreement
from semcache_core.matching.models.defaults import default_judge
from semcache_core.options import Options
from semcache_core.policy.sensitive import has_secret
from semcache_core.stores.contract import Record, Store, Write

_MOST_WAITING = 2000  # past this, a request teaches nothing
_BATCH, _BATCH_SECONDS = 50, 5
_learners: weakref.WeakSet["Learner"] = weakref.WeakSet()


@dataclass
class Lesson:
    """What one request under an error budget can teach."""

    learner: str
    blank: Evidence  # for a learner that has seen nothing yet
    question: str
    invalidation_token: str | None = None
    neighbours: list[str] = field(default_factory=list)  # their answers
    offered: str = ""
    seen: Observation | None = None  # None if no entry got past the guards
    audit_rate: float = 0
    audited: bool = False  # it would have been served
    fresh: str = ""
    wrong: bool | None = None  # by the application's own judge
    stored: Write | None = None  # of the fresh answer


class _Batch(NamedTuple):
    blank: Evidence
    invalidation_token: str | None  # its first lesson's, so that an invalidation since then wins
    observations: list[Observation]


class Learner(ForkSafe):
    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        self._pool, self._timer = WorkerPool("learner", 1), WorkerPool("learner's timer", 1)
        # For each group, the mean of the questions that got its answer, and their number.
        self._askers: LRUCache[str, tuple[Vector, int]] = LRUCache(2000)
        super().__init__()
        _learners.add(self)

    def _reset(self) -> None:
        self._jobs: set[Future[None]] = set()
        self._lock = threading.Lock()
        self._batches: dict[str, _Batch] = {}
        self._scheduled = False

    def take(self, lesson: Lesson) -> None:
        if len(self._jobs) < _MOST_WAITING and (lesson.seen or lesson.fresh):
            self._jobs.add(job := self._pool.submit(partial(self._study, lesson)))
            job.add_done_callback(self._jobs.discard)

    def flush(self, patience: float = 60) -> None:
        wait(self._jobs.copy(), patience)
        for learner in self._batches.copy():
            self._refit(learner)

    def _study(self, lesson: Lesson) -> None:
        seen = lesson.seen or Observation(
            learner=lesson.learner, signals=(), group="", eligible=False
        )
        judge = default_judge(self._options.models)
        if judge and lesson.fresh.strip() and not has_secret(lesson.fresh):
            seen = self._labelled(seen, lesson, judge)
        with self._lock:
            batch = self._batches.setdefault(
                lesson.learner, _Batch(lesson.blank, lesson.invalidation_token, [])
            )
            batch.observations.append(seen)
        if len(batch.observations) >= _BATCH or (seen.wrong and lesson.audited):
            self._refit(lesson.learner)
        elif not self._scheduled:
            self._scheduled = True
            self._timer.submit(self._flush_soon)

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
            entry, invalidation_token = lesson.stored[:2]
            note = Record(keys[lesson.fresh], "note", group.encode(), entry.tags, entry.expires_at)
            self._store.write([Write(note, invalidation_token)])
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

    def _flush_soon(self) -> None:
        time.sleep(_BATCH_SECONDS)
        self._scheduled = False
        self.flush(0)

    def _refit(self, learner: str) -> None:
        with self._lock, suppress(Exception):  # a store that is down loses this batch
            blank, invalidation_token, observations = self._batches.pop(learner)
            learn(self._store, observations, self._options.clock(), blank, invalidation_token)


@atexit.register
def _flush_all() -> None:
    for learner in list(_learners):
        learner.flush(_BATCH_SECONDS)
