"""Picks, from the nearest entries, one that asks the same thing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from semcache_core._runtime import vectors
from semcache_core._runtime.digests import digest
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import Deadline
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.guards import veto
from semcache_core.matching.verifiers import Verifier
from semcache_core.matching.wording import standardised, without_introduction
from semcache_core.types import Candidate

CANDIDATES = 5
_VERIFICATIONS = 2
_UNSURE = 0.1  # from this confidence up to the bar, a refusal may be escalated
_ESCALATION_SECONDS = 5.0  # for a plain function; an LLMJudge has its own timeout
NEAR, VERIFIED = "within the near distance", "verified as the same question"
ESCALATED, WITHIN_BUDGET = f"{VERIFIED} on escalation", "within the error budget"
MATCHES = (NEAR, VERIFIED, ESCALATED, WITHIN_BUDGET)
_TOO_FAR = "no stored question is near enough"
_DIFFER = "the questions differ in {}".format
REVERSALS = tuple(map(_DIFFER, ("opposite words", "who does what to whom")))


@dataclass(frozen=True)
class Matcher:
    embedder: Embedder
    verifier: Verifier
    near: float
    far: float
    confidence: float
    escalation: Verifier | None = None

    @cached_property
    def name(self) -> str:
        models = [m.name for m in (self.embedder, self.verifier, self.escalation) if m]
        return digest(*models, self.near, self.far, self.confidence)

    def compare(
        self,
        question: str,
        nearest: Sequence[tuple[str, float]],
        deadline: Deadline,
        *,
        first_only: bool = False,
    ) -> Steps[list[Candidate]]:
        """Give a verdict on each (question, distance) in turn. A match, if any, is the last."""
        candidates: list[Candidate] = []
        verifications = 0
        if self.verifier.timeout:
            deadline = Deadline(self.verifier.timeout)
        for stored, distance in nearest:
            asked, score = without_introduction(question, stored), None
            measured = self.verifier.embedder is self.embedder and asked == question
            known = distance if measured else None
            if distance > self.far and len(candidates) < _VERIFICATIONS:
                distance = min(distance, (yield from self._respelled(stored, asked, deadline)))
            if distance > self.far:
                verdict = _TOO_FAR
            elif difference := veto(stored, asked):
                verdict = _DIFFER(difference)
            elif distance < self.near:
                verdict = NEAR
            else:
                verifications += 1
                verify = partial(self.verifier.confidence, stored, asked, known)
                score = yield from deadline.spend(self.verifier.pool, verify)
                same = score >= self.confidence
                verdict = VERIFIED if same else "the verifier found the questions different"
            candidates.append(Candidate(stored, distance, verdict, score))
            if verdict in MATCHES or verifications == (1 if first_only else _VERIFICATIONS):
                break
        while [candidate.verdict for candidate in candidates[-2:]] == [_TOO_FAR] * 2:
            candidates.pop()
        return candidates

    def _respelled(self, stored: str, question: str, deadline: Deadline) -> Steps[float]:
        """The distance without typing errors, one of which can carry a question far away."""
        written = standardised(stored), standardised(question)
        if not self.verifier.as_meant or (meant := self.verifier.as_meant(*written)) == written:
            return math.inf
        ours = yield from self.embedder.embed(meant[0], deadline)
        theirs = yield from self.embedder.embed(meant[1], deadline)
        return max(vectors.distance(ours, theirs), self.near)  # a guess is always verified

    def unsure_of(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """The one candidate that is worth escalating, where nothing has matched."""
        if not (self.escalation and candidates) or candidates[-1].verdict in MATCHES:
            return None
        best = max(candidates, key=lambda candidate: candidate.confidence or 0)
        return best if (best.confidence or 0) >= _UNSURE else None

    def escalate(self, stored: str, question: str) -> Steps[bool]:
        """Ask the user's model, in time that is not taken from the rest of the lookup."""
        assert self.escalation
        deadline = Deadline(self.escalation.timeout or _ESCALATION_SECONDS)
        ask = partial(self.escalation.confidence, stored, question)
        return (yield from deadline.spend(self.escalation.pool, ask)) >= self.confidence


def settled(candidates: list[Candidate], unsure: Candidate, *, same: bool) -> list[Candidate]:
    """The candidates, with the escalation's verdict. An error budget cannot overturn a no."""
    place = candidates.index(unsure)
    if same:
        return [*candidates[:place], replace(unsure, verdict=ESCALATED)]
    refused = replace(unsure, verdict="the questions were found different on escalation")
    return [*candidates[:place], replace(refused, confidence=0.0), *candidates[place + 1 :]]
