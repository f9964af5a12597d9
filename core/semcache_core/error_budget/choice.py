"""Decides, under an error budget, on the match that the guards and the verifier have left."""

from collections.abc import Sequence
from dataclasses import replace

from semcache_core.error_budget.rule import Rule
from semcache_core.error_budget.signals import Observation, margin, signals_of
from semcache_core.matching.matcher import MATCHES, REVERSALS, WITHIN_BUDGET
from semcache_core.types import Candidate

_CORROBORATION = 3  # questions with one answer, before their like is served below the usual bar
_LEAST_CONFIDENCE = 0.05
_UNCONTESTED = 0.05
_TOO_RISKY = "too risky for the error budget"


def choose(
    learner: str,
    rule: Rule,
    budget: float,
    judged: Sequence[Candidate],
    distances: Sequence[float],
    groups: Sequence[str],
) -> tuple[Candidate, Observation]:
    """The verdict on the last candidate. The nearer ones were vetoed."""
    offered, place = judged[-1], len(judged) - 1
    group = groups[place]
    agree = [i == place or other == group not in rule.generic for i, other in enumerate(groups)]
    confidence = 1.0 if offered.confidence is None else offered.confidence
    verified = offered.verdict in MATCHES
    corroborated = (
        sum(agree) >= _CORROBORATION
        and confidence >= _LEAST_CONFIDENCE
        and not any(candidate.verdict in REVERSALS for candidate in judged)
    )
    signals = signals_of(distances, agree, place, confidence)
    uncontested = verified and margin(distances, agree, place) >= _UNCONTESTED
    eligible = verified or corroborated if rule.weights else uncontested
    seen = Observation(learner=learner, signals=signals, group=group, eligible=eligible)
    if not rule.weights:
        if verified and not (uncontested and rule.trusts_verifier):
            why = _TOO_RISKY if uncontested else "a different answer is nearly as near"
            return replace(offered, verdict=why), seen
        return offered, seen
    risk = float(rule.risk([signals], [group])[0])
    verdict = WITHIN_BUDGET if risk <= rule.limit(budget) else _TOO_RISKY
    return replace(offered, verdict=verdict if seen.eligible else offered.verdict, risk=risk), seen
