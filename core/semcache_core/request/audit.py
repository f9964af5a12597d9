"""Checks matches against fresh answers: a sample of hits, or in shadow mode every one."""

import asyncio
import contextvars
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps, arun, current_task, run
from semcache_core._runtime.workers import WorkerPool, enter_cache
from semcache_core.error_budget import ErrorBudget
from semcache_core.options import Options
from semcache_core.policy import spoken
from semcache_core.records import block_record
from semcache_core.request.lookup import sample_of
from semcache_core.request.stages import Lookup
from semcache_core.request.write import Written
from semcache_core.stats.judges import Judge
from semcache_core.stats.recorder import Recorder
from semcache_core.stats.trace import Trace
from semcache_core.stores.contract import Store, Write
from semcache_core.types import Reply, Result, Usage, Verdict

_MOST_WAITING = 256  # past this, a check is counted as skipped
_PATIENCE_SECONDS = 30


class Audits(ForkSafe):
    def __init__(
        self, store: Store, judge: Judge, budget: ErrorBudget, recorder: Recorder, options: Options
    ) -> None:
        self._store, self._judge, self._budget = store, judge, budget
        self._recorder, self._options = recorder, options
        self._asking, self._judging = WorkerPool("audited model", 8), WorkerPool("judge", 1)
        self._owed: Memo[str | None, float] = Memo(100_000)  # audits, for each learner
        super().__init__()

    def _reset(self) -> None:
        self._futures: set[Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def decide(
        self, lookup: Lookup, *, calls_model: bool = False, in_background: bool = False
    ) -> Lookup:
        """Turn a hit into a miss where a fresh answer must be served for comparison."""
        query, hit = lookup.query, lookup.result
        if not (query and hit.hit):
            return lookup
        if query.arm == "control":
            reason = "shadow mode: this would have been a hit"
        elif not (calls_model and hit.outcome == "semantic" and self._due(lookup)):
            return lookup
        elif in_background and not query.case:  # an error budget wants the fresh answer stored too
            return replace(lookup, audited=True)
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
        return replace(lookup, result=miss)

    def start(self, lookup: Lookup, fresh: Steps[Reply]) -> Steps[None]:
        """Ask the model in the background, in the caller's context and on its event loop."""

        def steps() -> Steps[None]:
            enter_cache()
            try:
                reply = yield from fresh
            except Exception:
                reply = Reply(None, finish="failed")
            except asyncio.CancelledError:  # the caller's event loop has ended
                self._count(lookup, "skipped", exact=False)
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
        if reply and lookup.withheld:
            self._compare(lookup, reply, stored)
        elif lookup.query and (case := lookup.query.case):
            self._budget.observe(
                case, lookup.found.decision, spoken(reply) if reply else "", stored
            )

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
        hit, question = found.result, lookup.request.question
        verdict = self._judge(question, found.entry.text, fresh) if fresh.strip() else "cannot_tell"
        self._count(lookup, verdict, exact=hit.outcome == "exact")
        if query.case:
            own = {} if self._judge.is_default else {"right": False, "wrong": True}
            wrong = own.get(verdict)
            self._budget.observe(
                query.case, found.decision, fresh, stored, audited=True, wrong=wrong
            )
        if verdict == "wrong" and hit.outcome == "semantic" and hit.match:
            block, distance = block_record(hit.match, self._options.clock()), hit.distance or 0
            sample = sample_of(
                query, found.entry, "found wrong", distance, "an audit disagreed", found.decision
            )
            self._store.write([Write(block), Write(sample, query.invalidation_token)])

    def _count(self, lookup: Lookup, verdict: Verdict, *, exact: bool) -> None:
        self._recorder.audited(trace_of(lookup, lookup.result), verdict, exact=exact)

    def _due(self, lookup: Lookup) -> bool:
        """Evenly spaced, so at 2% the fiftieth, and never a demonstration's first."""
        share, learner = self._options.audit_rate, None
        if share and lookup.query and lookup.query.case and (decision := lookup.found.decision):
            share, learner = max(share, decision.audit_rate), lookup.query.case.learner
        owed = (self._owed.get(learner) or 0) + share
        due = owed > 1 - 1e-9
        self._owed.put(learner, owed - due)
        return due

    def _overloaded(self, lookup: Lookup) -> bool:
        if full := len(self._futures) + len(self._tasks) >= _MOST_WAITING:
            self._count(lookup, "skipped", exact=False)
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
