"""Turns an answer into a record and writes it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from uuid import uuid4

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector
from semcache_core.matching.wording import trim
from semcache_core.options import Options
from semcache_core.policy import gate
from semcache_core.policy.limits import MAX_SOURCES, scanned
from semcache_core.state.entries import Entry, parsed
from semcache_core.state.switch import off_flags
from semcache_core.state.turn import Turn
from semcache_core.stats import tokens
from semcache_core.stores.access import Access
from semcache_core.stores.contract import Record, Write
from semcache_core.types import Bypass, Fault, Reply, strings_in

_ADOPTIONS = 5  # tries
_OVERTAKEN = "the cache is disabled, or was invalidated while the answer was made"


class Writer:
    def __init__(self, access: Access, options: Options, on_loss: Callable[[str], None]) -> None:
        self._access, self._options, self._on_loss = access, options, on_loss

    def prepare(self, turn: Turn) -> Steps[None]:
        """Get what a lookup would have left behind, for an answer that comes without one."""
        if turn.invalidation_token is None:
            turn.invalidation_token = (
                yield from self._access.read([turn.key], turn.deadline)
            ).invalidation_token
        if turn.matcher:
            turn.vector = yield from turn.matcher.embedder.embed(turn.trimmed, turn.deadline)

    def write(
        self,
        turn: Turn,
        reply: Reply,
        *,
        ttl: float | None,
        seconds: float | None,
        deadline: Deadline,
    ) -> Steps[Entry]:
        """`seconds` is the model's time for a caller who waits. Their write is only queued."""
        if turn.invalidation_token is None:
            raise Bypass("the store was not available")
        texts = [*strings_in(reply.answer), *turn.request.texts()]
        compose = partial(self._composed, turn, reply, ttl, seconds or 0.0)
        entry, write = yield from scanned(texts, compose, deadline)
        if seconds is None:
            if not (yield from self._access.write(write, deadline)):
                raise Bypass(_OVERTAKEN)
        else:
            turn.written = self._access.put(write)
            turn.written.add_done_callback(self._report_loss)
        if turn.lesson:
            turn.lesson.stored, turn.lesson.invalidation_token = write, turn.invalidation_token
        return entry

    def adopt_sources(self, turn: Turn) -> Steps[None]:
        """Make a served entry depend on its new caller's sources too, so they can invalidate it."""
        entry = turn.served
        if not entry or turn.sources.keys() <= entry.sources.keys() or entry.space != turn.space.id:
            return
        vector = None
        if turn.matcher and entry.by_meaning:
            vector = yield from turn.matcher.embedder.embed(trim(entry.question), turn.deadline)
        for _ in range(_ADOPTIONS):  # another caller may be adding theirs
            body = (yield from self._access.read([entry.key], turn.deadline)).bodies.get(entry.key)
            if not (latest := parsed(Entry, body)) or latest.id != entry.id:
                break
            if len(sources := {**turn.sources, **latest.sources}) > MAX_SOURCES:
                raise Fault("the stored answer has too many sources")
            turn.served = latest.model_copy(update={"sources": sources, "adopted": True})
            write = _as_write(turn, turn.served, vector)._replace(replacing=body)
            if (yield from self._access.write(write, turn.deadline)):
                return
        turn.served = None
        raise Fault("the stored answer changed during the lookup")

    def _composed(
        self, turn: Turn, reply: Reply, ttl: float | None, seconds: float
    ) -> tuple[Entry, Write]:
        question, policy = turn.request.question, self._options.policy
        if turn.kind == "entry" and (reason := gate.objection(question, reply, policy)):
            raise Bypass(reason)
        if len(turn.sources) > MAX_SOURCES:
            raise Bypass(f"the answer has over {MAX_SOURCES:,} sources")
        own = turn.kind == "entry" and not turn.space.public
        verbatim = own and gate.fits_only_its_wording(question, reply)
        now, usual = self._options.clock(), (turn.intent and turn.intent.ttl) or self._options.ttl
        entry = Entry(
            id=uuid4().hex,
            key=turn.verbatim_key if verbatim else turn.key,
            space=turn.space.id,
            question=question,
            answer=reply.answer,
            spoken=None if (text := gate.spoken(reply)) == reply.answer else text,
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
            expires_at=now
            + (ttl or (min(usual, policy.no_result_ttl) if reply.no_result else usual)),
        )
        return entry, _as_write(turn, entry, turn.vector)

    def _report_loss(self, taken: Future[bool]) -> None:
        if taken.exception() or not taken.result():
            self._on_loss(str(taken.exception() or _OVERTAKEN))


def _as_write(turn: Turn, entry: Entry, vector: Vector | None) -> Write:
    body = entry.model_dump_json().encode()
    record = Record(
        entry.key, turn.kind, body, entry.tags(), entry.expires_at, pinned=turn.space.public
    )
    if turn.matcher and vector is not None and entry.by_meaning:
        partition = turn.space.partition(turn.matcher.embedder.name, len(vector))
        record = replace(record, partition=partition, vector=vector)
    # Publishing is the application's own act, so it works while the cache is disabled.
    return Write(
        record,
        turn.invalidation_token,
        () if turn.space.public else off_flags(turn.intent_name, turn.names),
    )
