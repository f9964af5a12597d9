"""The two tiers of a lookup: exact, then semantic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core.error_budget.choice import choose
from semcache_core.error_budget.rule import group_key, read_rule
from semcache_core.error_budget.signals import NEIGHBOURS
from semcache_core.freshness import tags
from semcache_core.matching.matcher import CANDIDATES, MATCHES
from semcache_core.request.view import View
from semcache_core.state.address import public_spaces
from semcache_core.state.entries import Entry, Wording, parsed
from semcache_core.state.samples import SampleKind, sample_record
from semcache_core.state.switch import DISABLED
from semcache_core.stores.contract import Record, Snapshot
from semcache_core.types import Candidate, Outcome, Result

_NOTHING = "nothing is stored for this question in this scope"
# Where wordings led before, so that the next read can fetch all that is needed at once.
_leads: Memo[str | None, Wording] = Memo(10_000)


class Reader:
    """Reads for one request."""

    def __init__(self, view: View) -> None:
        self._view, self._turn = view, view.turn

    def exact(self) -> Steps[Result]:
        turn, view = self._turn, self._view
        own, wording_key = list(dict.fromkeys([turn.verbatim_key, turn.key])), turn.wording_key
        lead = _leads.get(wording_key)
        ahead = [wording_key, *([lead.entry_key, lead.match] if lead else [])]
        snapshot = yield from view.read([*own, *filter(None, ahead)])
        if view.disabled():
            return Result("bypass", DISABLED, intent=turn.intent_name)
        turn.invalidation_token = snapshot.invalidation_token
        view.shared = public_spaces(snapshot.flags, turn.names) if turn.reads_public else []
        view.shared += filter(None, [turn.outside_conversation])
        for entry in sorted(self._held(own, snapshot), key=lambda entry: -entry.created_at):
            if hit := self._hit("exact", "the same question", entry, 0.0):
                return hit
        if view.shared and (hit := (yield from self._exact_shared())):
            return hit
        if wording := parsed(Wording, snapshot.bodies.get(wording_key or "")):
            if wording != lead:
                _leads.put(wording_key, wording)
                snapshot = yield from view.read([wording.entry_key, wording.match])
            if hit := self._follow(wording, snapshot, "a wording verified before"):
                return hit
        return self._miss(_NOTHING)

    def semantic(self, *, remember: bool) -> Steps[Result]:
        turn, view, matcher = self._turn, self._view, self._turn.matcher
        if matcher is None:
            why = "the models are not loaded" if turn.intent else turn.reusable_because
            return self._miss(f"no exact match, and no other is tried: {why}")
        turn.vector = yield from matcher.embedder.embed(turn.trimmed, turn.deadline)
        found = yield from view.nearest(NEIGHBOURS if turn.lesson else CANDIDATES)
        nearest = [(entry.question, distance) for entry, distance in found]
        judged = yield from matcher.judge(
            turn.request.question, nearest, turn.deadline, first_only=turn.lesson is not None
        )
        if turn.lesson:
            judged = yield from self._within_budget(judged, found)
        if not judged:
            return self._miss(_NOTHING)
        served = judged[-1].verdict in MATCHES
        place = len(judged) - 1 if served or judged[-1].risk is not None else 0
        best, entry = judged[place], found[place][0]
        if remember and turn.kind == "entry" and best.distance <= matcher.far:
            kind: SampleKind = "match" if served else "near miss"
            view.keep(sample_record(turn, entry, kind, best.distance, best.verdict))
        result = replace(self._miss(best.verdict), distance=best.distance)
        if served:
            result = yield from self._confirmed(entry, best, remember=remember)
        return replace(result, candidates=tuple(judged))

    def _within_budget(
        self, judged: list[Candidate], found: Sequence[tuple[Entry, float]]
    ) -> Steps[list[Candidate]]:
        """Let what was learned have the last word on the candidate that got past the guards."""
        turn, lesson = self._turn, self._turn.lesson
        assert lesson
        lesson.invalidation_token = turn.invalidation_token
        lesson.neighbours = [entry.text for entry, _ in found]
        keys = [group_key(lesson.learner, text) for text in lesson.neighbours]
        notes = (yield from self._view.read([lesson.learner, *keys])).bodies
        rule, budget = read_rule(notes.get(lesson.learner)), lesson.blank.budget
        turn.estimate, lesson.audit_rate = rule.estimate(budget), rule.audit_rate
        if not judged or (judged[-1].confidence is None and judged[-1].verdict not in MATCHES):
            return judged
        groups = [notes.get(key, key.encode()).decode() for key in keys]
        distances = [distance for _, distance in found]
        verdict, lesson.seen = choose(lesson.learner, rule, budget, judged, distances, groups)
        lesson.offered = lesson.neighbours[len(judged) - 1]
        return [*judged[:-1], verdict]

    def _confirmed(self, entry: Entry, match: Candidate, *, remember: bool) -> Steps[Result]:
        """Verifying takes long enough for an invalidation or the kill switch to come between."""
        turn = self._turn
        pair = turn.match_with(entry.question)
        wording = Wording(
            entry_key=entry.key, entry_id=entry.id, distance=match.distance, match=pair
        )
        snapshot = yield from self._view.read([pair, entry.key])
        if not (hit := self._follow(wording, snapshot, match.verdict)):
            return self._miss("the match was removed during the lookup")
        if remember and turn.wording_key:
            body, labels = wording.model_dump_json().encode(), entry.tags() | tags(turn.names)
            self._view.keep(Record(turn.wording_key, "note", body, labels, entry.expires_at))
            _leads.put(turn.wording_key, wording)
        return hit

    def _exact_shared(self) -> Steps[Result | None]:
        """Others read these entries too, so a reported one is blocked here instead of removed."""
        keys = [space.canonical_key(self._turn.form) for space in self._view.shared]
        match = self._turn.match_with(self._turn.request.question)
        snapshot = yield from self._view.read([match, *keys])
        entry = None if match in snapshot.bodies else next(self._held(keys, snapshot), None)
        return self._hit("exact", "the same question", entry, 0.0, match) if entry else None

    def _held(self, keys: Sequence[str], snapshot: Snapshot) -> Iterator[Entry]:
        for key in keys:
            if (entry := self._view.open(snapshot.bodies.get(key))) and entry.key == key:
                yield entry

    def _follow(self, wording: Wording, snapshot: Snapshot, reason: str) -> Result | None:
        # Shadow mode goes on counting it, to show what unaudited traffic would get.
        if wording.match in snapshot.bodies and self._turn.arm != "control":
            self._view.passed_over = "this match was found wrong before"
            return None
        entry = self._view.open(snapshot.bodies.get(wording.entry_key))
        if not entry or entry.id != wording.entry_id or self._view.disabled():
            return None
        return self._hit("semantic", reason, entry, wording.distance, wording.match)

    def _hit(
        self, outcome: Outcome, reason: str, entry: Entry, distance: float, match: str | None = None
    ) -> Result | None:
        turn = self._turn
        try:
            answer = turn.restore(entry.answer)
        except Exception:
            self._view.passed_over = self._view.CORRUPT
            return None
        turn.served = entry
        for space in self._view.shared:
            if entry.space == space.id:
                reason += ", published" if space.public else ", from outside the conversation"
        age = max(0.0, self._view.clock() - entry.created_at)
        details = entry.question, age, entry.id, turn.intent_name
        return Result(outcome, reason, answer, distance, *details, match=match)

    def _miss(self, reason: str) -> Result:
        return Result("miss", self._view.passed_over or reason, intent=self._turn.intent_name)
