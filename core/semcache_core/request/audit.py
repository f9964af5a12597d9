"""Checks matches against fresh answers: a sample of hits, or in shadow mode every one."""

import asyncio
import contextvars
import inspect
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from random import SystemRandom

import numpy as np

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.steps import Steps, arun, current_task, run
from semcache_core._runtime.workers import Deadline, WorkerPool, enter_cache
from semcache_core.error_budget import ErrorBudget, Outcome
from semcache_core.matching.models.agreement import AGREE, CERTAIN, DIFFER
from semcache_core.matching.models.defaults import default_judge, return_freed_memory
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.options import Options
from semcache_core.policy import spoken
from semcache_core.records import block_record
from semcache_core.request.lookup import sample_of
from semcache_core.request.stages import Lookup
from semcache_core.request.write import Written
from semcache_core.stats import Trace
from semcache_core.stats.recorder import Recorder
from semcache_core.stores.contract import Store, Write
from semcache_core.types import Fault, Reply, Result, SetupError, Usage, Verdict

_MOST_WAITING = 256  # past this, a check is counted as skipped
_PATIENCE_SECONDS = 30
_USUAL_RATE, _SPARED_HITS = 0.02, 20  # so that a first demonstration always hits
_SPARED_UNDER_A_BUDGET = 3  # twenty unchecked matches could spend all of it
_AUDITS_BEFORE_CONTROLS = 20
_random = SystemRandom().random  # unlike the module's, not seeded by the application

JudgeFunction = Callable[[str, str, str], object]  # question, cached answer, fresh answer


class Judge:
    """Says whether a cached answer would have served a question, given a fresh answer to it."""

    def __init__(self, own: JudgeFunction | LLMJudge | None, folder: Path | None) -> None:
        self._own = own.agree if isinstance(own, LLMJudge) else own
        self._folder = folder
        self.is_local = own is None
        if own is not None and (not callable(own) or inspect.iscoroutinefunction(own)):
            raise SetupError(
                "judge must be a synchronous function (question, cached, fresh) -> True, False or "
                "None. For a language model, pass LLMJudge(model)."
            )

    def __call__(self, question: str, cached: str, fresh: str) -> Verdict:
        return _verdict(self.score(question, cached, fresh))

    def score(self, question: str, cached: str, fresh: str) -> float:
        """On the local judge's scale. The application's own judge is taken at its word."""
        if not fresh.strip():
            return 0
        try:
            if self._own:
                agree = self._own(question, cached, fresh)
                return (
                    0 if not isinstance(agree, bool | np.bool_) else -CERTAIN if agree else CERTAIN
                )
            if cached.split() == fresh.split():
                return -CERTAIN
            model = default_judge(self._folder)
            return model.score(cached, fresh, question) if model else 0
        except Exception:
            return 0


def _verdict(score: float) -> Verdict:
    return "right" if score > AGREE else "wrong" if score < DIFFER else "cannot_tell"


class Audits(ForkSafe):
    def __init__(
        self, store: Store, judge: Judge, budget: ErrorBudget, recorder: Recorder, options: Options
    ) -> None:
        self._store, self._judge, self._budget = store, judge, budget
        self._recorder, self._options = recorder, options
        self._asking, self._judging = WorkerPool("audited model", 8), WorkerPool("judge", 1)
        self._counting = WorkerPool("count of hits", 1)
        self._hits = 0.0  # the store has served at least so many
        self._seen: Counter[str] = Counter()  # this process's audits, controls and wrong verdicts
        super().__init__()

    def _reset(self) -> None:
        self._futures: set[Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def decide(
        self, lookup: Lookup, *, calls_model: bool = False, in_background: bool = False
    ) -> Steps[Lookup]:
        """Turn a hit into a miss where a fresh answer must be served for comparison."""
        query, hit = lookup.query, lookup.result
        if not (query and hit.hit):
            return lookup
        if query.arm == "control":
            reason = "shadow mode: this would have been a hit"
        elif not (calls_model and (yield from self._sampled(lookup))):
            self._hits += 1
            return lookup
        elif in_background and not query.case:  # an error budget wants the fresh answer stored too
            return lookup._replace(audited=True)
        else:
            reason = "an audit: this hit was let through, to be checked"
        miss = Result(
            "miss",
            reason,
            distance=hit.distance,
            intent=hit.intent,
            arm=hit.arm,
            estimate=hit.estimate,
        )
        return lookup._replace(result=miss)

    def start(self, lookup: Lookup, fresh: Steps[Reply]) -> Steps[None]:
        """Ask the model in the background, in the caller's context and on its event loop."""

        def steps() -> Steps[None]:
            enter_cache()
            try:
                reply = yield from fresh
            except Exception:
                reply = Reply(None, finish="failed")
            except asyncio.CancelledError:  # the caller's event loop has ended
                self._skip(lookup)
                raise
            self._compare(lookup, reply)

        if self._overloaded(lookup):
            return
        if (yield from current_task()):
            self._tasks.add(task := asyncio.create_task(arun(steps())))
            task.add_done_callback(self._tasks.discard)
        else:
            self._track(self._asking.submit(partial(contextvars.copy_context().run, run, steps())))

    def observe(
        self, lookup: Lookup, reply: Reply | None = None, written: Written | None = None
    ) -> None:
        """Learn from a hit or, given a fresh answer, from a match that was withheld or refused."""
        stored = written.write if written else None
        query, found = lookup.query, lookup.found
        if query and reply and lookup.withheld:
            if query.intent:  # any other entry is for exact matches only
                self._compare(lookup, reply, stored)
        elif query and query.case:
            fresh = spoken(reply) if reply else ""
            self._budget.observe(Outcome(query.case, found.decision, fresh, stored))

    def _compare(self, lookup: Lookup, reply: Reply, stored: Write | None = None) -> None:
        if not self._overloaded(lookup):
            self._track(self._judging.submit(partial(self._settle, lookup, spoken(reply), stored)))

    def wait(self) -> None:
        for _ in ("asking", "judging"):
            wait(self._futures.copy(), _PATIENCE_SECONDS)
        self._budget.flush()

    async def wait_for_tasks(self) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._tasks.copy() if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=_PATIENCE_SECONDS)

    def _settle(self, lookup: Lookup, fresh: str, stored: Write | None) -> None:
        query, found = lookup.query, lookup.found
        assert query and found.entry
        hit, cached, local = found.result, found.entry.text, self._judge.is_local
        score = self._judge.score(lookup.request.question, cached, fresh)
        verdict = _verdict(score)
        self._seen["wrong"] += verdict == "wrong"
        if hit.outcome == "semantic" or not hit.published:  # which is no draw of the model
            by_models = local and cached.split() != fresh.split()
            self._recorder.audited(
                trace_of(lookup, lookup.result), verdict, by_local_models=by_models
            )
        if query.case:
            wrong = None if local or verdict == "cannot_tell" else verdict == "wrong"
            self._budget.observe(Outcome(query.case, found.decision, fresh, stored, True, wrong))
        if verdict == "wrong" and hit.outcome == "semantic" and hit.match:
            distance = hit.distance or 0
            sample = sample_of(
                query, found.entry, "found wrong", distance, "an audit disagreed", found.decision
            )
            writes = [Write(sample, query.invalidation_token)]
            if score <= CERTAIN:  # a false alarm would cost hits for a year
                writes.insert(0, Write(block_record(hit.match, self._options.clock())))
            self._store.write(writes)
        if local and len(self._futures) <= 1:  # the last for now; answers are long texts
            return_freed_memory()

    def _sampled(self, lookup: Lookup) -> Steps[bool]:
        hit, decision, share = lookup.result, lookup.found.decision, self._options.audit_rate
        kind = "audits" if hit.outcome == "semantic" else "controls"
        if not share or (kind == "controls" and not self._wants_control(lookup)):
            return False
        if _random() >= max(share, decision.audit_rate if decision else 0):
            return False
        spared = _SPARED_UNDER_A_BUDGET if decision else _SPARED_HITS
        if share <= _USUAL_RATE and self._hits < spared:
            try:
                deadline = Deadline(self._options.timeout)
                self._hits = yield from deadline.spend(self._counting, self._recorder.hits)
            except Fault:  # a new store has few counts, and is quick with them
                self._hits = _SPARED_HITS
            if self._hits < spared:
                return False
        self._seen[kind] += 1
        return True

    def _wants_control(self, lookup: Lookup) -> bool:
        """An audit of an exact hit measures the judge, which matters once it has found fault."""
        seen, query = self._seen, lookup.query
        owed = seen["wrong"] > 0 and seen["controls"] < seen["audits"] - _AUDITS_BEFORE_CONTROLS
        return owed and bool(query and query.intent) and not lookup.result.published

    def _skip(self, lookup: Lookup) -> None:
        self._recorder.audited(trace_of(lookup, lookup.result), "skipped")

    def _overloaded(self, lookup: Lookup) -> bool:
        if full := len(self._futures) + len(self._tasks) >= _MOST_WAITING:
            self._skip(lookup)
        return full

    def _track(self, future: Future[None]) -> None:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)


def trace_of(lookup: Lookup, result: Result, spent: Usage | None = None) -> Trace:
    query, served = lookup.query, lookup.found.entry if result.hit else None
    return Trace(
        lookup.request,
        lookup.names,
        result,
        lookup.withheld,
        ruling=query.ruling if query else None,
        scope=query.spaces[0].scope or None if query else None,
        alerts=lookup.found.alerts,
        saved=served.usage if served and not lookup.audited else None,
        spent=spent,
        seconds=lookup.seconds,
        seconds_in_all=lookup.seconds + time.monotonic() - lookup.ended,
        seconds_saved=max(0.0, served.generation_seconds - lookup.seconds) if served else 0.0,
        recall=query.matcher.embedder.recall if query and query.matcher else None,
    )
