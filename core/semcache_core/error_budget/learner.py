"""Learns from each request in the background: groups its answer, labels its match, and refits."""

import atexit
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
from cachetools import LRUCache

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import WorkerPool
from semcache_core.error_budget.evidence import Evidence, learn
from semcache_core.error_budget.rule import Case, Decision, Observation, group_key
from semcache_core.freshness import tags
from semcache_core.matching.models.agreement import AGREE, DIFFER, Agreement
from semcache_core.matching.models.defaults import default_judge
from semcache_core.matching.wording import trim
from semcache_core.options import Options
from semcache_core.policy.sensitive import has_secret
from semcache_core.scope import partitioning
from semcache_core.stores.contract import Record, Store, Write

_MOST_WAITING = 2000  # past this, nothing is learned from a request
_BATCH, _BATCH_SECONDS = 50, 5
_GROUPS_TRIED, _ANSWERS_TRIED = 2, 3
_FAR = 0.55  # answers that agree are seldom further apart, so the judge is spared
_SURELY_NOT, _SURELY, _AS_GOOD = -2.0, 4.0, 2.0  # the judge's scores
_learners: weakref.WeakSet["Learner"] = weakref.WeakSet()


@dataclass(frozen=True)
class Outcome:
    """What followed a decision."""

    case: Case
    decision: Decision | None  # None if no search was made
    fresh: str = ""  # the model's answer, unless the request was served
    stored: Write | None = None  # of the fresh answer
    audited: bool = False  # it would have been served
    wrong: bool | None = None  # by the application's own judge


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
        # Each has its first case, so that an invalidation since then wins.
        self._batches: dict[str, tuple[Case, list[Observation]]] = {}
        self._scheduled = False

    def take(self, outcome: Outcome) -> None:
        if len(self._jobs) < _MOST_WAITING:
            self._jobs.add(job := self._pool.submit(partial(self._add, outcome)))
            job.add_done_callback(self._jobs.discard)

    def flush(self, patience: float = 60) -> None:
        wait(self._jobs.copy(), patience)
        with self._lock:  # which a refit that is under way holds
            learners = list(self._batches)
        for learner in learners:
            self._refit(learner)

    def _add(self, outcome: Outcome) -> None:
        learner, decision = outcome.case.learner, outcome.decision
        unmatched = Observation(learner=learner, signals=(), group="", eligible=False)
        seen = (decision.seen if decision else None) or unmatched
        judge = default_judge(self._options.models)
        if judge and outcome.fresh.strip() and not has_secret(outcome.fresh):
            seen = self._labelled(seen, outcome, judge)
        with self._lock:
            _, batch = self._batches.setdefault(learner, (outcome.case, []))
            batch.append(seen)
        if len(batch) >= _BATCH or (seen.wrong and outcome.audited):
            self._refit(learner)
        elif not self._scheduled:
            self._scheduled = True
            self._timer.submit(self._flush_soon)

    def _labelled(self, seen: Observation, outcome: Outcome, judge: Agreement) -> Observation:
        fresh, decision, question = outcome.fresh, outcome.decision, trim(outcome.case.question)
        neighbours = decision.neighbours if decision else ()
        keys = {text: group_key(seen.learner, text) for text in (fresh, *neighbours)}
        notes = self._store.read(list(keys.values())).bodies
        groups = {text: notes.get(key, key.encode()).decode() for text, key in keys.items()}
        own = groups[fresh] if keys[fresh] in notes else None
        known = group_of(fresh, own, neighbours, groups, judge)
        group = groups[fresh] = known or f"{time.time_ns() // 1000:016x}"
        if outcome.stored:
            entry, invalidation_token = outcome.stored[:2]
            note = Record(keys[fresh], "note", group.encode(), entry.tags, entry.expires_at)
            self._store.write([Write(note, invalidation_token)])
        offered, wrong = decision.offered if decision else "", outcome.wrong
        if offered and wrong is None:
            wrong = groups[offered] != group
            # A draw that strays from all the others is no sign that the match was wrong.
            if wrong and not known and judge.score(offered, fresh, question) >= DIFFER:
                wrong = None
        return seen.model_copy(
            update={
                "group": groups.get(offered, ""),
                "wrong": wrong,
                "fresh_group": group,
                "apart": self._apart(group, judge.embed(question)),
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
            case, observations = self._batches.pop(learner)
            now = self._options.clock()
            learn(self._store, observations, now, _blank(case), case.invalidation_token)


def _blank(case: Case) -> Evidence:
    tenant = case.names.get("tenant")
    return Evidence(
        tenant=None if tenant is None else str(tenant),
        intent=case.intent,
        model=case.model,
        tags=tags({**partitioning(case.names), "intent": case.intent}),
        budget=case.budget,
        judge=2,
    )


def group_of(
    fresh: str,
    own: str | None,
    neighbours: Sequence[str],
    groups: Mapping[str, str],
    judge: Agreement,
) -> str | None:
    """The group to put it in, if any. `own` is the one that the same text is in already.

    Names sort by age. An answer moves only to an older group, or out of one that it does not
    fit, so that the pieces of a group come together. The judge is given no question, since two
    answers that both serve one question may not both serve the next.
    """
    members = defaultdict(list)
    for text in sorted({*neighbours} - {fresh}, key=lambda text: judge.distance(fresh, text)):
        if judge.distance(fresh, text) <= _FAR:
            members[groups[text]].append(text)
    tried = [group for group in list(members)[:_GROUPS_TRIED] if group != own]
    if own and next(iter(members), own) == own:  # its nearest answer is in its own group
        tried = [group for group in tried if group < own]
    scores = {group: _score(fresh, members[group], judge) for group in tried}
    if not any(value > AGREE for value in scores.values()):
        return own
    if own:
        scores[own] = _score(fresh, members[own], judge) if members[own] else max(scores.values())
    fitting = [
        group for group in scores if scores[group] > max(AGREE, max(scores.values()) - _AS_GOOD)
    ]
    return (
        min(fitting) if own else max(fitting, key=Counter(map(groups.get, neighbours)).__getitem__)
    )


def _score(fresh: str, answers: Sequence[str], judge: Agreement) -> float:
    scores = []
    for answer in answers[:_ANSWERS_TRIED]:
        scores.append(judge.score(min(fresh, answer), max(fresh, answer)))
        if not _SURELY_NOT < fmean(scores) < _SURELY:
            break
    return fmean(scores)


@atexit.register
def _flush_all() -> None:
    for learner in list(_learners):
        learner.flush(_BATCH_SECONDS)
