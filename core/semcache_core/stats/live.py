"""Live statistics, with the cost model and the worst matches."""

from collections.abc import Sequence
from dataclasses import dataclass

from semcache_core.state.samples import Sample
from semcache_core.stats.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.stats.stats import Stats

WORST = 20


@dataclass(frozen=True, repr=False)
class LiveReport(Stats):
    costs: Costs
    payoff: Payoff
    payoff_by_intent: dict[str, Payoff]
    worst: list[Sample]
    disabled: list[str]


def live_report(
    stats: Stats, costs: Costs | None, samples: Sequence[Sample], disabled: list[str]
) -> LiveReport:
    costs = costs or ASSUMED
    worst: dict[str, Sample] = {}
    for sample in samples:
        worst.setdefault(sample.match, sample)
    return LiveReport(
        **vars(stats),
        costs=costs,
        payoff=payoff(costs, stats),
        payoff_by_intent={name: payoff(costs, f) for name, f in stats.by["intent"].items()},
        worst=list(worst.values())[:WORST],
        disabled=disabled,
    )
