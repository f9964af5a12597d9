"""Learns from traffic which matches stay inside an error budget, behind `decide` and `observe`."""

from collections.abc import Callable, Sequence

from semcache_core._runtime.steps import Steps
from semcache_core.error_budget.learner import Learner, Outcome
from semcache_core.error_budget.rule import NEIGHBOURS, Case, Decision, choose, group_key, read_rule
from semcache_core.matching.matcher import MATCHES
from semcache_core.options import Options
from semcache_core.stores.contract import Snapshot, Store
from semcache_core.types import Candidate

__all__ = ["NEIGHBOURS", "Case", "Decision", "ErrorBudget", "Outcome"]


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

    def observe(self, outcome: Outcome) -> None:
        """Learn, in the background, from a decision and the fresh answer that followed it."""
        if outcome.fresh or (outcome.decision and outcome.decision.seen):
            self._learner.take(outcome)

    def flush(self) -> None:
        self._learner.flush()
