"""The request path, once, for sync and async: scope, policy, lookup, model, write."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from semcache_core import freshness
from semcache_core.concurrency.flights import Flights
from semcache_core.concurrency.lanes import Budget, Fault, Lane, in_lane
from semcache_core.concurrency.steps import Steps, call
from semcache_core.errors import Bypass
from semcache_core.freshness import Sources, Versions
from semcache_core.matching.setup import Matchers
from semcache_core.measurement.stats import Recorder
from semcache_core.options import Options
from semcache_core.path.address import Space, request_names, scope_digest
from semcache_core.path.reader import Reader
from semcache_core.path.turn import Lookup, Turn
from semcache_core.path.writer import Writer
from semcache_core.policy.screen import Screen
from semcache_core.request import Reply, Request
from semcache_core.results import Result
from semcache_core.stores.contract import Store

T = TypeVar("T")

# The tickets of this caller's latest misses, so that a `store` after a `lookup` also loses
# to an invalidation that came between them.
_missed: ContextVar[tuple[tuple[object, str], ...]] = ContextVar("semcache_missed", default=())
_MISSES_REMEMBERED = 256


class RequestPath:
    def __init__(self, store: Store, screen: Screen, matchers: Matchers, options: Options) -> None:
        self._store, self._screen, self._matchers, self._options = store, screen, matchers, options
        self._lane = Lane("store", store.concurrency)
        self._identity = object()
        self._flights = Flights(options.flight_timeout)
        self.writer = Writer(store, self._lane, options.policy, options.ttl, options.clock)
        self.recorder = Recorder(options)

    def get_or_call(
        self, question: str | Request, ask: Callable[[], Any], sources: Sources, ttl: float | None
    ) -> Steps[Result]:
        lookup = yield from self.begin(question, sources)
        if lookup.result.hit:
            return lookup.result
        try:
            with freshness.collecting() as named:
                answer = yield from call(ask)
        except BaseException:
            self.abandon(lookup)
            raise
        return (yield from self.finish(lookup, _as_reply(answer), ttl=ttl, sources=named))

    def begin(
        self,
        question: str | Request,
        sources: Sources = (),
        restore: Callable[[Any], Any] | None = None,
    ) -> Steps[Lookup]:
        """Look up, as one who will call the model. All but a hit needs `finish` or `abandon`."""
        lookup = yield from self._look_up(question, sources, restore, lead=True)
        if lookup.result.hit:
            self._close(lookup, lookup.result)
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
            if lookup.turn and result.outcome == "miss":
                lookup.turn.sources = {**lookup.turn.sources, **(sources or {})}
                seconds = time.monotonic() - lookup.ended
                result = yield from self._write(lookup.turn, reply, result, ttl, seconds)
        finally:
            self._close(lookup, result)
        return result

    def abandon(self, lookup: Lookup) -> None:
        failure = "the model call failed" if lookup.result.outcome == "miss" else None
        self._close(lookup, replace(lookup.result, not_stored_because=failure))

    def lookup(
        self,
        question: str | Request,
        sources: Sources = (),
        restore: Callable[[Any], Any] | None = None,
    ) -> Steps[Result]:
        lookup = yield from self._look_up(question, sources, restore)
        if (turn := lookup.turn) and turn.ticket and not lookup.result.hit:
            _missed.set(
                (*_missed.get()[-_MISSES_REMEMBERED:], ((self._identity, turn.key), turn.ticket))
            )
        self._close(lookup, lookup.result)
        return lookup.result

    def explain(self, question: str | Request, sources: Sources) -> Steps[Result]:
        return (yield from self._look_up(question, sources, None, remember=False)).result

    def store(
        self, question: str | Request, answer: Any, sources: Sources = (), ttl: float | None = None
    ) -> Steps[Result]:
        request, versions, reply = (
            _as_request(question),
            freshness.current_sources(sources),
            _as_reply(answer),
        )
        try:
            turn = yield from self._admit(request, versions, sees_all=request is question)
        except Exception as error:
            result = self._turned_away(error)
            return replace(result, answer=reply.answer, not_stored_because=result.reason)
        mine, missed = (self._identity, turn.key), _missed.get()
        turn.ticket = dict(missed).get(mine)
        _missed.set(tuple(miss for miss in missed if miss[0] != mine))
        result = Result("miss", turn.reusable_because, reply.answer, intent=turn.intent_name)
        try:
            yield from self.writer.prepare(turn)
        except Fault as fault:  # with a ticket but no vector, exact hits are still possible
            result = replace(result, reason=self._turned_away(fault).reason)
        return (yield from self._write(turn, reply, result, ttl, 0.0))

    def forget(self, entry_id: str) -> Steps[None]:
        """Remove an answer that proved unusable, without raising or waiting long."""
        remove = partial(self._store.remove, freshness.tags({"entry_id": entry_id}))
        try:
            yield from Budget(self._options.timeout).spend(self._lane, remove)
        except Fault as fault:
            self._turned_away(fault)

    def failing_open(self, steps: Steps[T]) -> Steps[T | None]:
        """Keep a fault in an adapter's own translating from reaching the application."""
        try:
            return (yield from steps)
        except Exception as error:
            self._turned_away(error)
            return None

    def _look_up(
        self,
        question: str | Request,
        sources: Sources,
        restore: Callable[[Any], Any] | None,
        *,
        lead: bool = False,
        remember: bool = True,
    ) -> Steps[Lookup]:
        started, turn = time.monotonic(), None
        request, versions = _as_request(question), freshness.current_sources(sources)
        try:
            turn = yield from self._admit(request, versions, sees_all=request is question)
            turn.restore = restore or turn.restore
            reader = Reader(turn, self._store, self._lane, self._options.clock)
            result = yield from reader.exact()
            if result.outcome == "miss" and lead:
                turn.lease = yield from self._flights.join(turn.key)
                result = yield from reader.exact()  # an identical request may just have ended
            if result.outcome == "miss":
                result = yield from reader.semantic(remember=remember)
        except Exception as error:
            result = replace(self._turned_away(error), intent=turn.intent_name if turn else None)
        except BaseException:
            self._release(turn)
            raise
        return Lookup(request.question, result, turn, time.monotonic() - started)

    def _admit(self, request: Request, sources: Versions, *, sees_all: bool) -> Steps[Turn]:
        if in_lane():
            raise Bypass("the cache itself made this call")
        names = request_names(request, self._options.require)
        budget = Budget(self._options.timeout)
        ruling = yield from self._screen.rule(request, names, budget)
        # A function that we cannot see into may read more than the question.
        if ruling.reuse == "never" or (ruling.reuse == "verbatim" and not sees_all):
            raise Bypass(ruling.reason)
        scope, intent = scope_digest(request, names), ruling.intent
        space = Space.private(scope, intent.name if intent else None)
        matcher = self._matchers.of(intent)
        return Turn(request, names, sources, scope, space, ruling.reason, intent, matcher, budget)

    def _write(
        self, turn: Turn, reply: Reply, result: Result, ttl: float | None, seconds: float
    ) -> Steps[Result]:
        budget = Budget(self._options.timeout)
        try:
            entry = yield from self.writer.write(
                turn, reply, ttl=ttl, seconds=seconds, budget=budget
            )
        except Exception as error:
            return replace(result, not_stored_because=self._turned_away(error).reason)
        return replace(result, stored=True, entry_id=entry.id)

    def _turned_away(self, error: Exception) -> Result:
        if isinstance(error, Bypass):
            return Result("bypass", str(error))
        # Another exception's message may quote the request, so only its type is kept.
        reason = (
            str(error) if isinstance(error, Fault) else f"the cache failed ({type(error).__name__})"
        )
        self.recorder.warn_once(f"{reason}; such requests go to the model.")
        return Result("miss", reason)

    def _close(self, lookup: Lookup, result: Result) -> None:
        self._release(lookup.turn)
        if turn := lookup.turn:
            freshness.report(turn.served.sources if turn.served else turn.sources)
        self.recorder.record(lookup, result)

    def _release(self, turn: Turn | None) -> None:
        if turn and turn.lease:
            self._flights.release(turn.lease)


def _as_request(question: str | Request) -> Request:
    request = question if isinstance(question, Request) else Request(question)
    if not isinstance(request.question, str):
        raise TypeError(f"A question is a str or a Request, not {type(request.question).__name__}.")
    return request


def _as_reply(answer: Any) -> Reply:
    return answer if isinstance(answer, Reply) else Reply(answer)
