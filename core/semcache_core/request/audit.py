"""Checks matches against fresh answers: a sample of hits, or in shadow mode every one."""

import asyncio
import contextvars
from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import partial

from semcache_core._runtime.digests import digest
from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps, arun, current_task, run
from semcache_core._runtime.workers import WorkerPool, enter_cache
from semcache_core.error_budget.learner import Learner
from semcache_core.options import Options
from semcache_core.policy.gate import spoken
from semcache_core.scope import person
from semcache_core.state.entries import block_record
from semcache_core.state.samples import sample_record
from semcache_core.state.turn import Lookup, Turn
from semcache_core.stats.judges import Judge
from semcache_core.stats.recorder import Recorder
from semcache_core.stores.contract import Store, Write
from semcache_core.types import ArmName, Reply, Result

_MOST_WAITING = 256  # past this, a check is counted as skipped
_PATIENCE_SECONDS = 30


def arm_of(names: Mapping[str, object], options: Options) -> ArmName | None:
    """Stable for each person, else each tenant. Raising the percentage only adds to `cached`."""
    if not options.shadow:
        return None
    unit = person(names) or (digest(str(names["tenant"])) if "tenant" in names else None)
    place = int(unit, 16) % 10_000 / 100 if unit else 99.999
    return "cached" if place < options.serve_percent else "control"


class Audits(ForkSafe):
    def __init__(self, store: Store, judge: Judge, recorder: Recorder, options: Options) -> None:
        self.learner = Learner(store, options)
        self._store, self._judge, self._recorder, self._options = store, judge, recorder, options
        self._asking, self._judging = WorkerPool("audited model", 8), WorkerPool("judge", 1)
        self._owed: Memo[str | None, float] = Memo(100_000)  # audits, for each learner
        super().__init__()

    def _reset(self) -> None:
        self._futures: set[Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def decide(self, turn: Turn, hit: Result, *, calls_model: bool, in_background: bool) -> Result:
        """The hit or, where a fresh answer must be served for comparison, a miss."""
        if turn.arm == "control":
            reason = "shadow mode: this would have been a hit"
        elif not (calls_model and hit.outcome == "semantic" and self._due(turn)):
            return hit
        elif in_background and not turn.lesson:  # a learner wants the fresh answer stored too
            turn.audited = True
            return hit
        else:
            reason = "an audit: this hit was let through, to be checked"
        turn.withheld = hit
        return Result(
            "miss",
            reason,
            distance=hit.distance,
            intent=hit.intent,
            arm=hit.arm,
            estimate=hit.estimate,
        )

    def start(self, lookup: Lookup, fresh: Steps[Reply]) -> Steps[None]:
        """Ask the model in the background, in the caller's context and on its event loop."""

        def steps() -> Steps[None]:
            enter_cache()
            try:
                reply = yield from fresh
            except Exception:
                reply = Reply(None, finish="failed")
            except asyncio.CancelledError:  # the caller's event loop has ended
                self._recorder.audited(lookup, "skipped", exact=False)
                raise
            self._compare(lookup, reply)

        if self._overloaded(lookup):
            return
        if (yield from current_task()):
            self._tasks.add(task := asyncio.create_task(arun(steps())))
            task.add_done_callback(self._tasks.discard)
        else:
            self._track(self._asking.submit(partial(contextvars.copy_context().run, run, steps())))

    def learn_from(self, lookup: Lookup, reply: Reply) -> None:
        """Compare a fresh answer with the match that was withheld, or that was refused."""
        if (turn := lookup.turn) and turn.lesson:
            turn.lesson.fresh = spoken(reply)
        if turn and turn.withheld:
            self._compare(lookup, reply)
        elif turn and turn.lesson:
            self.learner.take(turn.lesson)

    def _compare(self, lookup: Lookup, reply: Reply) -> None:
        if not self._overloaded(lookup):
            self._track(self._judging.submit(partial(self._settle, lookup, spoken(reply))))

    def wait(self) -> None:
        for _ in ("asking", "judging"):
            wait(self._futures.copy(), _PATIENCE_SECONDS)
        self.learner.flush()

    async def wait_for_tasks(self) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._tasks.copy() if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=_PATIENCE_SECONDS)

    def _settle(self, lookup: Lookup, fresh: str) -> None:
        turn = lookup.turn
        assert turn and turn.served
        hit = turn.withheld or lookup.result
        verdict = (
            self._judge(turn.request.question, turn.served.text, fresh)
            if fresh.strip()
            else "cannot_tell"
        )
        self._recorder.audited(lookup, verdict, exact=hit.outcome == "exact")
        if lesson := turn.lesson:
            own = {} if self._judge.is_default else {"right": False, "wrong": True}
            lesson.audited, lesson.wrong = True, own.get(verdict)
            self.learner.take(lesson)
        if verdict == "wrong" and hit.outcome == "semantic" and hit.match:
            block = block_record(hit.match, self._options.clock())
            found = sample_record(
                turn, turn.served, "found wrong", hit.distance or 0, "an audit disagreed"
            )
            self._store.write(
                [
                    Write(block),
                    *[Write(found, turn.invalidation_token)] * bool(turn.invalidation_token),
                ]
            )

    def _due(self, turn: Turn) -> bool:
        """Evenly spaced, so at 2% the fiftieth, and never a demonstration's first."""
        share, learner = self._options.audit_rate, None
        if share and turn.lesson:
            share, learner = max(share, turn.lesson.audit_rate), turn.lesson.learner
        owed = (self._owed.get(learner) or 0) + share
        due = owed > 1 - 1e-9
        self._owed.put(learner, owed - due)
        return due

    def _overloaded(self, lookup: Lookup) -> bool:
        if full := len(self._futures) + len(self._tasks) >= _MOST_WAITING:
            self._recorder.audited(lookup, "skipped", exact=False)
        return full

    def _track(self, future: Future[None]) -> None:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
