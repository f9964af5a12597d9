"""The ordered table of rules, which says of each request how its answer may be reused."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from semcache_core._runtime.steps import Steps, run
from semcache_core._runtime.workers import Deadline
from semcache_core.matching.models.defaults import default_embedder, default_tuning
from semcache_core.policy.calls import Call, Reuse, Ruling, is_tool_result, scanned
from semcache_core.policy.classifiers import plain_inspector, tuned_inspector
from semcache_core.policy.gate import Gate, Verdict
from semcache_core.policy.options import Intent, Policy
from semcache_core.policy.reading import MIXED, Reader, Reading
from semcache_core.types import Reply, Request

log = logging.getLogger("semcache")
NOT_ENGLISH = "the question is not in English"
_PATIENCE_SECONDS = 30
_BYPASSED_EXAMPLE = (
    "SemCache: the example %r of the intent %r is bypassed all the same, since %s. If your answers "
    "never depend on who asks or when, use Policy.unscreened(intents=...)."
)
_UNSAFE = ("personal", "live", "action", "creative", "restricted")
_NOT_GENERAL = (*_UNSAFE, "report", "records")
_OTHER = ("transform", "code", "followup", "chat", "foreign")
# Probabilities of a kind of question.
_DOUBT, _LIKELY, _SURE = 0.3, 0.5, 0.85
# How likely an answer may be to report on its asker, after a general question and after others.
_OWN_AFTER_GENERAL, _OWN_AFTER_OTHERS = 0.3, 0.15


class _Case:
    """A call, its reading and its intent, as the table's rows ask about them."""

    def __init__(self, call: Call, policy: Policy, reading: Reading, intent: Intent | None) -> None:
        self.call, self.policy, self.reading, self.intent = call, policy, reading, intent
        self.claimed = intent is not None and not intent.built_in
        lifted: tuple[str, ...] = () if policy.screened else (*_NOT_GENERAL, "chat")
        if self.claimed:
            lifted += ("chat", "foreign")
        if intent and intent.requires_user:
            lifted += ("personal", "report", "records")
        self.kinds = reading.kinds | dict.fromkeys(lifted, 0.0)
        # Beside retrieved context, the words alone say less.
        self.unsafe = self._likeliest(_UNSAFE, _SURE if reading.beside_context else _LIKELY)
        self.other = self._likeliest(_OTHER, _LIKELY if policy.screened else _SURE)

    def chance(self, *kinds: str) -> float:
        return sum(filter(None, map(self.kinds.get, kinds)))

    def _likeliest(self, kinds: Sequence[str], limit: float) -> str | None:
        """Of the kinds, if together they are likelier than the limit."""
        return max(kinds, key=self.chance) if self.chance(*kinds) > limit else None

    def is_step(self) -> bool:
        request = self.call.request
        return request.continuation and any(map(is_tool_result, request.history[-1:]))

    def is_repeatable(self) -> bool:
        return self.unsafe == "creative" and self.call.temperature == 0

    def lacks_user(self) -> bool:
        return bool(self.intent and self.intent.requires_user) and "user" not in self.call.names

    def is_follow_up(self) -> bool:
        return self.reading.lacks_subject or self.other == "followup"

    def is_general(self) -> bool:
        return self.chance(*_NOT_GENERAL) <= (_LIKELY if self.claimed else _DOUBT)

    def may_act(self) -> bool:
        return not self.call.tools() <= set(self.policy.read_only_tools)


class _Treatment(NamedTuple):
    visible: Reuse  # where the cache sees the model's whole input
    opaque: Reuse
    any_answer: bool = False  # it may say anything, as a translation or a story may


_BYPASS = _Treatment("never", "never")
_MATERIAL = _Treatment("exact", "never", any_answer=True)
_EXACT = _Treatment("exact", "never")
_REPORT = _Treatment("meaning", "never")
_GENERAL = _Treatment("meaning", "meaning")

# These need no model, and nothing lifts them.
_REFUSALS: list[tuple[str, Callable[[Call, Policy], bool]]] = [
    ("the request is empty", lambda call, _: call.is_empty()),
    ("the request holds a secret", lambda call, _: call.holds_secret()),
    (
        "the temperature is above max_temperature ({0.max_temperature})",
        lambda call, p: p.matches_by_meaning and (call.temperature or 0) > p.max_temperature,
    ),
    ("the provider holds the conversation's state", lambda call, _: call.has_server_state()),
    ("the provider runs a tool, such as web search", lambda call, _: call.has_server_tool()),
]
# The first row that applies decides.
_TABLE: list[tuple[_Treatment, str, Callable[[_Case], object]]] = [
    (_EXACT, "the request is a step of an agent", _Case.is_step),
    (_MATERIAL, "{material}", lambda case: case.reading.material),
    (_MATERIAL, "the text is to be transformed", lambda case: case.other == "transform"),
    (_MATERIAL, "the prompt holds code", lambda case: case.other == "code"),
    (_MATERIAL, "the request is creative, but at temperature 0", _Case.is_repeatable),
    (_BYPASS, "the request may call for variety", lambda case: case.unsafe == "creative"),
    (_BYPASS, "the intent requires scope(user=...)", _Case.lacks_user),
    (_BYPASS, "the answer may be personal", lambda case: case.unsafe == "personal"),
    (_BYPASS, "the answer may change with time", lambda case: case.unsafe == "live"),
    (_BYPASS, "the request may have a side effect", lambda case: case.unsafe == "action"),
    (_BYPASS, "the answer may depend on permissions", lambda case: case.unsafe == "restricted"),
    (_MATERIAL, MIXED, lambda case: case.reading.beside_context),
    (_EXACT, "the prompt has several parts", lambda case: case.reading.several_parts),
    (_EXACT, NOT_ENGLISH, lambda case: case.other == "foreign"),
    (_EXACT, "the question is not self-contained", _Case.is_follow_up),
    (_EXACT, "the text is not an informational question", lambda case: case.other == "chat"),
    (_EXACT, "the question is of no allowed intent", lambda case: not case.intent),
    (_GENERAL, "the question is of the allowed intent {intent!r}", _Case.is_general),
    (_BYPASS, "the answer may be personal", lambda case: not case.call.visible),
    (_EXACT, "the question is not a general one, and a tool may act on it", _Case.may_act),
    (_REPORT, "the question is about a table's rows", lambda case: case.chance("records") > 0.5),
    (_REPORT, "the text is a report or a wish with a general answer", lambda case: True),
]


class Rules:
    """One policy's rulings on requests, and its verdicts on answers."""

    def __init__(self, policy: Policy, models: Path | None) -> None:
        self._policy = policy
        self._intents: dict[str | None, Intent] = {i.name: i for i in policy.intents}
        self._built_in = next((intent for intent in policy.intents if intent.built_in), None)
        reads = policy.screened or any(intent.examples for intent in policy.intents)
        embedder = default_embedder(models) if reads and policy.matches_by_meaning else None
        tuned = default_tuning(tuned_inspector, models) if embedder and policy.screened else None
        inspector = tuned or plain_inspector()
        self._reader, self._gate = Reader(policy, embedder, inspector), Gate(policy, inspector)
        if policy.screened and policy.matches_by_meaning:
            self._warn_of_bypassed_examples()

    def refusal(self, call: Call, deadline: Deadline) -> Steps[str | None]:
        """Why the call is not for the cache at all, not even for a published answer."""
        return scanned(call.texts, partial(self._refusal, call), deadline)

    def rule(self, call: Call, deadline: Deadline, recorded: JsonValue = None) -> Steps[Ruling]:
        """`recorded` is the reading of an entry that was found under this very request."""
        if not self._policy.matches_by_meaning:
            reason = "the policy reuses every answer for the same request"
            return Ruling("exact", reason, private_to_user=call.may_know_its_user())
        reading = yield from self._reader.read(call.request, recorded, deadline)
        obeyed = reading.vouched_for(call.request) if call.match == "meaning" else reading
        intent = self._intent(call.request.question, obeyed)
        case = _Case(call, self._policy, obeyed, intent)
        treatment, reason = next((t, why) for t, why, applies in _TABLE if applies(case))
        reuse = treatment.visible if call.visible else treatment.opaque
        general = treatment is _GENERAL
        guarded = self._policy.screened and not (
            treatment.any_answer or (intent and intent.requires_user)
        )
        return Ruling(
            reuse,
            reason.format(material=obeyed.material, intent=intent and intent.name),
            intent if reuse == "meaning" else None,
            self_contained=reuse == "meaning",
            stands_alone=reuse == "meaning" and not obeyed.leans_on_history,
            private_to_user=guarded and not general and call.may_know_its_user(),
            reading=reading,
            own_limit=(_OWN_AFTER_GENERAL if general else _OWN_AFTER_OTHERS) if guarded else None,
            material=treatment.any_answer,
            general=general,
        )

    def gate(
        self,
        call: Call,
        ruling: Ruling,
        reply: Reply,
        deadline: Deadline,
        unseen: Sequence[str] = (),
    ) -> Steps[Verdict]:
        """The write gate. `unseen` are earlier turns that a later asker may not have written."""
        return self._gate.on_fresh(call, ruling, reply, deadline, unseen)

    def regate(
        self,
        call: Call,
        ruling: Ruling,
        question: str,
        text: str,
        findings: JsonValue,
        deadline: Deadline,
    ) -> Steps[Verdict]:
        """This reader's policy on a stored answer to `question`."""
        return self._gate.on_stored(call, ruling, question, text, findings, deadline)

    def _refusal(self, call: Call) -> str | None:
        for reason, applies in _REFUSALS:
            if applies(call, self._policy):
                return reason.format(self._policy)
        return None

    def _intent(self, question: str, reading: Reading) -> Intent | None:
        """The first whose predicate holds, else the one with the nearest example, else built in."""
        if reading.material or reading.beside_context:
            return None
        for intent in self._policy.intents:
            if intent.predicate and intent.predicate(question):
                return intent
        return self._intents.get(reading.nearest_intent) or self._built_in

    def _warn_of_bypassed_examples(self) -> None:
        for intent in self._policy.intents:
            for text in intent.examples:
                call = Call(Request(text), {"user": "anyone"}, visible=True)
                ruling = run(self.rule(call, Deadline(_PATIENCE_SECONDS)))
                if ruling.reuse == "never":
                    log.warning(_BYPASSED_EXAMPLE, text, intent.name, ruling.reason)
                    break
