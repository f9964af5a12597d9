"""The request path, once, for sync and async: scope, policy, lookup, model, write."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from semcache_core import freshness
from semcache_core._runtime.closures import frozen
from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps, call
from semcache_core.freshness import Sources, Versions
from semcache_core.hints import with_hints
from semcache_core.policy.finishing import Finishes
from semcache_core.request.admission import Admission
from semcache_core.request.audit import Audits, arm_of
from semcache_core.request.leading import Leading
from semcache_core.request.lookup import Reader
from semcache_core.request.notes import Notes
from semcache_core.request.tickets import Tickets
from semcache_core.request.view import View
from semcache_core.request.write import Writer
from semcache_core.scope import current_names
from semcache_core.state.turn import Lookup, Turn
from semcache_core.stats.judges import Judge
from semcache_core.stats.recorder import Recorder
from semcache_core.stats.tally import Tally
from semcache_core.stores.access import Access
from semcache_core.stores.contract import Kind, Store
from semcache_core.types import Bypass, Fault, Reply, Request, Result, Usage

__all__ = ["Lookup", "RequestPath"]
T = TypeVar("T")
Restore = Callable[[Any], Any]


class RequestPath:
    def __init__(self, store: Store, admission: Admission, tally: Tally, judge: Judge) -> None:
        self._admission = admission
        self._options = options = admission.options
        self._access = Access(store, options.timeout)
        self._leading = Leading(self._access, options.flight_timeout)
        self._tickets = Tickets()
        self.recorder = Recorder(tally, options)
        self.writer = Writer(self._access, options, self.recorder.not_stored)
        self.notes = Notes(self._access, options)
        self.finishes = Finishes()
        self.audits = Audits(store, judge, self.recorder, options)

    def get_or_call(
        self, question: str | Request, ask: Callable[[], Any], sources: Sources, ttl: float | None
    ) -> Steps[Result]:
        lookup = yield from self.begin(question, sources, fresh=lambda: _asked(frozen(ask)))
        if lookup.result.hit:
            return lookup.result
        try:
            with freshness.collecting() as named:
                reply = yield from _asked(ask)
        except BaseException:
            self.abandon(lookup)
            raise
        return (yield from self.finish(lookup, reply, ttl=ttl, sources=named))

    def begin(
        self,
        question: str | Request,
        sources: Sources = (),
        restore: Restore | None = None,
        fresh: Callable[[], Steps[Reply]] | None = None,
    ) -> Steps[Lookup]:
        """Look up, as one who will call the model. All but a hit needs `finish` or `abandon`.

        With `fresh`, which calls the model, a hit can be audited in the background.
        """
        lookup = yield from self._look_up(question, sources, restore, lead=True)
        lookup = self._tried(lookup, calls_model=True, in_background=fresh is not None)
        if lookup.result.hit:
            self._close(lookup, lookup.result)
        if fresh and lookup.turn and lookup.turn.audited:
            yield from self.audits.start(lookup, fresh())
        return lookup

    def finish(
        self,
        lookup: Lookup,
        reply: Reply,
        *,
        ttl: float | None = None,
        sources: Versions | None = None,
    ) -> Steps[Result]:
        result = replace(lookup.result, answer=reply.answer)
        try:
            if (turn := lookup.turn) and result.outcome == "miss":
                if turn.stores_answer:
                    turn.sources = {**turn.sources, **(sources or {})}
                    seconds = time.monotonic() - lookup.ended
                    result = yield from self._write(turn, reply, result, ttl, seconds)
                self.audits.learn_from(lookup, reply)
        finally:
            self._close(lookup, result, reply.usage)
        return result

    def abandon(self, lookup: Lookup) -> None:
        failure = (
            "the model call failed or was abandoned" if lookup.result.outcome == "miss" else None
        )
        self._close(lookup, replace(lookup.result, not_stored_because=failure))

    def lookup(
        self, question: str | Request, sources: Sources = (), restore: Restore | None = None
    ) -> Steps[Result]:
        lookup = self._tried((yield from self._look_up(question, sources, restore)))
        if lookup.turn and not lookup.result.hit:
            self._tickets.keep(lookup)
        self._close(lookup, lookup.result)
        return lookup.result

    def store(
        self, question: str | Request, answer: Any, sources: Sources = (), ttl: float | None = None
    ) -> Steps[Result]:
        request, versions = _unpack(question, sources)
        reply = _as_reply(answer)
        try:
            turn = yield from self._admission.admit(
                request, versions, sees_all=isinstance(question, Request)
            )
        except Exception as error:
            result = self._turned_away(error)
            return replace(result, answer=reply.answer, not_stored_because=result.reason)
        earlier = self._tickets.restore(turn)
        result = Result("miss", turn.reusable_because, reply.answer, intent=turn.intent_name)
        if earlier and earlier.turn and not earlier.turn.stores_answer:
            self.audits.learn_from(earlier, reply)
            return replace(result, not_stored_because=earlier.result.reason)
        looked_up = earlier.turn if earlier else None
        turn.lesson = looked_up.lesson if looked_up else self._admission.lesson_for(turn)
        try:
            yield from self.writer.prepare(turn)
        except Fault as fault:  # with a ticket but no vector, exact hits are still possible
            result = replace(result, reason=self._turned_away(fault).reason)
        result = yield from self._write(turn, reply, result, ttl, None)
        self.audits.learn_from(earlier or Lookup(request, turn.names, result, turn, 0), reply)
        return result

    def explain(self, question: str | Request, sources: Sources) -> Steps[Result]:
        return (yield from self._look_up(question, sources, remember=False)).result

    def look_aside(self, request: Request) -> Steps[Lookup]:
        """Match a question against notes, not answers. Nothing is counted."""
        return self._tried((yield from self._look_up(request, (), kind="note")))

    def put_aside(self, lookup: Lookup, note: Reply, sources: Versions) -> Steps[None]:
        if (turn := lookup.turn) and turn.intent and turn.invalidation_token:
            turn.sources = {**turn.sources, **sources}
            yield from self.failing_open(self.writer.prepare(turn))
            yield from self._write(turn, note, lookup.result, None, 0.0)

    def forget(self, entry_id: str) -> Steps[None]:
        """Remove an answer that proved unusable, without raising or waiting long."""
        tags = freshness.tags({"entry_id": entry_id})
        yield from self.failing_open(self._access.remove(tags, Deadline(self._options.timeout)))

    def flush(self) -> None:
        self._access.flush()
        self.audits.wait()

    def failing_open(self, steps: Steps[T]) -> Steps[T | None]:
        """Keep a fault from reaching the application."""
        try:
            return (yield from steps)
        except Exception as error:
            self._turned_away(error)
            return None

    def _look_up(
        self,
        question: str | Request,
        sources: Sources,
        restore: Restore | None = None,
        *,
        lead: bool = False,
        remember: bool = True,
        kind: Kind = "entry",
    ) -> Steps[Lookup]:
        started, turn = time.monotonic(), None
        request, versions = _unpack(question, sources)
        try:
            turn = yield from self._admission.admit(
                request, versions, sees_all=isinstance(question, Request)
            )
            turn.kind, turn.restore = kind, restore or turn.restore
            turn.lesson = self._admission.lesson_for(turn) if kind == "entry" else None
            reader = Reader(View(turn, self._access, self._options.clock))
            lead = lead and turn.arm != "control"
            result = yield from reader.exact()
            if result.outcome == "miss" and lead:
                yield from self._leading.in_process(turn)
                result = result if turn.lease else (yield from reader.exact())
            if result.outcome == "miss":
                result = yield from reader.semantic(remember=remember)
            if result.outcome == "miss" and turn.lease:
                yield from self._leading.in_fleet(turn)
                again = yield from reader.exact()  # an identical request may just have ended
                result = result if again.outcome == "miss" else again
            if result.hit and remember:
                yield from self.writer.adopt_sources(turn)
        except Exception as error:
            result = replace(self._turned_away(error), intent=turn.intent_name if turn else None)
        except BaseException:
            self._leading.release(turn)
            raise
        names = turn.names if turn else {**request.names, **current_names()}
        if arm := arm_of(names, self._options):
            result = replace(result, arm=arm)
        if turn and turn.estimate:
            result = replace(result, estimate=turn.estimate, observation=turn.observation)
        return Lookup(request, names, result, turn, time.monotonic() - started)

    def _tried(
        self, lookup: Lookup, *, calls_model: bool = False, in_background: bool = False
    ) -> Lookup:
        """After shadow mode and audits have had their say on a hit."""
        if not (lookup.turn and lookup.result.hit):
            return lookup
        result = self.audits.decide(
            lookup.turn, lookup.result, calls_model=calls_model, in_background=in_background
        )
        return lookup if result is lookup.result else replace(lookup, result=result)

    def _write(
        self, turn: Turn, reply: Reply, result: Result, ttl: float | None, seconds: float | None
    ) -> Steps[Result]:
        deadline = Deadline(self._options.timeout)
        try:
            entry = yield from self.writer.write(
                turn, reply, ttl=ttl, seconds=seconds, deadline=deadline
            )
        except Exception as error:
            return replace(result, not_stored_because=self._turned_away(error).reason)
        return replace(result, stored=True, entry_id=entry.id)

    def _turned_away(self, error: Exception) -> Result:
        if isinstance(error, Bypass):
            return Result("bypass", str(error))
        # Another exception's message may quote the request, so only its type is kept.
        reason = f"the cache failed ({type(error).__name__})"
        reason = str(error) if isinstance(error, Fault) else reason
        self.recorder.advice.say_once(f"{reason}; such requests go to the model.")
        return Result("miss", reason)

    def _close(self, lookup: Lookup, result: Result, spent: Usage | None = None) -> None:
        self._leading.release(lookup.turn)
        if turn := lookup.turn:
            freshness.report({**turn.sources, **(turn.served.sources if turn.served else {})})
            if result.hit and turn.lesson:
                self.audits.learner.take(turn.lesson)
        self.recorder.record(lookup, result, spent)


def _unpack(question: str | Request, sources: Sources) -> tuple[Request, Versions]:
    request = question if isinstance(question, Request) else Request(question)
    if not isinstance(request.question, str):
        raise TypeError(f"A question is a str or a Request, not {type(request.question).__name__}.")
    return with_hints(request), {**request.sources, **freshness.current_sources(sources)}


def _asked(ask: Callable[[], Any]) -> Steps[Reply]:
    return _as_reply((yield from call(ask)))


def _as_reply(answer: Any) -> Reply:
    return answer if isinstance(answer, Reply) else Reply(answer)
