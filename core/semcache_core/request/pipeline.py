"""One request from top to bottom, written once for sync and async callers.

    admit -> fetch -> rule -> exact tier -> semantic tier -> the model -> write gate -> store

Each stage takes a frozen value of `stages.py` and returns the next. A stage raises `Bypass` for a
request that is not for the cache, and any other failure is a miss.
"""

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar
from uuid import uuid4

from semcache_core import freshness
from semcache_core._runtime.single_flight import SingleFlight
from semcache_core._runtime.steps import Steps, call
from semcache_core._runtime.workers import Deadline
from semcache_core.error_budget import ErrorBudget
from semcache_core.freshness import Sources, Versions
from semcache_core.hints import with_hints
from semcache_core.policy import Finishes
from semcache_core.request.admission import Admission, arm_of
from semcache_core.request.audit import Audits, Judge, trace_of
from semcache_core.request.conversation import Conversations
from semcache_core.request.lookup import Reader
from semcache_core.request.stages import (
    Admitted,
    Fetched,
    Found,
    Lead,
    Lookup,
    Query,
    Restore,
    Unruled,
)
from semcache_core.request.write import PATIENCE_SECONDS, Writer, Written
from semcache_core.scope import LostScope, current_names, shard_key
from semcache_core.stats.recorder import Recorder
from semcache_core.stats.tally import Tally
from semcache_core.stores.client import StoreClient
from semcache_core.stores.contract import Kind, Store
from semcache_core.types import Busy, Bypass, Fault, Reply, Request, Result, Usage

__all__ = ["Lookup", "Pipeline"]
T = TypeVar("T")
# A thread's or task's latest misses, so that `store` loses to an invalidation since the lookup.
_missed: ContextVar[tuple[tuple[str, Lookup], ...]] = ContextVar("semcache_missed", default=())
_MISSES_KEPT = 256
_PUBLISHED = "only an operator replaces a published answer"


class Pipeline:
    def __init__(self, store: Store, admission: Admission, tally: Tally, judge: Judge) -> None:
        self._id = uuid4().hex
        self._admission = admission
        self._options = options = admission.options
        self._client = StoreClient(store, options.timeout)
        self._flights = SingleFlight(options.flight_timeout)
        budget = ErrorBudget(store, options)
        self.recorder = Recorder(tally, options)
        self.notes = Conversations(self._client, options)
        self._reader = Reader(self._client, admission, budget, self.recorder.advice.say_once)
        self.writer = Writer(self._client, admission, self.recorder.not_stored)
        self.audits = Audits(store, judge, budget, self.recorder, options)
        self.finishes = Finishes()

    def get_or_call(
        self, question: str | Request, ask: Callable[[], Any], sources: Sources, ttl: float | None
    ) -> Steps[Result]:
        lookup = yield from self.begin(question, sources)
        if lookup.result.hit:
            return lookup.result
        try:
            with freshness.collecting() as named:
                reply = _as_reply((yield from call(ask)))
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

        With `fresh`, which calls the model and nothing else, a hit is audited in the background.
        """
        lookup = yield from self._look_up(question, sources, restore=restore, leads=True)
        try:
            lookup = yield from self.audits.decide(
                lookup, calls_model=True, in_background=bool(fresh)
            )
        except BaseException:
            self._release(lookup.lead)
            raise
        if lookup.result.hit:
            self._close(lookup, lookup.result)
        if fresh and lookup.audited:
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
        """Offer the model's answer to the store, and let the identical requests go on."""
        result, written = replace(lookup.result, answer=reply.answer), None
        lookup = lookup.depending_on(sources) if sources else lookup
        try:
            if result.outcome == "miss":
                seconds = time.monotonic() - lookup.ended
                result, written = yield from self._keep(lookup, reply, ttl, seconds)
        finally:
            self._close(lookup, result, reply.usage, written)
        return result

    def abandon(self, lookup: Lookup) -> None:
        missed = lookup.result.outcome == "miss"
        failure = "the model call failed or was abandoned" if missed else None
        self._close(lookup, replace(lookup.result, not_stored_because=failure))

    def lookup(
        self, question: str | Request, sources: Sources = (), restore: Restore | None = None
    ) -> Steps[Result]:
        lookup = yield from self._look_up(question, sources, restore=restore)
        lookup = yield from self.audits.decide(lookup)
        if lookup.query and lookup.result.outcome == "miss":
            _missed.set((*_missed.get()[-_MISSES_KEPT:], (self._name(lookup.query), lookup)))
        self._close(lookup, lookup.result)
        return lookup.result

    def store(
        self, question: str | Request, answer: Any, sources: Sources = (), ttl: float | None = None
    ) -> Steps[Result]:
        request, versions = _unpack(question, sources)
        reply, visible = _as_reply(answer), isinstance(question, Request)
        try:
            admitted = yield from self._admission.admit(request, versions, visible=visible)
            query = yield from self._ruled(admitted)
            if query.ruling.reuse == "never":
                raise Bypass(query.ruling.reason)
        except Exception as error:
            result = self._turned_away(error)
            return replace(result, answer=reply.answer, not_stored_because=result.reason)
        lookup = self._after_lookup(query)
        if not lookup and query.control.refresh:
            lookup = yield from self._look_up(question, sources)
        if not lookup:
            result = Result("miss", query.ruling.reason, intent=query.intent)
            lookup = Lookup(
                request, query.call.names, Found(result), result, 0, time.monotonic(), query
            )
        result, _ = yield from self._keep(lookup, reply, ttl, None)
        if lookup.withheld and not result.stored:
            return replace(result, not_stored_because=result.not_stored_because or result.reason)
        return result

    def explain(self, question: str | Request, sources: Sources = ()) -> Steps[Result]:
        return (yield from self._look_up(question, sources, dry_run=True)).result

    def look_aside(self, request: Request) -> Steps[Lookup]:
        """Match a question against notes, not answers. Nothing is counted."""
        return (yield from self.audits.decide((yield from self._look_up(request, (), kind="note"))))

    def put_aside(self, lookup: Lookup, note: Reply, sources: Versions) -> Steps[None]:
        if (query := lookup.query) and query.intent and query.targets:
            query = replace(query, sources={**query.sources, **sources})
            yield from self.failing_open(self.writer.write(query, note, None, 0.0))

    def forget(self, entry_id: str, *, published: bool = False) -> Steps[None]:
        """Remove an answer that its caller could not use. A published one is the operator's."""
        if not published:
            yield from self.failing_open(self.writer.remove(entry_id))

    def flush(self) -> None:
        self.writer.flush()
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
        *,
        restore: Restore | None = None,
        kind: Kind = "entry",
        leads: bool = False,
        dry_run: bool = False,
    ) -> Steps[Lookup]:
        started, reader = time.monotonic(), self._reader
        request, versions = _unpack(question, sources)
        admitted = fetched = query = lead = unruled = None
        try:
            admitted = yield from self._admission.admit(
                request,
                versions,
                visible=isinstance(question, Request),
                kind=kind,
                restore=restore,
                dry_run=dry_run,
            )
            fetched = yield from reader.fetch(admitted, (yield from self.notes.histories(admitted)))
            query = yield from self._admission.rule(fetched)
            found = yield from reader.exact(query)
            if not found.entry and query.ruling.reuse == "never":
                raise Bypass(query.ruling.reason)

            if not found.entry and leads and query.arm != "control" and not query.control.refresh:
                if lease := (yield from self._flights.join(query.targets[-1].key)):
                    lead = Lead(lease)
                else:  # an identical request was under way, and has ended
                    query = yield from self._ruled(admitted)
                    found = yield from reader.exact(query)

            if not found.entry:
                found = yield from reader.semantic(query, found)

            if not found.entry and lead:
                lead = yield from self._lead_fleet(query, lead)
                query = yield from self._ruled(admitted)  # an identical request may just have ended
                found = again if (again := (yield from reader.exact(query))).entry else found

            if found.entry and not (dry_run or query.control.refresh):
                entry = yield from self.writer.adopt_sources(query, found.entry)
                found = found._replace(entry=entry)
                self.notes.remember(query, entry)
        except Exception as error:
            result = self._turned_away(error)
            found = Found(replace(result, intent=query.intent) if query else result)
            if isinstance(error, Bypass):  # after a fault, the answer is still stored
                query = None
            elif isinstance(error, Busy) and admitted and not query:
                unruled = self._unruled(admitted, fetched)
        except BaseException:
            self._release(lead)
            raise
        names = admitted.call.names if admitted else {**_plain(request.names), **current_names()}
        if arm := arm_of(names, self._options):
            found = found._replace(result=replace(found.result, arm=arm))
        result = found.result
        if found.entry and query and query.control.refresh:
            reason = "the caller asked for a fresh answer"
            result = Result("miss", reason, intent=result.intent, arm=arm)
        ended = time.monotonic()
        return Lookup(request, names, found, result, ended - started, ended, query, lead, unruled)

    def _ruled(self, admitted: Admitted) -> Steps[Query]:
        histories = yield from self.notes.histories(admitted)
        fetched = yield from self._reader.fetch(admitted, histories)
        return (yield from self._admission.rule(fetched))

    def _unruled(self, admitted: Admitted, fetched: Fetched | None) -> Unruled | None:
        known = self._client.last_token(shard_key(admitted.call.names))
        token = fetched.invalidation_token if fetched else known
        return Unruled(admitted, token) if token else None

    def _ruled_late(self, stage: Query | Unruled) -> Steps[Query]:
        """Where nobody waits. It keeps the token from before the answer was made."""
        patience = Deadline(PATIENCE_SECONDS)
        if isinstance(stage, Query):
            return replace(stage, deadline=patience)
        query = yield from self._ruled(replace(stage.admitted, deadline=patience))
        if (yield from self._reader.exact(query)).result.published:  # which it would outrank
            raise Bypass(_PUBLISHED)
        return replace(query, invalidation_token=stage.invalidation_token)

    def _keep(
        self, lookup: Lookup, reply: Reply, ttl: float | None, model_seconds: float | None
    ) -> Steps[tuple[Result, Written | None]]:
        """Store a fresh answer, and compare it with a match that was withheld or refused."""
        query, written = lookup.query, None
        result = replace(lookup.result, answer=reply.answer)
        replaced = lookup.found.result if query and query.control.refresh else None
        try:
            if query is None:
                raise (Busy if lookup.unruled else Bypass)(result.reason)
            if replaced and replaced.published:
                raise Bypass(_PUBLISHED)
            # The answer to a withheld hit is only compared, unless an error budget can use it.
            if not lookup.withheld or (query.case and query.arm != "control" and query.targets):
                written = yield from self.writer.write(query, reply, ttl, model_seconds)
                result = replace(result, stored=True, entry_id=written.entry.id)
                self.notes.remember(query, written.entry)
            if written and replaced and replaced.entry_id:
                yield from self.failing_open(self.writer.supersede(replaced.entry_id, written))
        except Exception as error:
            stage = query or lookup.unruled
            if not (isinstance(error, Busy) and stage and model_seconds is not None):
                result = replace(result, not_stored_because=self._turned_away(error).reason)
            elif not self.writer.write_later(self._ruled_late(stage), reply, ttl, model_seconds):
                result = replace(result, not_stored_because=str(error))
        self.audits.observe(lookup, reply, written)
        return result, written

    def _lead_fleet(self, query: Query, lead: Lead) -> Steps[Lead]:
        """Claim the model call among processes too, or wait for the one that has."""
        key, lease = lead.lease.key, lead.lease
        if (claims := self._client.claims(key)) is None:
            return lead
        may_wait = self._flights.is_only(lease)
        unclaim = yield from claims.join(key, lease.over, query.deadline, may_wait=may_wait)
        return Lead(lease, unclaim)

    def _release(self, lead: Lead | None, written: Written | None = None) -> None:
        if lead:
            self._flights.release(lead.lease)
        if lead and (unclaim := lead.unclaim):
            if written:  # other processes read only what has landed
                written.taken.add_done_callback(lambda _: unclaim())
            else:
                unclaim()

    def _close(
        self,
        lookup: Lookup,
        result: Result,
        spent: Usage | None = None,
        written: Written | None = None,
    ) -> None:
        self._release(lookup.lead, written)
        if query := lookup.query:
            served = lookup.found.entry
            if sources := {**query.sources, **(served.sources if served else {})}:
                freshness.report(sources)
        if result.hit:
            self.audits.observe(lookup)
        try:
            self.recorder.record(trace_of(lookup, result, spent))
        except Exception as error:
            self._turned_away(error)

    def _turned_away(self, error: Exception) -> Result:
        if isinstance(error, LostScope):
            self.recorder.advice.say_once(error.fix, about=error.rule)
        if isinstance(error, Bypass):
            return Result("bypass", str(error), intent=error.intent)
        # Another exception's message may quote the request, so only its type is kept.
        reason = f"the cache failed ({type(error).__name__})"
        reason = str(error) if isinstance(error, Fault) else reason
        self.recorder.advice.say_once(f"{reason}; such requests go to the model.")
        return Result("miss", reason)

    def _after_lookup(self, query: Query) -> Lookup | None:
        """The miss that this `store` answers, with its invalidation token and its sources."""
        name, missed = self._name(query), _missed.get()
        if not ((lookup := dict(missed).get(name)) and (earlier := lookup.query)):
            return None
        _missed.set(tuple(miss for miss in missed if miss[0] != name))
        query = replace(
            query,
            invalidation_token=earlier.invalidation_token,
            sources=query.sources or earlier.sources,
            control=replace(
                query.control, refresh=query.control.refresh or earlier.control.refresh
            ),
        )
        return lookup._replace(query=query)

    def _name(self, query: Query) -> str:
        return self._id + query.spaces[0].verbatim_key


def _unpack(question: str | Request, sources: Sources) -> tuple[Request, Versions]:
    request = question if isinstance(question, Request) else Request(question)
    if not isinstance(request.question, str):
        raise TypeError(f"A question is a str or a Request, not {type(request.question).__name__}.")
    return with_hints(request), freshness.current_sources(sources, request.sources)


def _plain(names: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in names.items() if isinstance(value, str | int)}


def _as_reply(answer: Any) -> Reply:
    return answer if isinstance(answer, Reply) else Reply(answer)
