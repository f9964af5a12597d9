"""What the fleet's counts come to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from semcache_core.display import Displayed
from semcache_core.error_budget.progress import Progress
from semcache_core.rates import Z95, Rate, rate
from semcache_core.stats.savings import Saving
from semcache_core.stats.tally import Counts

DIMENSIONS = ("intent", "language", "tenant", "age", "distance")
TIERS = ("exact", "semantic", "prefix")


@dataclass(frozen=True)
class Figures:
    """For all requests, or for one slice. A rate is None until it has been measured."""

    requests: int
    exact: int
    semantic: int
    misses: int
    bypasses: int
    hit_rate: float | None
    match_rate: float | None  # with the hits that shadow mode and audits withheld
    semantic_share: float | None  # of the matches
    false_hit_rate: Rate | None  # wrong answers per hit
    audits: dict[str, int]  # of semantic matches: right, wrong, cannot_tell, skipped
    exact_disagreement: Rate | None  # in shadow mode: how often the model differs from itself
    reported: int  # by the application, as bad
    rephrased: int  # hits that the same person asked again in other words


@dataclass(frozen=True)
class Mean:
    value: float
    low: float | None
    high: float | None
    of: int


@dataclass(frozen=True)
class Arm(Figures):
    seconds: Mean | None  # for a request, the model included
    outcomes: dict[str, Mean]


@dataclass(frozen=True, repr=False)
class Stats(Displayed, Figures):
    by: dict[str, dict[str, Figures]]  # intent, language, tenant, age, distance
    arms: dict[str, Arm]  # in shadow mode: control, cached
    reasons: dict[str, int]  # of misses and bypasses, the most frequent first
    not_stored: dict[str, int]
    alerts: dict[str, int]
    saved: dict[str, Saving]  # by tier: exact, semantic and prefix
    seconds_saved: float
    learning: list[Progress]  # under an error budget: for each tenant and intent
    entries: int | None  # None if the store cannot be reached


def summarise(counts: Counts, entries: int | None, learning: list[Progress]) -> Stats:
    def under(dimension: str) -> dict[str, dict[str, float]]:
        return {value: metrics for (d, value), metrics in sorted(counts.items()) if d == dimension}

    def ranked(dimension: str) -> dict[str, int]:
        totals = {value: int(metrics["count"]) for value, metrics in under(dimension).items()}
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    arms = {
        arm: Arm(
            **vars(figures_of(metrics)),
            seconds=_mean(counts["seconds", arm]),
            outcomes={
                name: m for name, sums in under(f"outcome:{arm}").items() if (m := _mean(sums))
            },
        )
        for arm, metrics in under("arm").items()
    }
    return Stats(
        **vars(figures_of(counts["all", ""])),
        by={d: {value: figures_of(m) for value, m in under(d).items()} for d in DIMENSIONS},
        arms=arms,
        reasons=ranked("reason"),
        not_stored=ranked("not_stored"),
        alerts=ranked("alert"),
        saved={tier: _saving(counts["saved", tier]) for tier in TIERS},
        seconds_saved=counts["all", ""]["seconds_saved"],
        learning=learning,
        entries=entries,
    )


def figures_of(metrics: Mapping[str, float]) -> Figures:
    def n(*names: str) -> int:
        return int(sum(metrics.get(name, 0) for name in names))

    requests = n("exact", "semantic", "miss", "bypass")
    semantic = n("semantic", "withheld_semantic")
    matches = semantic + n("exact", "withheld_exact")
    wrong = rate(n("wrong"), n("wrong", "right"))
    return Figures(
        requests=requests,
        exact=n("exact"),
        semantic=n("semantic"),
        misses=n("miss"),
        bypasses=n("bypass"),
        hit_rate=n("exact", "semantic") / requests if requests else None,
        match_rate=matches / requests if requests else None,
        semantic_share=semantic / matches if matches else None,
        # Only semantic hits are audited, since an exact hit cannot be a wrong match.
        false_hit_rate=wrong.scaled(semantic / matches) if wrong and matches else None,
        audits={name: n(name) for name in ("right", "wrong", "cannot_tell", "skipped")},
        exact_disagreement=rate(n("exact_wrong"), n("exact_wrong", "exact_right")),
        reported=n("reported"),
        rephrased=n("rephrased"),
    )


def _mean(sums: Mapping[str, float]) -> Mean | None:
    if not (count := int(sums.get("count", 0))):
        return None
    mean = sums["sum"] / count
    if count == 1:
        return Mean(mean, None, None, 1)
    half = Z95 * math.sqrt(max(0.0, sums["squares"] / count - mean**2) / (count - 1))
    return Mean(mean, mean - half, mean + half, count)


def _saving(metrics: Mapping[str, float]) -> Saving:
    counted_by = {k: int(n) for k, n in metrics.items() if k not in ("cost", "priced") and n}
    return Saving(
        sum(counted_by.values()),
        metrics.get("cost", 0) if metrics.get("priced") else None,
        counted_by,
    )
