"""Rules on each request and each answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.policy import calls, gate
from semcache_core.policy.limits import scanned
from semcache_core.policy.options import Intent, Policy
from semcache_core.policy.screen import Screen
from semcache_core.policy.sensitive import repeats_personal_data
from semcache_core.scope import Names
from semcache_core.types import Reply, Request, strings_in

_SMALL_TALK = re.compile(
    r"(?:\W*(?:hi|hello|hey|good (?:morning|afternoon|evening)|thanks|thank you|there)\b)+\W*", re.I
)


@dataclass(frozen=True)
class Call:
    """What the policy rules on."""

    request: Request
    names: Names
    visible: bool  # False around a bare string, whose function may read anything
    match: Literal["exact", "meaning"] | None = None  # "meaning" vouches for a general question
    published: bool = False  # the answer is an operator's, written for everyone


@dataclass(frozen=True)
class Ruling:
    reuse: Literal["never", "exact", "meaning"]
    reason: str
    intent: Intent | None = None  # set when reuse is "meaning"
    self_contained: bool = False  # the question needs no earlier turn
    private_to_user: bool = False  # a report or wish whose `user` field goes to an unknown host
    reading: JsonValue = None  # what the models made of the text, to be kept with the entry


@dataclass(frozen=True)
class Verdict:
    objection: str | None  # why the answer must not be stored, or served
    exact_wording_only: bool = False  # it takes up something that only this question has
    exact_history_only: bool = False  # it takes up something from turns that others may lack
    findings: JsonValue = None  # what the models made of the answer, to be kept with the entry


class Rules:
    def __init__(self, policy: Policy, models: Path | None) -> None:
        self._policy = policy
        reads = policy.screened or any(intent.examples for intent in policy.intents)
        embedder = default_embedder(models) if reads and policy.matches_by_meaning else None
        self._screen = Screen(policy, embedder)
        self._screen.warn_of_bypassed_examples()

    def refusal(self, call: Call, deadline: Deadline) -> Steps[str | None]:
        """The rows that need no model, and that nothing lifts."""
        check = partial(calls.objection, call.request, self._policy)
        return (yield from scanned(call.request.texts(), check, deadline))

    def rule(self, call: Call, deadline: Deadline, recorded: JsonValue = None) -> Steps[Ruling]:
        """`recorded` is the reading of an entry that was found under this very question."""
        if not self._policy.matches_by_meaning:
            return Ruling("exact", "the policy reuses every answer for the same request")
        ruled = yield from self._screen.rule(call.request, call.names, deadline)
        if ruled.reuse == "never" or (ruled.reuse == "verbatim" and not call.visible):
            return Ruling("never", ruled.reason)
        if ruled.reuse == "verbatim":
            return Ruling("exact", ruled.reason)
        return Ruling("meaning", ruled.reason, ruled.intent, ruled.self_contained)

    def gate(
        self,
        call: Call,
        ruling: Ruling,
        reply: Reply,
        deadline: Deadline,
        unseen: Sequence[str] = (),
    ) -> Steps[Verdict]:
        """The write gate. `unseen` are earlier turns that a later asker may not have written."""
        question = call.request.question

        def judged() -> Verdict:
            if reason := gate.objection(question, reply, self._policy):
                return Verdict(reason)
            if call.published:
                return Verdict(None)
            text = "\n".join(gate.readable(reply))
            return Verdict(
                None,
                gate.fits_only_its_wording(question, reply),
                repeats_personal_data("\n".join(unseen), text),
            )

        return (yield from scanned(strings_in(reply.answer), judged, deadline))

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

        def judged() -> Verdict:
            if self._policy.check and not self._policy.check(question, text):
                return Verdict("the application's check refused the answer")
            return Verdict(None, not call.published and repeats_personal_data(question, text))

        return (yield from scanned([text], judged, deadline))


def takes_up(theirs: Sequence[str], answer: str, ours: Sequence[str]) -> bool:
    """Whether the answer takes up something that another asker's turns have, and ours do not."""
    return repeats_personal_data("\n".join(turn for turn in theirs if turn not in ours), answer)


def is_small_talk(text: str) -> bool:
    """Whether the text is a greeting or thanks, with nothing else in it."""
    return len(text) < 100 and bool(_SMALL_TALK.fullmatch(text))
