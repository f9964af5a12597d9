"""The two tiers of a lookup: exact, then semantic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from semcache_core.concurrency.lanes import Fault, Lane
from semcache_core.concurrency.steps import Steps
from semcache_core.freshness import outdated, tags
from semcache_core.matching.matcher import CANDIDATES, MATCHES
from semcache_core.matching.wording import trim
from semcache_core.measurement.samples import SampleKind, sample_record
from semcache_core.path.address import Space, public_spaces
from semcache_core.path.entries import Entry, Wording
from semcache_core.path.switch import off_flags
from semcache_core.path.turn import Turn
from semcache_core.results import Outcome, Result
from semcache_core.stores.contract import Record, Snapshot, Store

T = TypeVar("T")

DISABLED = "the cache is disabled"
_NOTHING = "nothing is stored for this question in this scope"
_CORRUPT = "the stored entry is corrupt"


class _Found(NamedTuple):
    entry: Entry
    answer: object  # restored to the caller's type


class Reader:
    """Reads for one request."""

    def __init__(self, turn: Turn, store: Store, lane: Lane, clock: Callable[[], float]) -> None:
        self._turn, self._store, self._lane, self._clock = turn, store, lane, clock
        self._shared: list[Space] = []  # read, but never written by this request
        self._flags: frozenset[str] = frozenset()
        self._passed_over: str | None = None  # why an entry that was found is no use

    def exact(self) -> Steps[Result]:
        turn = self._turn
        own = list(dict.fromkeys([turn.verbatim_key, turn.key]))
        snapshot = yield from self._read([*own, *filter(None, [turn.wording_key])])
        if snapshot.flags & off_flags(turn.intent_name):
            return Result("bypass", DISABLED, intent=turn.intent_name)
        turn.ticket = snapshot.ticket
        self._shared = public_spaces(snapshot.flags, turn.names) if turn.reads_public else []
        self._shared += filter(None, [turn.outside_conversation])
        found = max(self._held(own, snapshot), key=lambda f: f.entry.created_at, default=None)
        if found:
            return self._hit("exact", "the same question", found, 0.0)
        if self._shared and (hit := (yield from self._exact_shared())):
            return hit
        wording = snapshot.bodies.get(turn.wording_key or "")
        return (yield from self._remembered(wording)) or self._miss(_NOTHING)

    def semantic(self, *, remember: bool) -> Steps[Result]:
        turn, matcher = self._turn, self._turn.matcher
        if matcher is None:
            why = "the models are not loaded" if turn.intent else turn.reusable_because
            return self._miss(f"no exact match, and no other is tried: {why}")
        vector = turn.vector = yield from matcher.embedder.embed(
            trim(turn.request.question), turn.budget
        )
        spaces = [turn.space, *self._shared]
        partitions = [space.partition(matcher.embedder.name, len(vector)) for space in spaces]
        neighbours = yield from self._ask(
            partial(self._store.nearest, partitions, vector, CANDIDATES)
        )
        usable = [(found, n.distance) for n in neighbours if (found := self._open(n.body))]
        nearest = [(found.entry.question, distance) for found, distance in usable]
        judged = yield from matcher.judge(turn.request.question, nearest, turn.budget)
        if not judged:
            return self._miss(_NOTHING)
        best, served = (judged[-1], True) if judged[-1].verdict in MATCHES else (judged[0], False)
        entry = usable[len(judged) - 1 if served else 0][0].entry
        if remember and turn.kind == "entry" and best.distance <= matcher.far:
            kind: SampleKind = "match" if served else "near miss"
            yield from self._keep(sample_record(turn, entry, kind, best.distance, best.verdict))
        if not served:
            return replace(
                self._miss(best.verdict), distance=best.distance, candidates=tuple(judged)
            )
        wording = Wording(
            entry_key=entry.key,
            entry_id=entry.id,
            distance=best.distance,
            match=turn.match_with(entry.question),
        )
        # Verifying takes long enough for an invalidation or the kill switch to come between.
        if not (hit := (yield from self._fetch(wording, best.verdict))):
            return self._miss("the match was removed during the lookup")
        if remember:
            yield from self._remember(wording, entry)
        return replace(hit, candidates=tuple(judged))

    def _exact_shared(self) -> Steps[Result | None]:
        """Others read these entries too, so a reported one is blocked here instead of removed."""
        keys = [space.canonical_key(self._turn.form) for space in self._shared]
        match = self._turn.match_with(self._turn.request.question)
        snapshot = yield from self._read([*keys, match])
        found = None if match in snapshot.bodies else next(self._held(keys, snapshot), None)
        return found and replace(self._hit("exact", "the same question", found, 0.0), match=match)

    def _held(self, keys: Sequence[str], snapshot: Snapshot) -> Iterator[_Found]:
        for key in keys:
            if (found := self._open(snapshot.bodies.get(key))) and found.entry.key == key:
                yield found

    def _remembered(self, body: bytes | None) -> Steps[Result | None]:
        if body is None:
            return None
        try:
            wording = Wording.model_validate_json(body)
        except ValueError:
            return None
        return (yield from self._fetch(wording, "a wording verified before"))

    def _fetch(self, wording: Wording, reason: str) -> Steps[Result | None]:
        snapshot = yield from self._read([wording.entry_key, wording.match])
        # Shadow mode goes on counting it, to show what unaudited traffic would get.
        if wording.match in snapshot.bodies and self._turn.arm != "control":
            self._passed_over = "this match was found wrong before"
            return None
        found = self._open(snapshot.bodies.get(wording.entry_key))
        switched_off = snapshot.flags & off_flags(self._turn.intent_name)
        if not found or found.entry.id != wording.entry_id or switched_off:
            return None
        return replace(self._hit("semantic", reason, found, wording.distance), match=wording.match)

    def _remember(self, wording: Wording, entry: Entry) -> Steps[None]:
        turn, body = self._turn, wording.model_dump_json()
        assert turn.wording_key
        labels = entry.tags() | tags(turn.names)
        return self._keep(Record(turn.wording_key, "note", body.encode(), labels, entry.expires_at))

    def _keep(self, note: Record) -> Steps[None]:
        if self._turn.ticket:
            with suppress(Fault):  # the lookup stands without it
                yield from self._ask(partial(self._store.write, note, self._turn.ticket))

    def _open(self, body: bytes | None) -> _Found | None:
        """The entry, if this request may be served from it."""
        if body is None:
            return None
        try:
            entry = Entry.model_validate_json(body)
            answer = self._turn.restore(entry.answer)
        except Exception:
            self._passed_over = _CORRUPT
            return None
        if entry.space not in [space.id for space in (self._turn.space, *self._shared)]:
            self._passed_over = "the store returned an entry of another scope"
            self._turn.noticed.add("wrong_scope")
        elif self._flags & off_flags(entry.intent):  # a published entry may be of another intent
            self._passed_over = DISABLED
        elif entry.expires_at <= self._clock():
            self._passed_over = "the stored answer has expired"
        elif outdated(entry.sources, self._turn.sources):
            self._passed_over = "a source has another version"
            self._turn.noticed.add("stale_source")
        else:
            return _Found(entry, answer)
        return None

    def _hit(self, outcome: Outcome, reason: str, found: _Found, distance: float) -> Result:
        entry, answer = found
        self._turn.served = entry
        for space in self._shared:
            if entry.space == space.id:
                reason += ", published" if space.public else ", from outside the conversation"
        age = max(0.0, self._clock() - entry.created_at)
        return Result(
            outcome, reason, answer, distance, entry.question, age, entry.id, self._turn.intent_name
        )

    def _miss(self, reason: str) -> Result:
        return Result("miss", self._passed_over or reason, intent=self._turn.intent_name)

    def _read(self, keys: Sequence[str]) -> Steps[Snapshot]:
        snapshot = yield from self._ask(partial(self._store.read, keys))
        self._flags = snapshot.flags
        return snapshot

    def _ask(self, job: Callable[[], T]) -> Steps[T]:
        try:
            return (yield from self._turn.budget.spend(self._lane, job))
        except Fault:
            self._turn.ticket = None  # a failing store is not waited for again, to write
            raise
