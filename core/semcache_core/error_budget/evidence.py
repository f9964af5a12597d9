"""All that one learner has seen, as it is kept in the store. It holds no text."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from semcache_core.error_budget.drift import Group
from semcache_core.error_budget.rule import Rule
from semcache_core.error_budget.signals import Observation
from semcache_core.freshness import tags

_LABELS, _MATCHES, _GROUPS = 3000, 500, 2000
_ALARM_HALF_LIFE = 250  # labels
EVIDENCE_TAGS = tags({"semcache": "evidence"})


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


def read_evidence(body: bytes | None) -> Evidence | None:
    with suppress(ValueError):
        return Evidence.model_validate_json(body or b"")
    return None
