"""Whether the cache pays. A request costs c_lookup + h·q·C_wrong + (1 - h)·c_miss, plus audits."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from semcache_core.rates import Rate, rate
from semcache_core.stats.stats import Figures

_Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class Costs:
    """In any one currency."""

    generation: _Cost
    wrong_answer: _Cost
    lookup: _Cost = 0.0
    audit_rate: Annotated[float, Field(ge=0, le=1)] = 0.02


# Where none are given: in units of one model call.
ASSUMED = Costs(generation=1, wrong_answer=10)


@dataclass(frozen=True)
class Payoff:
    """For one request."""

    saving_if_never_wrong: float  # after lookups and audits
    loss_if_always_wrong: float
    net_saving: float | None  # None until wrong hits have been measured
    break_even: float | None  # the false-hit rate at which nothing is saved
    verdict: Literal["pays", "does not pay", "too little data"]


def payoff(costs: Costs, figures: Figures) -> Payoff:
    """Counts the matches that shadow mode withheld as the hits that they would be."""
    wrong, matched = figures.false_hit_rate, figures.match_rate or 0.0
    if wrong is None and figures.semantic_share == 0:
        wrong = Rate(0, 0, 0, 0, 0)  # an exact hit is no wrong match
    per_hit = costs.generation * (1 - costs.audit_rate * (figures.semantic_share or 0))

    def net(hits: float, wrong_share: float) -> float:
        return hits * (per_hit - wrong_share * costs.wrong_answer) - costs.lookup

    hits = rate(matched * figures.requests, figures.requests) or Rate(0, 0, 1, 0, 0)
    errors = (wrong.low, wrong.high) if wrong else (0.0, 1.0)
    bounds = [net(h, q) for h in (hits.low, hits.high) for q in errors]
    gain, loss = net(matched, 0), matched * costs.wrong_answer
    return Payoff(
        gain,
        loss,
        net(matched, wrong.value) if wrong else None,
        min(1.0, max(0.0, gain / loss)) if loss else None,
        "pays" if min(bounds) > 0 else "does not pay" if max(bounds) < 0 else "too little data",
    )
