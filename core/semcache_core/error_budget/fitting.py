"""Turns evidence into a rule, and keeps both in the store."""

import math
from collections.abc import Sequence

import numpy as np

from semcache_core._runtime.digests import colocated
from semcache_core.error_budget.drift import ALARM
from semcache_core.error_budget.evidence import EVIDENCE_TAGS, Evidence, Label, Step, read_evidence
from semcache_core.error_budget.rule import USUAL_CHANGE, Floats, Rule, logistic
from semcache_core.error_budget.signals import Observation
from semcache_core.rates import Z95
from semcache_core.stores.contract import Record, Store, Write

LEAST_LABELS = 100
_RIDGE, _FLOOR = 0.05, 0.0005
_LOW_RISK, _HALF_LIFE = 0.15, 700  # the labels that calibrate, and how many halve one's weight
_KEPT_SECONDS = 30 * 86400
_CURVE_POINTS = 100


def learn(
    store: Store,
    observations: Sequence[Observation],
    now: float,
    blank: Evidence | None = None,
    invalidation_token: str | None = None,
) -> None:
    """Add to what one learner knows. If two processes do so at once, one's batch is lost."""
    learner = observations[0].learner
    key = colocated(learner, "evidence")
    snapshot = store.read([key])
    if not (evidence := read_evidence(snapshot.bodies.get(key)) or blank):
        return
    evidence.budget = (blank or evidence).budget
    evidence.add(observations)
    evidence.rule = fitted(evidence)
    _extend_curve(evidence)
    notes = [
        (learner, evidence.rule, evidence.tags),
        (key, evidence, evidence.tags | EVIDENCE_TAGS),
    ]
    records = [
        Record(name, "note", note.model_dump_json().encode(), tags, now + _KEPT_SECONDS)
        for name, note, tags in notes
    ]
    store.write(
        [Write(record, invalidation_token or snapshot.invalidation_token) for record in records]
    )


def fitted(evidence: Evidence) -> Rule:
    groups = evidence.groups
    generic = frozenset(name for name, group in groups.items() if group.generic)
    doubts = {name: round(group.doubt, 1) for name, group in groups.items() if group.doubt >= 1}
    rule = Rule(labels=evidence.labelled, generic=generic, doubts=doubts)
    # Agreement on a generic answer proves nothing, and a changed answer is already held back.
    labels = [
        label
        for label in evidence.labels
        if label.group not in generic and doubts.get(label.group, 0) < ALARM
    ]
    if len(labels) < LEAST_LABELS:
        wrong = [label.wrong for label in labels if label.eligible]
        return rule.model_copy(
            update={"trusts_verifier": sum(wrong) <= evidence.budget * len(wrong)}
        )
    # One alarm may be chance. More say that other answers have changed too, unseen as yet.
    changed = max(evidence.alarms - 1, 0) / len({label.group for label in labels[-500:]})
    rule = _calibrated(rule, labels).model_copy(
        update={
            "change": USUAL_CHANGE + changed,
            "audit_rate": min(max(8 / (evidence.checked + 30), changed), 0.5),
        }
    )
    if not (eligible := [match for match in evidence.matches if match.eligible]):
        return rule
    risks = rule.risk([m.signals for m in eligible], [m.group for m in eligible])
    quantiles = np.quantile(risks, np.arange(0.005, 1, 0.01), method="nearest").round(5)
    return rule.model_copy(update={"risks": tuple(quantiles.tolist())})


def _calibrated(rule: Rule, labels: Sequence[Label]) -> Rule:
    """Fit the risk, then compare it with the errors lately found among the safer matches."""
    signals = np.array([label.signals for label in labels])
    wrong = np.array([label.wrong for label in labels], float)
    weights, covariance = _regression(signals, wrong)
    rule = rule.model_copy(
        update={
            "weights": tuple(weights.tolist()),
            "covariance": tuple(map(tuple, covariance.tolist())),
            "floor": _FLOOR + 0.5 / len(labels),
        }
    )
    predicted = rule.predicted(signals)
    counted = (predicted < _LOW_RISK) * 0.5 ** (np.arange(len(labels))[::-1] / _HALF_LIFE)
    found, expected = wrong @ counted + 1, predicted @ counted + 0.5
    low, best, high, caution = (
        max(math.sqrt(found) + z / 2, 0) ** 2 / expected for z in (-Z95, 0, Z95, 1)
    )  # the root of a Poisson count has a deviation of one half
    return rule.model_copy(update={"calibration": (low, best, high), "caution": max(caution, 1)})


def _regression(signals: Floats, wrong: Floats) -> tuple[Floats, Floats]:
    """Logistic, by Newton's method: the weights and their covariance."""
    weights = np.zeros(signals.shape[1])
    for _ in range(12):
        p = logistic(signals @ weights)
        curvature = (signals.T * p * (1 - p)) @ signals + _RIDGE * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, signals.T @ (p - wrong) + _RIDGE * weights)
    return weights, np.linalg.inv(curvature).astype(float)


def _extend_curve(evidence: Evidence) -> None:
    rule, curve = evidence.rule, evidence.curve
    if rule.risks and (not curve or rule.labels >= curve[-1].labels * (1 + 2 / _CURVE_POINTS)):
        eligible = np.mean([match.eligible for match in evidence.matches])
        served = eligible * len(rule.affordable(evidence.budget)) / len(rule.risks)
        curve.append(Step(rule.labels, float(served), rule.estimate(evidence.budget).error))
        evidence.curve = curve[::2] if len(curve) > 2 * _CURVE_POINTS else curve
