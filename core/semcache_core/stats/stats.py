"""What the fleet's counts come to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from semcache_core.display import Displayed
from semcache_core.error_budget.evidence import Progress
from semcache_core.stats.rates import Rate, corrected, rate
from semcache_core.stats.tally import Counts
from semcache_core.types import Z95

DIMENSIONS = ("intent", "language", "tenant", "age", "distance")
TIERS = ("exact", "semantic", "prefix")
_LEAST_CONTROLS = 20
# The local judge's error, where it has not been measured: see the benchmark of audits.
_MOST_FALSE_ALARMS, _LEAST_FOUND = 0.06, 0.8


@dataclass(frozen=True)
class Saving:
    tokens: int = 0
    cost: float | None = None  # None: no price was given
    counted_by: dict[str, int] = field(default_factory=dict)  # provider, tiktoken or estimate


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
    exact_disagreement: Rate | None  # how often a second draw is called wrong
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

    overall = counts["all", ""]
    arms = {
        arm: Arm(
            **vars(figures_of(metrics, overall)),
            seconds=_mean(counts["seconds", arm]),
            outcomes={
                name: m for name, sums in under(f"outcome:{arm}").items() if (m := _mean(sums))
            },
        )
        for arm, metrics in under("arm").items()
    }
    return Stats(
        **vars(figures_of(overall)),
        by={
            d: {value: figures_of(m, overall) for value, m in under(d).items()} for d in DIMENSIONS
        },
        arms=arms,
        reasons=ranked("reason"),
        not_stored=ranked("not_stored"),
        alerts=ranked("alert"),
        saved={tier: _saving(counts["saved", tier]) for tier in TIERS},
        seconds_saved=overall["seconds_saved"],
        learning=learning,
        entries=entries,
    )


def figures_of(metrics: Mapping[str, float], overall: Mapping[str, float] | None = None) -> Figures:
    """A slice has too few second draws of its own, so it is corrected by the `overall` ones."""

    def n(*names: str) -> int:
        return int(sum(metrics.get(name, 0) for name in names))

    requests = n("exact", "semantic", "miss", "bypass")
    semantic = n("semantic", "withheld_semantic")
    matches = semantic + n("exact", "withheld_exact")
    # Plain "right" and "wrong" are labels, or verdicts of the first judge. Any audit outranks them.
    wrong = wrong_share(metrics, overall or metrics) or rate(n("wrong"), n("wrong", "right"))
    return Figures(
        requests=requests,
        exact=n("exact"),
        semantic=n("semantic"),
        misses=n("miss"),
        bypasses=n("bypass"),
        hit_rate=n("exact", "semantic") / requests if requests else None,
        match_rate=matches / requests if requests else None,
        semantic_share=semantic / matches if matches else None,
        # An exact hit cannot be a wrong match.
        false_hit_rate=wrong.scaled(semantic / matches) if wrong and matches else None,
        audits={v: n(v, f"audit_{v}") for v in ("right", "wrong", "cannot_tell", "skipped")},
        exact_disagreement=_share(metrics, "control") or _share(metrics, "exact"),
        reported=n("reported"),
        rephrased=n("rephrased"),
    )


def wrong_share(metrics: Mapping[str, float], overall: Mapping[str, float]) -> Rate | None:
    """Of semantic hits, less the judge's false alarms, which controls measure.

    A control is an audit of an exact hit: two draws for one question, and so no wrong match.
    """
    if not (found := _share(metrics, "audit")):
        return None
    # The local judge cannot err on answers that are identical.
    fallible = metrics.get("judged_locally", 0) / found.of
    assumed = Rate(0, 0, _MOST_FALSE_ALARMS * fallible, 0, 0)
    alarms = _share(overall, "control")
    if not alarms or alarms.of < _LEAST_CONTROLS:
        alarms = assumed
    elif alarms.value <= assumed.high:
        alarms = replace(alarms, high=min(alarms.high, assumed.high))
    return corrected(found, alarms, _LEAST_FOUND if fallible else 1)


def _share(metrics: Mapping[str, float], kind: str) -> Rate | None:
    wrong = metrics.get(f"{kind}_wrong", 0)
    return rate(wrong, wrong + metrics.get(f"{kind}_right", 0))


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
