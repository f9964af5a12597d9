"""Rules on each request: bypass, exact matches only, or matches by meaning too."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps, run
from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.wording import canonical, trim
from semcache_core.policy import calls, classifier, shapes
from semcache_core.policy.limits import scanned
from semcache_core.policy.options import DEFAULT_INTENT, Intent, Policy
from semcache_core.scope import Names
from semcache_core.types import Request

log = logging.getLogger("semcache")
MAX_QUESTION_CHARACTERS = 500
_PATIENCE_SECONDS = 30
_BYPASSED_EXAMPLE = (
    "SemCache: the example %r of the intent %r is bypassed all the same, since %s. If your answers "
    "never depend on who asks or when, use Policy.unscreened(intents=...)."
)
# Probabilities, chosen from the cross-validation that training/fit_policy.py prints.
DOUBT, LIKELY, SURE = 0.1, 0.5, 0.85
_MIXED = "the question cannot be told from its context"
NOT_ENGLISH = "the question is not in English"
UNSAFE = {
    "personal": "the answer may be personal",
    "live": "the answer may change with time",
    "action": "the request may have a side effect",
    "creative": "the request may call for variety",
    "restricted": "the answer may depend on permissions",
}
_VERBATIM = {"transform": "the text is to be transformed", "code": "the prompt holds code"}
_OTHER = {
    "followup": "the question is not self-contained",
    "chat": "the text is not an informational question",
    "foreign": NOT_ENGLISH,
}


@dataclass(frozen=True)
class Ruling:
    reuse: Literal["never", "verbatim", "by meaning"]
    reason: str
    intent: Intent | None = None
    self_contained: bool = False  # surely enough to be answered from outside its conversation


class Screen:
    """Always reads questions with the default embedder, which its weights were fitted to."""

    def __init__(self, policy: Policy, embedder: Embedder | None) -> None:
        self._policy = policy
        self._embedder = embedder
        self._rulings: Memo[tuple[str, bool], Ruling] = Memo(16_384)
        self._built_in = next((intent for intent in policy.intents if intent.built_in), None)
        self._examples = [
            (intent, canonical(text), embedder(trim(text)) if embedder else None)
            for intent in policy.intents
            for text in intent.examples
        ]

    def warn_of_bypassed_examples(self) -> None:
        for intent in (intent for intent in self._policy.intents if self._policy.screened):
            for text in intent.examples:
                ruling = run(self._on_question(text, True, Deadline(_PATIENCE_SECONDS)))
                if ruling.reuse == "never":
                    log.warning(_BYPASSED_EXAMPLE, text, intent.name, ruling.reason)
                    break

    def rule(self, request: Request, names: Names, deadline: Deadline) -> Steps[Ruling]:
        check = partial(calls.objection, request, self._policy)
        if reason := (yield from scanned(request.texts(), check, deadline)):
            return Ruling("never", reason)
        if request.continuation and any(
            turn.get("role") == "tool" for turn in request.history[-1:]
        ):
            return Ruling("verbatim", "the request is a step of an agent")
        if reason := self._more_than_a_question(request):
            return (yield from self._on_other_text(request.question, reason, deadline))
        asked = request.question, "user" in names
        if (ruling := self._rulings.get(asked)) is None:
            ruling = yield from self._on_question(*asked, deadline)
            if not any(intent.predicate for intent in self._policy.intents):  # it may have state
                self._rulings.put(asked, ruling)
        return ruling

    def _on_other_text(self, text: str, reason: str, deadline: Deadline) -> Steps[Ruling]:
        # The classifier knows questions, so on other text only a sure verdict counts.
        for part in shapes.asked_parts(text):
            kinds, _ = yield from self._read(part, deadline)
            if unsafe := _unsafe(kinds, SURE):
                return unsafe
        return Ruling("verbatim", reason)

    def _on_question(self, question: str, has_user: bool, deadline: Deadline) -> Steps[Ruling]:
        if shapes.mixed_with_context(question):
            return (yield from self._on_other_text(question, _MIXED, deadline))
        if self._policy.screened and (reason := shapes.wording_matters(question)):
            return (yield from self._on_other_text(question, reason, deadline))
        kinds, embedding = yield from self._read(question, deadline)
        intent = self._claimed(question, embedding)
        if intent and intent.requires_user:
            if not has_user:
                return Ruling("never", "the intent requires scope(user=...)", intent)
            kinds.pop("personal", None)
        ruling = _unsafe(kinds, LIKELY if intent else DOUBT) or self._allowed(kinds, intent)
        leans = kinds.get("followup", 0) > DOUBT or shapes.leans_on_history(question)
        return replace(ruling, self_contained=ruling.reuse == "by meaning" and not leans)

    def _more_than_a_question(self, request: Request) -> str | None:
        question = request.question
        if len(question) > MAX_QUESTION_CHARACTERS:
            return f"the text is over {MAX_QUESTION_CHARACTERS} characters"
        if request.attachments:
            return "the question comes with more than text"
        if request.continuation or not question.strip():
            return "the prompt does not end with a question"
        if shapes.told_to_transform(request):
            return "the model is told to transform the text"
        return None

    def _read(self, text: str, deadline: Deadline) -> Steps[tuple[dict[str, float], Vector | None]]:
        embedding = None
        if self._embedder and (self._policy.screened or self._examples):
            embedding = yield from self._embedder.embed(trim(text), deadline)
        kinds = classifier.kinds(trim(text), embedding) if self._policy.screened else {"info": 1.0}
        return kinds, embedding

    def _claimed(self, question: str, embedding: Vector | None) -> Intent | None:
        """The application's own intent: the first whose predicate holds, else the nearest."""
        for intent in self._policy.intents:
            if intent.predicate and intent.predicate(question):
                return intent
        form, nearest, least = canonical(question), None, 3.0
        for intent, example, vector in self._examples:
            if form == example:
                return intent
            if embedding is not None and vector is not None:
                apart = distance(embedding, vector)
                if apart <= intent.within and apart < least:
                    nearest, least = intent, apart
        return nearest

    def _allowed(self, kinds: dict[str, float], intent: Intent | None) -> Ruling:
        reasons = _VERBATIM if intent else _VERBATIM | _OTHER
        if _total(kinds, reasons) > LIKELY:
            return Ruling("verbatim", _likeliest(kinds, reasons))
        intent = intent or self._built_in
        if intent is None and not self._policy.screened:
            intent = Intent(DEFAULT_INTENT)
        if intent is None:
            return Ruling("verbatim", "the question is of no allowed intent")
        return Ruling(
            "by meaning", f"the question is of the allowed intent {intent.name!r}", intent
        )


def _unsafe(kinds: dict[str, float], limit: float) -> Ruling | None:
    return Ruling("never", _likeliest(kinds, UNSAFE)) if _total(kinds, UNSAFE) > limit else None


def _total(kinds: dict[str, float], reasons: dict[str, str]) -> float:
    return sum(kinds.get(kind, 0) for kind in reasons)


def _likeliest(kinds: dict[str, float], reasons: dict[str, str]) -> str:
    return reasons[max(reasons, key=lambda kind: kinds.get(kind, 0))]
