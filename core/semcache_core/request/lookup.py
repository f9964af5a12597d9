"""The stages that read: one fetch, then the exact tier, then the semantic tier."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from semcache_core._runtime.digests import colocated
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core.error_budget import NEIGHBOURS, Decision, ErrorBudget
from semcache_core.freshness import outdated, tags
from semcache_core.matching.matcher import CANDIDATES, MATCHES, Matcher, settled
from semcache_core.matching.wording import canonical, trim
from semcache_core.policy import (
    MAX_QUESTION_CHARACTERS,
    is_question_alone,
    takes_up,
    wants_structure,
)
from semcache_core.records import (
    DISABLED,
    NAME_IN_USE,
    Entry,
    Sample,
    SampleKind,
    Wording,
    blocks,
    parsed,
    sample_record,
    switched_off,
)
from semcache_core.request.admission import Admission
from semcache_core.request.keys import (
    History,
    Space,
    match_key,
    own_spaces,
    partition,
    published_spaces,
)
from semcache_core.request.stages import Admitted, Fetched, Found, Query, advance
from semcache_core.stores.client import StoreClient
from semcache_core.stores.contract import Record, Write
from semcache_core.types import AlertKind, Bypass, Candidate, Fault, Outcome, Result, strings_in

_NOTHING = "nothing is stored for this question in this scope"
_CORRUPT = "the stored entry is corrupt"
_FOREIGN = "the store returned an entry of another scope"
_STALE = "a source has another version"
_WITHHELD = "a published answer fits, but the call is not marked with control(published=True)"
_VERDICT_SECONDS = 30 * 86_400
_ALERTS: dict[str, AlertKind] = {_FOREIGN: "wrong_scope", _STALE: "stale_source"}


class Reader:
    def __init__(
        self,
        client: StoreClient,
        admission: Admission,
        budget: ErrorBudget,
        tell: Callable[[str], None],
    ) -> None:
        self._client, self._admission, self._budget, self._tell = client, admission, budget, tell
        self._clock = admission.options.clock
        # Where wordings led before, so that one read can fetch all that is needed.
        self._leads: Memo[str, Wording] = Memo(10_000)
        self._told_of_published = False

    def fetch(self, admitted: Admitted, histories: Sequence[History]) -> Steps[Fetched]:
        """Read all that may answer this very question. Raises `Bypass` on the store's flags."""
        request, names, deadline = admitted.call.request, admitted.call.names, admitted.deadline
        matchers = self._admission.matchers
        short = len(request.question) <= MAX_QUESTION_CHARACTERS and not request.continuation
        spaces = list(own_spaces(request, names, histories, list(matchers) if short else []))
        entry_keys: list[str] = []
        wording_keys = []
        for space in spaces:
            entry_keys += {space.verbatim_key, space.key}
            if matcher := matchers.get(space.intent or ""):
                wording_keys.append(space.wording_key(matcher.name))
        leads = filter(None, map(self._leads.get, wording_keys))
        snapshot = yield from self._client.read(
            asked := entry_keys + wording_keys + _led_to(leads), deadline
        )
        flags, bodies = snapshot.flags, snapshot.bodies
        if flags or names:
            yield from self._obey(admitted, flags)

        wordings, matches = {}, []
        for key in wording_keys:
            if key in bodies and (wording := parsed(Wording, bodies[key])):
                self._leads.put(key, wording)
                wordings[key] = wording
                entry_keys.append(wording.entry_key)
                matches.append(wording.match)
        published = published_spaces(flags, names, request.question) if flags and short else []
        if published and self._reads_published(admitted):
            spaces += published
        if shared := [space.key for space in spaces if space.shared]:
            entry_keys += shared
            matches.append(match_key(names, request.question, request.question))
        if matches and (more := [key for key in (*matches, *entry_keys) if key not in asked]):
            bodies = bodies | (yield from self._client.read(more, deadline)).bodies
        return advance(
            admitted,
            Fetched,
            spaces=tuple(spaces),
            entries={key: parsed(Entry, bodies[key]) for key in bodies.keys() & entry_keys},
            wordings=wordings,
            blocks={match: bodies[match] for match in matches if match in bodies},
            flags=flags,
            invalidation_token=snapshot.invalidation_token,
        )

    def exact(self, query: Query) -> Steps[Found]:
        """The same question, or a wording that was verified before. A scope's own comes first."""
        call, entries, found = query.call, query.entries, None
        held = [
            (space, key, entries[key])
            for space in (query.spaces if entries else ())
            for key in {space.verbatim_key, space.key}
            if key in entries
        ]
        if len(held) > 1:  # the newest first
            held.sort(key=lambda h: h[0].shared or -(h[2].created_at if h[2] else 0))
        for space, key, entry in held:
            question = call.request.question
            match = match_key(call.names, question, question) if space.shared else None
            if entry and not _same_question(query, space, entry):
                continue
            if entry and match and blocks(query.blocks.get(match), entry.id):
                continue
            found = yield from self._offer(query, space, key, entry, "exact", 0.0, match)
            if found.entry:
                return found
        found = found or _nothing(query)
        wording = query.wordings.get(_wording_key(query) or "") if query.wordings else None
        if not wording or _may_be_outranked(query, query.entries.get(wording.entry_key)):
            return found
        return (yield from self._follow(query, wording, found))

    def semantic(self, query: Query, exact: Found) -> Steps[Found]:
        """The nearest entries, as far as the guards, the verifier and an error budget allow."""
        matcher, question = query.matcher, query.call.request.question
        passed_over = exact if not exact.result.reason.startswith(_NOTHING) else None
        if matcher is None or query.control.match == "exact":
            why = "the models are not loaded" if query.intent else query.ruling.reason
            why = "the caller asked for exact matches" if matcher else why
            return passed_over or _miss(query, f"no exact match, and no other is tried: {why}")
        vector = yield from matcher.embedder.embed(trim(question), query.deadline)
        general = not (query.ruling.intent and query.ruling.intent.requires_user)
        spaces = {
            space.id: space
            for space in query.spaces
            if (general if space.published else space.intent == query.intent)
        }
        partitions = [partition(space, matcher.embedder.name, len(vector)) for space in spaces]
        count = NEIGHBOURS if query.case else CANDIDATES
        neighbours = yield from self._client.nearest(partitions, vector, count, query.deadline)
        near: list[tuple[Entry, float]] = []
        for neighbour in neighbours:
            entry = parsed(Entry, neighbour.body)
            space = spaces.get(entry.space) if entry else None
            if reason := self._unfit(query, space, entry):
                passed_over = _miss(query, reason)
            elif entry:
                near.append((entry, neighbour.distance))

        near.sort(key=lambda found: (found[1], list(spaces).index(found[0].space)))
        questions = [(entry.question, distance) for entry, distance in near]
        candidates = yield from matcher.compare(
            question, questions, query.deadline, first_only=query.case is not None
        )
        if unsure := matcher.unsure_of(candidates):
            same = yield from self._escalate(query, matcher, unsure.question)
            candidates = settled(candidates, unsure, same=same)
        decision = None
        if query.case:
            answers = [(entry.text, distance) for entry, distance in near]
            read = partial(self._client.read, deadline=query.deadline)
            decision = yield from self._budget.decide(query.case, candidates, answers, read)
            candidates = list(decision.candidates)
        if not candidates:
            return _decided(passed_over or _nothing(query), decision)

        matched = candidates[-1].verdict in MATCHES
        place = len(candidates) - 1 if matched or candidates[-1].risk is not None else 0
        best, entry = candidates[place], near[place][0]
        found = passed_over or _miss(query, best.verdict)
        if matched:
            found = yield from self._confirm(query, entry, best)
        if query.kind == "entry" and best.distance <= matcher.far:
            kind: SampleKind = "match" if matched else "near miss"
            self._keep(query, sample_of(query, entry, kind, best.distance, best.verdict, decision))
        result = replace(found.result, distance=best.distance, candidates=tuple(candidates))
        alerts = found.alerts | (passed_over.alerts if passed_over else frozenset())
        return _decided(Found(result, found.entry, alerts), decision)

    def _escalate(self, query: Query, matcher: Matcher, stored: str) -> Steps[bool]:
        """A verdict is about two questions and holds no text, so it outlives their entries."""
        names, asked = query.call.names, query.call.request.question
        assert matcher.escalation
        pair = match_key(names, asked, stored)
        key = colocated(pair, "verdict", matcher.escalation.name, matcher.confidence)
        if known := (yield from self._client.read([key], query.deadline)).bodies.get(key):
            return known == b"same"
        same = yield from matcher.escalate(stored, asked)
        body, expiry = b"same" if same else b"different", self._clock() + _VERDICT_SECONDS
        self._keep(query, Record(key, "note", body, tags(names), expiry))
        return same

    def _obey(self, admitted: Admitted, flags: frozenset[str]) -> Steps[None]:
        """Keep the rule on names in every process on the store, and heed the kill switch."""
        names, guard = admitted.call.names, self._admission.guard
        in_use = {flag.removeprefix(NAME_IN_USE) for flag in flags if flag.startswith(NAME_IN_USE)}
        guard.insist_on(in_use, names)
        if switched_off(flags, None, names):
            raise Bypass(DISABLED)
        if (new := guard.guarded(names) - in_use) and not admitted.dry_run:
            with suppress(Fault):  # a full store still serves, and the next request tries again
                yield from self._client.set_flags([NAME_IN_USE + n for n in new], admitted.deadline)

    def _reads_published(self, admitted: Admitted) -> bool:
        """A call that may not be served one still looks, until the developer has been told so."""
        request = admitted.call.request
        if admitted.kind != "entry" or admitted.control.published is False:
            return False
        if request.attachments or wants_structure(request):
            return False
        return not self._told_of_published or _answers_a_person(admitted)

    def _confirm(self, query: Query, entry: Entry, match: Candidate) -> Steps[Found]:
        """Verifying takes long enough for an invalidation or the kill switch to come between."""
        call, gone = query.call, _miss(query, "the match was removed during the lookup")
        wording = Wording(
            entry_key=entry.key,
            entry_id=entry.id,
            distance=match.distance,
            match=match_key(call.names, call.request.question, entry.question),
            reading=query.ruling.record,
        )
        now = yield from self._client.read([wording.match, entry.key], query.deadline)
        if switched_off(now.flags, query.intent, call.names):
            return _miss(query, DISABLED)
        entries = {entry.key: parsed(Entry, now.bodies.get(entry.key))}
        latest = advance(query, Query, entries=entries, blocks=now.bodies, flags=now.flags)
        if any(entry.key == space.key for space in query.targets):  # stored a moment ago
            return (yield from self.exact(advance(latest, Query, wordings={})))
        found = yield from self._follow(latest, wording, gone, match.verdict)
        if found.entry and (key := _wording_key(query)):
            body, labels = wording.model_dump_json().encode(), entry.tags() | tags(call.names)
            self._keep(query, Record(key, "note", body, labels, entry.expires_at))
            self._leads.put(key, wording)
        return found

    def _follow(
        self,
        query: Query,
        wording: Wording,
        otherwise: Found,
        reason: str = "a wording verified before",
    ) -> Steps[Found]:
        # Shadow mode goes on counting it, to show what unaudited traffic would get.
        if blocks(query.blocks.get(wording.match), wording.entry_id) and query.arm != "control":
            return _miss(query, "this match was found wrong before")
        entry = query.entries.get(wording.entry_key)
        space = next((s for s in query.spaces if entry and s.id == entry.space), None)
        if not (entry and space and entry.id == wording.entry_id):
            return otherwise
        return (
            yield from self._offer(
                query, space, entry.key, entry, "semantic", wording.distance, wording.match, reason
            )
        )

    def _offer(
        self,
        query: Query,
        space: Space,
        key: str,
        entry: Entry | None,
        outcome: Outcome,
        distance: float,
        match: str | None,
        reason: str = "the same question",
    ) -> Steps[Found]:
        """Every hit passes here: the entry is checked again, and so is the policy on its answer."""
        if unfit := self._unfit(query, space if entry and entry.key == key else None, entry):
            return _miss(query, unfit)
        assert entry
        if query.kind == "entry" and (objection := (yield from self._regate(query, space, entry))):
            return _miss(query, objection)
        if space.published and not _answers_a_person(query):
            if not query.dry_run:
                self._told_of_published = True
                self._tell(f"{_WITHHELD}. Mark the calls that answer people: see docs/scope.md.")
            return _miss(query, _WITHHELD)
        try:
            answer = query.restore(entry.answer)
        except Exception:
            return _miss(query, _CORRUPT)
        if space.shared:
            reason += ", published" if space.published else ", from outside the conversation"
        age = max(0.0, self._clock() - entry.created_at)
        details = entry.question, age, entry.id, query.intent
        hit = Result(
            outcome, reason, answer, distance, *details, match=match, published=space.published
        )
        return Found(hit, entry)

    def _unfit(self, query: Query, space: Space | None, entry: Entry | None) -> str | None:
        if entry is None:
            return _CORRUPT
        if space is None or entry.space != space.id:
            return _FOREIGN
        if switched_off(query.flags, entry.intent, query.call.names):  # it may be of another intent
            return DISABLED
        if entry.expires_at <= (now := self._clock()):
            return "the stored answer has expired"
        if (max_age := query.control.max_age) is not None and now - entry.created_at >= max_age:
            return "the stored answer is older than the caller allows"
        return _STALE if outdated(entry.sources, query.sources) else None

    def _regate(self, query: Query, space: Space, entry: Entry) -> Steps[str | None]:
        call = replace(query.call, published=True) if space.published else query.call
        verdict = yield from self._admission.rules.regate(
            call, query.ruling, entry.question, entry.text, entry.findings, query.deadline
        )
        reworded = entry.question != call.request.question and not space.published
        if verdict.objection:
            return verdict.objection
        if (verdict.exact_wording_only and reworded and not call.request.continuation) or (
            space.history.borrowed and _quotes_another(query, space.history, entry)
        ):
            return "the stored answer takes up something that only its own asker said"
        return None

    def _keep(self, query: Query, note: Record) -> None:
        if not query.dry_run:
            with suppress(Fault):  # the lookup stands without it
                self._client.put(Write(note, query.invalidation_token))


def sample_of(
    query: Query,
    entry: Entry,
    kind: SampleKind,
    distance: float,
    reason: str,
    decision: Decision | None,
) -> Record:
    """A match or near miss, kept for a person to review."""
    asked, names = query.call.request.question, query.call.names
    sample = Sample(
        kind=kind,
        a=entry.question,
        b=asked,
        distance=distance,
        reason=reason,
        intent=query.intent,
        match=match_key(names, asked, entry.question),
        observation=decision.observation if decision else None,
    )
    return sample_record(sample, entry, tags(names) | tags({"source": list(query.sources)}))


def _answers_a_person(admitted: Admitted) -> bool:
    """Most calls with a prompt around the question are routers, graders and extractors."""
    return is_question_alone(admitted.call.request) or bool(admitted.control.published)


def _same_question(query: Query, space: Space, entry: Entry) -> bool:
    """Tidied wordings count only within the intent. The same bytes count across a reclassing."""
    if query.control.match != "exact" and (space.published or space.intent == query.intent):
        return True
    reclassed = None in (space.intent, query.intent) or space.intent == query.intent
    return reclassed and entry.question == query.call.request.question


def _may_be_outranked(query: Query, entry: Entry | None) -> bool:
    """An answer for fewer scopes may have been published since the wording was verified."""
    published = [space.id for space in query.spaces if space.published]
    return entry is not None and entry.space in published[1:]


def _quotes_another(query: Query, history: History, entry: Entry) -> bool:
    answer = "\n".join(strings_in(entry.answer))
    own = [query.call.request.question, *strings_in(query.call.request.history)]
    quoted = any(canonical(wording).lower() in answer.lower() for wording in history.borrowed)
    return quoted or takes_up(history.borrowed, answer, own)


def _wording_key(query: Query) -> str | None:
    """None under an error budget, where a match is weighed afresh each time."""
    if not query.matcher or query.case or query.control.match == "exact":
        return None
    return query.targets[-1].wording_key(query.matcher.name)


def _led_to(wordings: Iterable[Wording]) -> list[str]:
    return [key for wording in wordings for key in (wording.entry_key, wording.match)]


def _miss(query: Query, reason: str) -> Found:
    alerts = frozenset([_ALERTS[reason]] if reason in _ALERTS else [])
    return Found(Result("miss", reason, intent=query.intent), alerts=alerts)


def _nothing(query: Query) -> Found:
    """Names the parts that are most often why an answer to this very question is out of reach."""
    request = query.call.request
    if request.context:
        return _miss(query, f"{_NOTHING} with this retrieved content and template")
    return _miss(query, f"{_NOTHING} after these earlier turns" if request.history else _NOTHING)


def _decided(found: Found, decision: Decision | None) -> Found:
    if decision is None:
        return found
    result = replace(found.result, estimate=decision.estimate, observation=decision.observation)
    return found._replace(result=result, decision=decision)
