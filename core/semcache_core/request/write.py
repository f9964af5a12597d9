"""The stages that write: the write gate, the entry, and its way to the store."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from semcache_core._runtime.forks import ForkSafe
from semcache_core._runtime.steps import Steps, run
from semcache_core._runtime.vectors import Vector
from semcache_core._runtime.workers import Deadline, WorkerPool
from semcache_core.freshness import Versions, tags
from semcache_core.hints import Control
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.wording import trim
from semcache_core.policy import (
    DEFAULT_INTENT,
    MAX_QUESTION_CHARACTERS,
    MAX_SOURCES,
    Call,
    Intent,
    Ruling,
    Verdict,
    has_secret,
    readable,
    scanned,
    spoken,
)
from semcache_core.records import Entry, off_flags, parsed
from semcache_core.request.admission import Admission
from semcache_core.request.keys import Space, partition, published_flag, published_space
from semcache_core.request.stages import Admitted, Query
from semcache_core.scope import LABEL, Names, current_names
from semcache_core.stats.costs import count_tokens
from semcache_core.stores.client import StoreClient
from semcache_core.stores.contract import Record, Write
from semcache_core.types import Busy, Bypass, Fault, Reply, Request, SetupError, strings_in

_ADOPTIONS = 5  # tries
_MOST_LATE = 2000
PATIENCE_SECONDS = 30  # where nobody's request is waiting
_OVERTAKEN = "the cache is disabled, or was invalidated while the answer was made"


@dataclass(frozen=True)
class Written:
    entry: Entry
    write: Write
    taken: Future[bool]


class Writer(ForkSafe):
    def __init__(
        self, client: StoreClient, admission: Admission, on_loss: Callable[[str], None]
    ) -> None:
        self._client, self._admission, self._on_loss = client, admission, on_loss
        self._options = admission.options
        self._late_writers = WorkerPool("late writes", 1)
        super().__init__()

    def _reset(self) -> None:
        self._late: set[Future[None]] = set()

    def write(
        self, query: Query, reply: Reply, ttl: float | None, model_seconds: float | None
    ) -> Steps[Written]:
        """With `model_seconds`, a caller is waiting for the answer, so the write is only queued."""
        query = replace(query, deadline=Deadline(self._options.timeout))
        return (yield from self._write(query, query.targets, reply, ttl, model_seconds))

    def write_later(
        self, ruling: Steps[Query], reply: Reply, ttl: float | None, model_seconds: float
    ) -> bool:
        """Let an answer that was paid for wait its turn at what is busy, if there is room."""
        if len(self._late) >= _MOST_LATE:
            return False
        steps = self._write_late(ruling, deepcopy(reply), ttl, model_seconds)
        self._late.add(job := self._late_writers.submit(partial(copy_context().run, run, steps)))
        job.add_done_callback(self._late.discard)
        return True

    def flush(self) -> None:
        wait(self._late.copy(), PATIENCE_SECONDS)
        self._client.flush()

    def publish(
        self, question: str, answer: str, names: Names, sources: Versions, ttl: float | None
    ) -> Steps[str]:
        """The only way to an entry that other scopes read."""
        _check_publishable(question, answer, names)
        call = Call(Request(question), names, visible=True, published=True)
        deadline, space = Deadline(PATIENCE_SECONDS), published_space(names, question)
        ruled = yield from self._admission.rules.rule(call, deadline)
        intent = ruled.intent or Intent(DEFAULT_INTENT)
        snapshot = yield from self._client.read([space.key], deadline)
        query = Query(
            **vars(Admitted(call, sources, Control(), None, deadline, "entry", str, dry_run=False)),
            spaces=(space,),
            entries={},
            wordings={},
            blocks={},
            flags=snapshot.flags,
            invalidation_token=snapshot.invalidation_token,
            ruling=Ruling("meaning", "published", intent, reading=ruled.reading),
            matcher=self._admission.matchers.get(intent.name),
            case=None,
        )
        yield from self._client.set_flags([published_flag(names)], deadline)
        try:
            return (yield from self._write(query, [space], Reply(answer), ttl, None)).entry.id
        except Bypass as refusal:
            raise SetupError(f"Not published: {refusal}.") from None

    def remove(self, entry_id: str) -> Steps[None]:
        yield from self._client.remove(
            tags({"entry_id": entry_id}), Deadline(self._options.timeout)
        )

    def supersede(self, entry_id: str, by: Written) -> Steps[None]:
        """Remove an entry once the store has taken the one that replaces it."""
        if (yield from Deadline(self._options.timeout).wait_for(by.taken)) and by.taken.result():
            yield from self.remove(entry_id)

    def adopt_sources(self, query: Query, entry: Entry) -> Steps[Entry]:
        """Make a served entry depend on its new caller's sources too, so they can invalidate it."""
        if query.sources.keys() <= entry.sources.keys():
            return entry
        if (space := next(space for space in query.spaces if space.id == entry.space)).shared:
            return entry
        matcher = self._admission.matchers.get(space.intent or "")
        vector = None
        if matcher and entry.by_meaning:
            vector = yield from matcher.embedder.embed(trim(entry.question), query.deadline)
        for _ in range(_ADOPTIONS):  # another caller may be adding theirs
            body = (yield from self._client.read([entry.key], query.deadline)).bodies.get(entry.key)
            if not (latest := parsed(Entry, body)) or latest.id != entry.id:
                break
            if len(sources := {**query.sources, **latest.sources}) > MAX_SOURCES:
                raise Fault("the stored answer has too many sources")
            adopted = latest.model_copy(update={"sources": sources, "adopted": True})
            write = _as_write(replace(query, matcher=matcher), space, adopted, vector)
            if (yield from self._client.write(write._replace(replacing=body), query.deadline)):
                return adopted
        raise Fault("the stored answer changed during the lookup")

    def _write(
        self,
        query: Query,
        targets: list[Space],
        reply: Reply,
        ttl: float | None,
        model_seconds: float | None,
    ) -> Steps[Written]:
        deadline, verdict = query.deadline, Verdict(None)
        if query.kind == "entry":
            unseen = targets[-1].history.unseen
            gate = self._admission.rules.gate
            verdict = yield from gate(query.call, query.ruling, reply, deadline, unseen)
        if verdict.objection:
            raise Bypass(verdict.objection)
        if len(query.sources) > MAX_SOURCES:
            raise Bypass(f"the answer has over {MAX_SOURCES:,} sources")
        space = targets[0] if verdict.exact_history_only else targets[-1]
        compose = partial(self._entry, query, space, reply, verdict, ttl, model_seconds or 0.0)
        entry = yield from scanned(
            [*strings_in(reply.answer), *query.call.texts], compose, deadline
        )
        vector = None
        if query.matcher and entry.by_meaning:
            vector = yield from self._embed(query, query.matcher.embedder, space)
        write = _as_write(query, space, entry, vector)
        taken = self._client.put(write)
        if model_seconds is not None:
            taken.add_done_callback(self._report_loss)
        elif not (yield from deadline.wait_for(taken)):
            raise Fault("the store timed out")
        elif not taken.result():
            raise Bypass(_OVERTAKEN)
        return Written(entry, write, taken)

    def _embed(self, query: Query, embedder: Embedder, space: Space) -> Steps[Vector | None]:
        """While the application's embedder is down, an entry still serves exact hits."""
        try:
            question, deadline = trim(query.call.request.question), Deadline(query.deadline.whole)
            return (yield from embedder.embed(question, deadline))
        except Fault as fault:
            if space.published or isinstance(fault, Busy):
                raise
            return None

    def _write_late(
        self, ruling: Steps[Query], reply: Reply, ttl: float | None, model_seconds: float
    ) -> Steps[None]:
        try:
            query = yield from ruling
            if query.ruling.reuse != "never":
                yield from self._write(query, query.targets, reply, ttl, model_seconds)
        except (Bypass, Fault) as error:
            self._on_loss(str(error))

    def _entry(
        self,
        query: Query,
        space: Space,
        reply: Reply,
        verdict: Verdict,
        ttl: float | None,
        seconds: float,
    ) -> Entry:
        request, intent, now = query.call.request, query.ruling.intent, self._options.clock()
        verbatim = verdict.exact_wording_only and not space.published
        usual = (intent and intent.ttl) or self._options.ttl
        usual = min(usual, self._options.policy.no_result_ttl) if reply.no_result else usual
        return Entry(
            id=uuid4().hex,
            key=space.verbatim_key if verbatim else space.key,
            space=space.id,
            question=request.question,
            answer=reply.answer,
            spoken=None if (text := spoken(reply)) == reply.answer else text,
            names=dict(query.call.names),
            model=request.model,
            intent=query.intent,
            topic=intent.topic if intent else None,
            reusable_because=query.ruling.reason,
            by_meaning=not (verbatim or reply.no_result),
            sources=dict(query.sources),
            usage=reply.usage or count_tokens(request, readable(reply)),
            generation_seconds=seconds,
            created_at=now,
            expires_at=now + (ttl or query.control.ttl or usual),
            reading=query.ruling.record,
            findings=verdict.findings,
        )

    def _report_loss(self, taken: Future[bool]) -> None:
        if taken.exception() or not taken.result():
            self._on_loss(str(taken.exception() or _OVERTAKEN))


def _as_write(query: Query, space: Space, entry: Entry, vector: Vector | None) -> Write:
    body = entry.model_dump_json().encode()
    record = Record(
        entry.key, query.kind, body, entry.tags(), entry.expires_at, pinned=space.published
    )
    if query.matcher and vector is not None:
        among = partition(space.id, query.matcher.embedder.name, len(vector))
        record = replace(record, partition=among, vector=vector)
    # Publishing is the application's own act, so it works while the cache is disabled.
    switches = () if space.published else off_flags(entry.intent, query.call.names)
    return Write(record, query.invalidation_token, switches)


def _check_publishable(question: str, answer: str, names: Names) -> None:
    if not (isinstance(question, str) and isinstance(answer, str)):
        raise SetupError("Publish text: a published answer must suit every model and framework.")
    if LABEL in names:
        raise SetupError(f"{LABEL} only labels entries, so nothing can be published for it.")
    if private := {"tenant", "user"} & (current_names().keys() - names.keys()):
        raise SetupError(
            f"This scope has a {min(private)}, but the answer would reach every one. Pass "
            f"{min(private)}= to publish(), or call it outside the scope()."
        )
    if has_secret(question) or not question.strip() or len(question) > MAX_QUESTION_CHARACTERS:
        raise SetupError(
            f"Publish a question of 1 to {MAX_QUESTION_CHARACTERS} characters, with no secret."
        )
