"""Turns an answer into a record and writes it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from uuid import uuid4

from semcache_core.concurrency.lanes import Budget, Fault, Lane
from semcache_core.concurrency.steps import Steps
from semcache_core.errors import Bypass
from semcache_core.matching.wording import trim
from semcache_core.measurement import tokens
from semcache_core.path.entries import Entry
from semcache_core.path.switch import off_flags
from semcache_core.path.turn import Turn
from semcache_core.policy import gate
from semcache_core.policy.options import Policy
from semcache_core.request import Reply
from semcache_core.stores.contract import Record, Store
from semcache_core.vectors import Vector

_MOST_SOURCES = 1000


class Writer:
    def __init__(
        self, store: Store, lane: Lane, policy: Policy, ttl: float, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._lane = lane
        self._policy = policy
        self._ttl = ttl
        self._clock = clock

    def prepare(self, turn: Turn) -> Steps[None]:
        """Get what a lookup would have left behind, for an answer that comes without one."""
        if turn.ticket is None:
            snapshot = yield from turn.budget.spend(self._lane, partial(self._store.read, []))
            turn.ticket = snapshot.ticket
        if turn.matcher:
            turn.vector = yield from turn.matcher.embedder.embed(
                trim(turn.request.question), turn.budget
            )

    def write(
        self, turn: Turn, reply: Reply, *, ttl: float | None, seconds: float, budget: Budget
    ) -> Steps[Entry]:
        question = turn.request.question
        if turn.ticket is None:
            raise Bypass("the store was not available")
        if turn.kind == "entry" and (reason := gate.objection(question, reply, self._policy)):
            raise Bypass(reason)
        own = turn.kind == "entry" and not turn.space.public
        verbatim = own and gate.fits_only_its_wording(question, reply)
        now = self._clock()
        entry = Entry(
            id=uuid4().hex,
            key=turn.verbatim_key if verbatim else turn.key,
            space=turn.space.id,
            question=question,
            answer=reply.answer,
            text=gate.spoken(reply),
            names=dict(turn.names),
            model=turn.request.model,
            intent=turn.intent_name,
            topic=turn.intent.topic if turn.intent else None,
            reusable_because=turn.reusable_because,
            by_meaning=not (verbatim or reply.no_result),
            sources=dict(turn.sources),
            usage=reply.usage or tokens.count(turn.request, gate.readable(reply)),
            generation_seconds=seconds,
            created_at=now,
            expires_at=now + (ttl or self._lifetime(turn, reply)),
        )
        yield from self._put(turn, entry, turn.vector, budget)
        return entry

    def adopt_sources(self, turn: Turn) -> Steps[None]:
        """Make a served entry depend on its new caller's sources too, so they can invalidate it."""
        entry = turn.served
        if not entry or turn.sources.keys() <= entry.sources.keys() or entry.space != turn.space.id:
            return
        if len(sources := {**turn.sources, **entry.sources}) > _MOST_SOURCES:
            raise Fault("the stored answer has too many sources")
        vector = None
        if turn.matcher and entry.by_meaning:
            vector = yield from turn.matcher.embedder.embed(trim(entry.question), turn.budget)
        yield from self._put(
            turn, entry.model_copy(update={"sources": sources}), vector, turn.budget
        )

    def _put(self, turn: Turn, entry: Entry, vector: Vector | None, budget: Budget) -> Steps[None]:
        body = entry.model_dump_json().encode()
        record = Record(entry.key, turn.kind, body, entry.tags(), entry.expires_at)
        if turn.matcher and vector is not None and entry.by_meaning:
            partition = turn.space.partition(turn.matcher.embedder.name, len(vector))
            record = replace(record, partition=partition, vector=vector)
        # Publishing is the application's own act, so it works while the cache is disabled.
        unless = () if turn.space.public else off_flags(turn.intent_name)
        write = partial(self._store.write, record, turn.ticket or "", unless)
        if not (yield from budget.spend(self._lane, write)):
            raise Bypass("the cache is disabled, or was invalidated while the answer was made")

    def _lifetime(self, turn: Turn, reply: Reply) -> float:
        usual = (turn.intent and turn.intent.ttl) or self._ttl
        return min(usual, self._policy.no_result_ttl) if reply.no_result else usual
