"""What a request needs of all that was learned: the risk of a match, and how much is allowed."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from semcache_core._runtime.digests import colocated
from semcache_core.types import Estimate

Floats = NDArray[np.float64]
USUAL_CHANGE = 0.0005  # the odds that an answer has changed, when nothing says so
WRONG_IF_CHANGED = 0.5
_WORST = 6  # budgets: safe matches pay for riskier ones, but not for any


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
