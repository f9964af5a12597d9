"""All that one learner has seen, and the rule that is fitted to it. It holds no text."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from semcache_core._runtime.digests import colocated
from semcache_core.error_budget.rule import (
    USUAL_CHANGE,
    WRONG_IF_CHANGED,
    Floats,
    Observation,
    Rule,
    logistic,
)
from semcache_core.freshness import tags
from semcache_core.stores.contract import Record, Store, Write
from semcache_core.types import Z95, Estimate

_LABELS, _MATCHES, _GROUPS = 3000, 500, 2000
_ALARM_HALF_LIFE = 250  # labels
_EVIDENCE_TAGS = tags({"semcache": "evidence"})
_ALARM, _MOST_DOUBT = 6, 12
_PROVEN, _SOME_DOUBT, _UNPROVEN = 3, 1, 5
_NEW_IF_CHANGED = 0.5
_NEW, _YOUNG = 3, 10  # times given
_USUAL_SPREAD, _GENERIC_SPREAD, _PRIOR_QUESTIONS = 0.5, 0.64, 2
_LEAST_LABELS = 100
_RIDGE, _FLOOR = 0.05, 0.0005
_LOW_RISK, _HALF_LIFE = 0.15, 700  # the labels that calibrate, and how many halve one's weight
_EARLY_MARGIN, _EARLY_LABELS = 2.0, 1200  # in deviations, and how many labels halve it
_KEPT_SECONDS = 30 * 86400
_CURVE_POINTS = 100
_MOST_LISTED = 200


class Group(BaseModel):
    """Answers that say the same."""

    given: int = 0  # times, by the model
    spread: float = _USUAL_SPREAD  # the mean distance between the questions that got it
    doubt: float = 0
    alarmed: bool = False
    credit: float = 0  # the log odds that it is reliable, until it has proved so

    @property
    def new(self) -> bool:
        return self.given < _NEW

    @property
    def generic(self) -> bool:
        """Given to questions that have little in common, as "please contact support" is."""
        return self.spread > _GENERIC_SPREAD

    @property
    def proven(self) -> bool:
        return self.credit >= _PROVEN

    @property
    def suspicion(self) -> float:
        """Few reliable answers change, but many an answer varies from draw to draw all along."""
        return self.doubt + _UNPROVEN * (not self.proven and self.doubt >= _SOME_DOUBT)

    def was_given(self, apart: float | None) -> None:
        self.given += 1
        if apart is not None:
            self.spread += (apart - self.spread) / min(self.given + _PRIOR_QUESTIONS - 1, 50)

    def took_over_from(self, offered: "Group | None") -> None:
        """A young answer in the place of a changed one may be right for only a part of it."""
        if offered and offered.doubt >= _ALARM and self.given < _YOUNG:
            self.doubt, self.alarmed = max(self.doubt, offered.doubt), True

    def was_offered(self, predicted: float, *, wrong: bool, new: bool, usually_new: float) -> bool:
        """Add a label to a CUSUM test for a change. Returns whether that sets off the alarm.

        A wrong answer says more the less it was expected, and most if the right one is new.
        """
        if_changed = max(predicted, WRONG_IF_CHANGED)
        ratio = if_changed / predicted if wrong else (1 - if_changed) / (1 - predicted)
        if wrong and new:
            ratio *= max(_NEW_IF_CHANGED / usually_new, 1)
        self.doubt = min(max(self.doubt + math.log(ratio), 0), _MOST_DOUBT)
        if not self.proven:
            self.credit -= math.log(ratio)
        # One that was never reliable has not changed, so it says nothing of the other answers.
        first = self.doubt >= _ALARM and self.proven and not self.alarmed
        self.alarmed |= first
        return first


class Label(NamedTuple):
    signals: tuple[float, ...]
    group: str
    wrong: bool
    new: bool  # the fresh answer had hardly been seen
    eligible: bool


class Match(NamedTuple):
    signals: tuple[float, ...]
    group: str
    eligible: bool


class Step(NamedTuple):
    """A point of the learning curve."""

    labels: int
    served: float  # the share of near matches
    error: float | None


class Evidence(BaseModel):
    tenant: str | None
    intent: str
    model: str | None
    tags: frozenset[str]
    budget: float
    rule: Rule = Rule()
    labels: list[Label] = []
    matches: list[Match] = []  # the latest, served or not
    groups: dict[str, Group] = {}
    labelled: int = 0
    checked: int = 0  # labels of matches that were inside the budget
    alarms: float = 0  # recent ones
    curve: list[Step] = []
    judge: int = 1  # its version

    def misled(self) -> bool:
        """The first judge took most second draws of a model for different answers.

        It erred only towards caution, so its labels are kept wherever they let the cache serve.
        """
        wrong = [label.wrong for label in self.labels if label.eligible]
        return self.judge == 1 and sum(wrong) > len(wrong) / 3

    def add(self, observations: Sequence[Observation]) -> None:
        errors = [label.new for label in self.labels[-1000:] if label.wrong]
        usually_new = (sum(errors) + 2) / (len(errors) + 20)
        for seen in observations:
            by_a_person = seen.wrong is not None and not seen.fresh_group
            if seen.signals and not by_a_person:
                self.matches.append(Match(seen.signals, seen.group, seen.eligible))
            fresh = self._group(seen.fresh_group) if seen.fresh_group else None
            if seen.signals and seen.wrong is not None:
                new = bool(fresh and fresh.new)
                label = Label(seen.signals, seen.group, seen.wrong, new, seen.eligible)
                self._add_label(label, usually_new)
            if fresh:
                fresh.took_over_from(self.groups.get(seen.group))
                fresh.was_given(seen.apart)
        self.labels, self.matches = self.labels[-_LABELS:], self.matches[-_MATCHES:]
        self.groups = dict(list(self.groups.items())[-_GROUPS:])

    def _add_label(self, label: Label, usually_new: float) -> None:
        self.labels.append(label)
        self.labelled += 1
        self.alarms *= 0.5 ** (1 / _ALARM_HALF_LIFE)
        if self.rule.weights:
            predicted = min(float(self.rule.predicted(label.signals)), 0.99)
            self.checked += predicted <= self.rule.limit(self.budget)
            self.alarms += self._group(label.group).was_offered(
                predicted, wrong=label.wrong, new=label.new, usually_new=usually_new
            )

    def _group(self, name: str) -> Group:
        self.groups[name] = self.groups.pop(name, Group())  # the latest used come last
        return self.groups[name]


def _read_evidence(body: bytes | None) -> Evidence | None:
    with suppress(ValueError):
        return Evidence.model_validate_json(body or b"")
    return None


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
    if not (evidence := _read_evidence(snapshot.bodies.get(key)) or blank):
        return
    if blank:
        evidence = blank if evidence.misled() else evidence
        evidence.budget, evidence.judge = blank.budget, blank.judge
    evidence.add(observations)
    evidence.rule = _fitted(evidence)
    _extend_curve(evidence)
    notes = [
        (learner, evidence.rule, evidence.tags),
        (key, evidence, evidence.tags | _EVIDENCE_TAGS),
    ]
    records = [
        Record(name, "note", note.model_dump_json().encode(), tags, now + _KEPT_SECONDS)
        for name, note, tags in notes
    ]
    store.write(
        [Write(record, invalidation_token or snapshot.invalidation_token) for record in records]
    )


def _fitted(evidence: Evidence) -> Rule:
    groups = evidence.groups
    generic = frozenset(name for name, group in groups.items() if group.generic)
    doubts = {name: round(group.suspicion, 1) for name, group in groups.items() if group.doubt >= 1}
    rule = Rule(labels=evidence.labelled, generic=generic, doubts=doubts)
    # Agreement on a generic answer proves nothing, and a changed answer is already held back.
    labels = [
        label
        for label in evidence.labels
        if label.group not in generic and doubts.get(label.group, 0) < _ALARM
    ]
    if len(labels) < _LEAST_LABELS:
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
    # With few labels there have been few hits too, and two or three errors overrun a budget.
    margin = 1 + _EARLY_MARGIN * 0.5 ** (rule.labels / _EARLY_LABELS)
    low, best, high, caution = (
        max(math.sqrt(found) + z / 2, 0) ** 2 / expected for z in (-Z95, 0, Z95, margin)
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


@dataclass(frozen=True)
class Progress:
    tenant: str | None
    intent: str
    model: str | None
    estimate: Estimate
    changed_answers: int
    generic_answers: int
    curve: list[Step]


def progress(store: Store) -> list[Progress]:
    """Those with the most labels first."""
    found = [
        Progress(
            e.tenant,
            e.intent,
            e.model,
            e.rule.estimate(e.budget),
            sum(doubt >= _ALARM for doubt in e.rule.doubts.values()),
            len(e.rule.generic),
            e.curve,
        )
        for record in islice(store.scan("note", _EVIDENCE_TAGS), _MOST_LISTED)
        if (e := _read_evidence(record.body))
    ]
    return sorted(found, key=lambda one: -one.estimate.labels)
