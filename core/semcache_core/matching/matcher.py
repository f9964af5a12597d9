"""Picks, from the nearest entries, one that asks the same thing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.digests import digest
from semcache_core._runtime.steps import Steps
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.guards import veto
from semcache_core.matching.verifiers import Verifier
from semcache_core.types import Candidate

CANDIDATES = 5
_VERIFICATIONS = 2
NEAR, VERIFIED = "within the near distance", "verified as the same question"
WITHIN_BUDGET = "within the error budget"
MATCHES = (NEAR, VERIFIED, WITHIN_BUDGET)
_DIFFER = "the questions differ in {}".format
REVERSALS = tuple(map(_DIFFER, ("opposite words", "who does what to whom")))


@dataclass(frozen=True)
class Matcher:
    embedder: Embedder
    verifier: Verifier
    near: float
    far: float
    confidence: float

    @cached_property
    def name(self) -> str:
        return digest(self.embedder.name, self.verifier.name, self.near, self.far, self.confidence)

    def judge(
        self,
        question: str,
        nearest: Sequence[tuple[str, float]],
        deadline: Deadline,
        *,
        first_only: bool = False,
    ) -> Steps[list[Candidate]]:
        """Give a verdict on each (question, distance) in turn. A match, if any, is the last."""
        judged: list[Candidate] = []
        verifications = 0
        if self.verifier.timeout:
            deadline = Deadline(self.verifier.timeout)
        for stored, distance in nearest:
            if distance > self.far:
                return [*judged, Candidate(stored, distance, "no stored question is near enough")]
            score = None
            if difference := veto(stored, question):
                verdict = _DIFFER(difference)
            elif distance < self.near:
                verdict = NEAR
            else:
                verifications += 1
                verify = partial(self.verifier.confidence, stored, question)
                score = yield from deadline.spend(self.verifier.pool, verify)
                same = score >= self.confidence
                verdict = VERIFIED if same else "the verifier found the questions different"
            judged.append(Candidate(stored, distance, verdict, score))
            if verdict in MATCHES or verifications == (1 if first_only else _VERIFICATIONS):
                break
        return judged
