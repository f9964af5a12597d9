"""What each learner has come to, for `stats` and the report."""

from dataclasses import dataclass
from itertools import islice

from semcache_core.error_budget.drift import ALARM
from semcache_core.error_budget.evidence import EVIDENCE_TAGS, Step, read_evidence
from semcache_core.stores.contract import Store
from semcache_core.types import Estimate

_MOST_LISTED = 200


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
            sum(doubt >= ALARM for doubt in e.rule.doubts.values()),
            len(e.rule.generic),
            e.curve,
        )
        for record in islice(store.scan("note", EVIDENCE_TAGS), _MOST_LISTED)
        if (e := read_evidence(record.body))
    ]
    return sorted(found, key=lambda one: -one.estimate.labels)
