"""What a request needs of all that was learned: the risk of a match, and how much is allowed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from semcache_core._runtime.digests import colocated
from semcache_core.matching.matcher import MATCHES, REVERSALS, WITHIN_BUDGET
from semcache_core.matching.models.files import JUDGE_TUNING, fingerprint
from semcache_core.scope import Names, shard_key
from semcache_core.types import Candidate, Estimate

Floats = NDArray[np.float64]
USUAL_CHANGE = 0.0005  # the odds that an answer has changed, when nothing says so
WRONG_IF_CHANGED = 0.5
_WORST = 6  # budgets: safe matches pay for riskier ones, but not for any
NEIGHBOURS = 16
_WIDEST_MARGIN, _VOTING_DISTANCE = 0.3, 0.05
_CORROBORATION = 3  # questions with one answer, before their like is served below the usual bar
_LEAST_CONFIDENCE = 0.05
_UNCONTESTED = 0.05
_TOO_RISKY = "too risky for the error budget"


class Observation(BaseModel, frozen=True):
    learner: str  # the key of the rule that learns from it
    signals: tuple[float, ...]
    group: str  # of the answer on offer
    eligible: bool  # whether only its risk could keep it from being served
    wrong: bool | None = None  # None until a fresh answer or a person says
    fresh_group: str | None = None
    apart: float | None = None  # how far it is from other questions that got the fresh answer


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
    def offered(self) -> str:
        """The answer of the candidate that got past the guards."""
        return self.neighbours[len(self.candidates) - 1] if self.seen else ""

    @property
    def observation(self) -> str | None:
        """What the learner needs, should a person rule on this match."""
        return self.seen.model_dump_json() if self.seen else None


class Rule(BaseModel, frozen=True):
    labels: int = 0
    weights: tuple[float, ...] = ()  # none until there are enough labels
    trusts_verifier: bool = True  # until then
    covariance: tuple[tuple[float, ...], ...] = ()  # of the weights
    floor: float = 0  # no match is safer than this
    # Errors found for each one that was predicted: the low end, the best guess and the high end.
    calibration: tuple[float, float, float] = (1, 1, 1)
    caution: float = 1  # the same, on the high side; matches are served by this
    change: float = USUAL_CHANGE
    doubts: dict[str, float] = {}  # for a group: the log of the odds ratio that it has changed
    generic: frozenset[str] = frozenset()
    risks: tuple[float, ...] = ()  # quantiles, of recent eligible matches
    audit_rate: float = 0.3

    def predicted(self, signals: ArrayLike) -> Floats:
        """The chance of a wrong answer, if none has changed."""
        x = np.asarray(signals)
        # MacKay's correction: nearer to even odds, the less the labels say about such a match.
        unsure = np.sqrt(1 + math.pi / 8 * ((x @ self.covariance) * x).sum(axis=-1))
        return np.asarray(logistic(x @ self.weights / unsure) + self.floor)

    def risk(self, signals: ArrayLike, groups: Sequence[str]) -> Floats:
        doubts = np.array([self.doubts.get(group, 0) for group in groups])
        changed = logistic(math.log(self.change) + doubts)
        return np.minimum(self.caution * self.predicted(signals) + WRONG_IF_CHANGED * changed, 1)

    def affordable(self, budget: float) -> tuple[float, ...]:
        """The safest of the recent risks, as many as have a mean inside the budget."""
        means = np.cumsum(self.risks) / np.arange(1, len(self.risks) + 1)
        inside = (means <= budget) & (np.array(self.risks) <= _WORST * budget)
        return self.risks[: int(inside.sum())]

    def limit(self, budget: float) -> float:
        return max((budget, *self.affordable(budget)[-1:]))

    def estimate(self, budget: float) -> Estimate:
        if not (served := self.affordable(budget)):
            return Estimate(budget, self.labels)
        mean = sum(served) / len(served) / self.caution
        low, error, high = (min(mean * factor, 1) for factor in self.calibration)
        return Estimate(budget, self.labels, error, low, high)


def logistic(x: ArrayLike) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(np.asarray(x) / 2))


def read_rule(body: bytes | None) -> Rule:
    try:
        return Rule.model_validate_json(body or b"{}")
    except ValueError:
        return Rule()


def group_key(learner: str, answer: str) -> str:
    """Where an answer's group is noted. An answer without a note is a group of this name."""
    return colocated(learner, "group", answer.split())


def choose(
    learner: str,
    rule: Rule,
    budget: float,
    candidates: Sequence[Candidate],
    distances: Sequence[float],
    groups: Sequence[str],
) -> tuple[Candidate, Observation]:
    """The verdict on the last candidate. The nearer ones were vetoed."""
    offered, place = candidates[-1], len(candidates) - 1
    group = groups[place]
    agree = [i == place or other == group not in rule.generic for i, other in enumerate(groups)]
    confidence = 1.0 if offered.confidence is None else offered.confidence
    verified = offered.verdict in MATCHES
    corroborated = (
        sum(agree) >= _CORROBORATION
        and confidence >= _LEAST_CONFIDENCE
        and not any(candidate.verdict in REVERSALS for candidate in candidates)
    )
    signals = _signals(distances, agree, place, confidence)
    uncontested = verified and _margin(distances, agree, place) >= _UNCONTESTED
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


def _margin(distances: Sequence[float], agree: Sequence[bool], offered: int) -> float:
    """How much further the nearest different answer is."""
    # With fewer neighbours than were asked for, there are no more to be found.
    beyond = distances[-1] + (0.03 if len(distances) == NEIGHBOURS else _WIDEST_MARGIN)
    rival = next((d for d, same in zip(distances, agree, strict=True) if not same), beyond)
    return min(rival - distances[offered], _WIDEST_MARGIN)


def _signals(
    distances: Sequence[float], agree: Sequence[bool], offered: int, confidence: float
) -> tuple[float, ...]:
    """Of neighbours, nearest first, with whether each agrees with the one on offer.

    All are scaled to vary by about 1, since the fit holds their weights back alike.
    """
    votes = np.exp((distances[0] - np.array(distances)) / _VOTING_DISTANCE)
    backing, sure = votes @ agree, min(max(confidence, 0.01), 0.99)
    values = (
        1,
        5 * distances[offered],
        10 * _margin(distances, agree, offered),
        sum(agree[:3]) / 3,
        sum(agree[:10]) / 10,
        np.log(backing / (votes.sum() - backing + 0.02)) / 3,
        np.log(sure / (1 - sure)) / 3,
    )
    return tuple(round(float(value), 3) for value in values)
