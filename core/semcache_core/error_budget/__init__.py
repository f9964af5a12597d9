"""Learns from traffic which matches stay inside an error budget, behind `decide` and `observe`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from semcache_core._runtime.digests import colocated
from semcache_core._runtime.steps import Steps
from semcache_core.error_budget.choice import choose
from semcache_core.error_budget.evidence import Evidence
from semcache_core.error_budget.learner import Learner, Lesson
from semcache_core.error_budget.rule import group_key, read_rule
from semcache_core.error_budget.signals import NEIGHBOURS, Observation
from semcache_core.freshness import tags
from semcache_core.matching.matcher import MATCHES
from semcache_core.matching.models.files import JUDGE_TUNING, fingerprint
from semcache_core.matching.wording import trim
from semcache_core.options import Options
from semcache_core.scope import Names, partitioning, shard_key
from semcache_core.stores.contract import Snapshot, Store, Write
from semcache_core.types import Candidate, Estimate

__all__ = ["NEIGHBOURS", "Case", "Decision", "ErrorBudget"]


@dataclass(frozen=True)
class Case:
    """One request under an error budget."""

    budget: float
    names: Names
    intent: str
    model: str | None
    matcher: str
    question: str
    invalidation_token: str

    @property
    def learner(self) -> str:
        """Each scope's names, intent and set of models learns apart."""
        models = self.matcher, fingerprint(JUDGE_TUNING), self.model
        return colocated(shard_key(self.names), "rule", self.intent, models)


@dataclass(frozen=True)
class Decision:
    candidates: Sequence[Candidate]  # the last has the error budget's verdict
    estimate: Estimate
    audit_rate: float
    neighbours: Sequence[str]  # their answers
    seen: Observation | None = None  # None if no entry got past the guards

    @property
    def observation(self) -> str | None:
        """What the learner needs, should a person rule on this match."""
        return self.seen.model_dump_json() if self.seen else None


class ErrorBudget:
    def __init__(self, store: Store, options: Options) -> None:
        self._learner = Learner(store, options)

    def decide(
        self,
        case: Case,
        candidates: Sequence[Candidate],
        nearest: Sequence[tuple[str, float]],
        read: Callable[[Sequence[str]], Steps[Snapshot]],
    ) -> Steps[Decision]:
        """Have the last word on the candidate that got past the guards.

        `nearest` has each neighbour's answer and distance.
        """
        learner, answers = case.learner, [answer for answer, _ in nearest]
        keys = [group_key(learner, answer) for answer in answers]
        notes = (yield from read([learner, *keys])).bodies
        rule, last = read_rule(notes.get(learner)), candidates[-1] if candidates else None
        estimate = rule.estimate(case.budget)
        if not last or (last.confidence is None and last.verdict not in MATCHES):
            return Decision(candidates, estimate, rule.audit_rate, answers)
        groups = [notes.get(key, key.encode()).decode() for key in keys]
        distances = [distance for _, distance in nearest]
        verdict, seen = choose(learner, rule, case.budget, candidates, distances, groups)
        return Decision([*candidates[:-1], verdict], estimate, rule.audit_rate, answers, seen)

    def observe(
        self,
        case: Case,
        decision: Decision | None,
        fresh: str = "",
        stored: Write | None = None,
        *,
        audited: bool = False,
        wrong: bool | None = None,
    ) -> None:
        """Learn, in the background, from a decision and the fresh answer that followed it."""
        if not (fresh or (decision and decision.seen)):
            return
        tenant = case.names.get("tenant")
        blank = Evidence(
            tenant=None if tenant is None else str(tenant),
            intent=case.intent,
            model=case.model,
            tags=tags({**partitioning(case.names), "intent": case.intent}),
            budget=case.budget,
        )
        lesson = Lesson(case.learner, blank, trim(case.question), case.invalidation_token)
        lesson.fresh, lesson.stored, lesson.audited, lesson.wrong = fresh, stored, audited, wrong
        if decision:
            lesson.neighbours, lesson.seen = list(decision.neighbours), decision.seen
            lesson.offered = lesson.neighbours[len(decision.candidates) - 1] if lesson.seen else ""
        self._learner.take(lesson)

    def flush(self) -> None:
        self._learner.flush()
