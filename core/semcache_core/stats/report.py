"""The report on a live cache, and the sections that it shares with calibration and replay."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from semcache_core.display import Plot, Report, Section
from semcache_core.error_budget.evidence import Progress
from semcache_core.records import Sample
from semcache_core.stats import AGES, DISTANCE_STEP, distance_bin
from semcache_core.stats.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.stats.rates import Rate, shown
from semcache_core.stats.stats import Figures, Mean, Stats
from semcache_core.stats.tally import Window

WORST = 20


@dataclass(frozen=True, repr=False)
class LiveStats(Stats):
    last: Window | None  # None: since the start, or the last reset

    def layout(self) -> Report:
        return live_report(self, None, [], []).layout()


@dataclass(frozen=True, repr=False)
class LiveReport(LiveStats):
    """With the cost model, and the text of the worst matches."""

    costs: Costs
    payoff: Payoff
    payoff_by_intent: dict[str, Payoff]
    worst: list[Sample]
    disabled: list[str]

    def layout(self) -> Report:
        return _layout(self)


def live_report(
    stats: LiveStats, costs: Costs | None, samples: Sequence[Sample], disabled: list[str]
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


@dataclass(frozen=True)
class Point:
    x: float
    false_hits: float | None
    false_misses: float | None


@dataclass(frozen=True)
class Match:
    a: str
    b: str
    distance: float
    note: str


@dataclass(frozen=True)
class PlotData:
    by_distance: list[Point]  # had the far distance been x
    far: float
    distances: dict[str, dict[float, int]]  # histograms
    refused: dict[float, int]  # near misses: within the far distance, and not served
    worst: list[Match]
    by_confidence: list[Point] = field(default_factory=list)


def spread(distances: Iterable[float]) -> dict[float, int]:
    return dict(sorted(Counter(distance_bin(d) for d in distances if d <= 2).items()))


def _layout(stats: LiveReport) -> Report:
    saved = [
        (
            tier,
            f"{s.tokens:,}",
            "no price" if s.cost is None else f"{s.cost:.4g}",
            ", ".join(s.counted_by),
        )
        for tier, s in stats.saved.items()
        if s.tokens
    ]
    rows = [
        *headline(stats),
        *(
            [("matched, served or not", shown(stats.match_rate))]
            if stats.match_rate != stats.hit_rate
            else []
        ),
        *(
            [("model differs from itself", shown(stats.exact_disagreement))]
            if stats.exact_disagreement
            else []
        ),
        *([("DISABLED", ", ".join(stats.disabled))] if stats.disabled else []),
        ("reported bad, rephrased", f"{stats.reported:,}, {stats.rephrased:,}"),
        (
            "entries",
            "the store cannot be reached" if stats.entries is None else f"{stats.entries:,}",
        ),
    ]
    ages = [
        (age, f"{f.requests:,}", shown(f.false_hit_rate))
        for age in AGES
        if (f := stats.by["age"].get(age))
    ]
    evidence = _live_evidence(stats)
    names = ("false hits, per audited hit", "misses (an upper bound on false ones)")
    return Report(
        f"Statistics for the last {stats.last}" if stats.last else "Statistics",
        [
            Section(rows=rows),
            counted("Alerts", stats.alerts),
            learning(stats.learning),
            _arms(stats),
            savings(stats.costs, stats.payoff, stats.false_hit_rate),
            Section("Saved", head=("tier", "tokens", "cost", "counted by"), rows=saved),
            counted("Reasons for misses and bypasses", stats.reasons),
            counted("Answers not stored", stats.not_stored),
            matching(
                evidence,
                names,
                "Had hits beyond each distance been refused. The point is the furthest hit's.",
            ),
            worst(evidence),
            sliced("intent", stats.by["intent"], stats.payoff_by_intent),
            *(sliced(dimension, stats.by[dimension], {}) for dimension in ("language", "tenant")),
            Section("By entry age", head=("age", "matches", "false-hit rate"), rows=ages),
        ],
    )


def _arms(stats: Stats) -> Section:
    def mean(m: Mean | None) -> str:
        if m is None:
            return shown(None)
        return f"{m.value:.3g}" + ("" if m.low is None else f" ({m.low:.3g} to {m.high:.3g})")

    arms = list(stats.arms.values())
    rows = [
        ["requests", *(f"{arm.requests:,}" for arm in arms)],
        ["hit rate", *(shown(arm.hit_rate) for arm in arms)],
        ["matched", *(shown(arm.match_rate) for arm in arms)],
        ["false-hit rate", *(shown(arm.false_hit_rate) for arm in arms)],
        ["seconds", *(mean(arm.seconds) for arm in arms)],
    ]
    for name in sorted({name for arm in arms for name in arm.outcomes}):
        rows.append([name, *(mean(arm.outcomes.get(name)) for arm in arms)])
    return Section("Arms", head=("", *stats.arms), rows=rows if arms else [])


def _live_evidence(result: LiveReport) -> PlotData:
    bins = {float(start): figures for start, figures in result.by["distance"].items()}
    hits = {x: round((f.match_rate or 0) * f.requests) for x, f in bins.items()}
    misses = {x: f.requests - hits[x] for x, f in bins.items()}
    far = round(max((x for x, count in hits.items() if count), default=0) + DISTANCE_STEP, 2)
    points, audits, served = [], Counter[str](), 0
    for x, figures in bins.items():
        audits.update(figures.audits)
        served, judged = served + hits[x], audits["right"] + audits["wrong"]
        missed = 1 - served / sum(f.requests for f in bins.values())
        points.append(
            Point(round(x + DISTANCE_STEP, 2), audits["wrong"] / judged if judged else None, missed)
        )
    return PlotData(
        points,
        far,
        {"hits": hits, "misses": misses},
        {x: count for x, count in misses.items() if x < far},
        [
            Match(s.a, s.b, s.distance, s.reason if s.kind == "found wrong" else "a far hit")
            for s in result.worst
        ],
    )


def curves(
    title: str, x_label: str, points: Sequence[Point], chosen: float, names: tuple[str, str]
) -> Plot:
    series = {
        names[1]: [(p.x, p.false_misses) for p in points if p.false_misses is not None],
        names[0]: [(p.x, p.false_hits) for p in points if p.false_hits is not None],
    }
    return Plot(
        title, x_label, "share", series, y_percent=True, marks={f"chosen: {chosen:g}": chosen}
    )


def matching(evidence: PlotData, names: tuple[str, str], text: str, *more: Plot) -> Section:
    if not any(evidence.distances.values()):
        return Section()
    refused = evidence.refused
    running = zip(refused, accumulate(refused.values()), strict=True)
    start = next((x for x, count in running if count > 0.05 * sum(refused.values())), None)
    histogram = Plot(
        "Distances",
        "cosine distance",
        "count",
        {name: list(bins.items()) for name, bins in evidence.distances.items()},
        bar_width=DISTANCE_STEP,
        band=None if start is None else ("near misses", start, evidence.far),
    )
    by_far = curves(
        "False hits and false misses", "far distance", evidence.by_distance, evidence.far, names
    )
    note = " The band holds 95% of the near misses: near enough, but refused."
    return Section("Matching", text + note, plots=[by_far, *more, histogram], page_only=True)


def savings(costs: Costs, payoff: Payoff, wrong: Rate | None, text: str = "") -> Section:
    basis = "No costs were given, so assume that a" if costs == ASSUMED else "A"
    text += (
        f"{basis} model call costs {costs.generation:g}, a wrong answer {costs.wrong_answer:g} and "
        f"a lookup {costs.lookup:g}; {costs.audit_rate:.0%} of semantic hits are audited."
    )
    net = "not measured yet" if payoff.net_saving is None else f"{payoff.net_saving:.3g}"
    rows = [
        ("verdict", payoff.verdict),
        ("net saving per request", net),
        ("break-even false-hit rate", shown(payoff.break_even)),
    ]
    if payoff.break_even is None:
        return Section("Does it pay?", text, rows=rows)
    end = min(1.0, max(2 * payoff.break_even, 1.2 * wrong.high if wrong else 0, 0.01))
    line = [(q, payoff.saving_if_never_wrong - q * payoff.loss_if_always_wrong) for q in (0, end)]
    plot = Plot(
        "Savings against break-even",
        "false-hit rate",
        "saved per request",
        {"net saving": line},
        x_percent=True,
        marks={"break-even": payoff.break_even, **({"measured": wrong.value} if wrong else {})},
        band=("95% interval", wrong.low, wrong.high) if wrong else None,
    )
    return Section("Does it pay?", text, rows=rows, plots=[plot])


def learning(learners: Sequence[Progress]) -> Section:
    rows = [
        (
            ", ".join(filter(None, [one.tenant, one.intent, one.model])),
            f"{one.estimate.budget:.2%}",
            str(one.estimate),
            f"{one.estimate.labels:,}",
            f"{one.curve[-1].served:.0%}" if one.curve else "-",
            f"{one.changed_answers}, {one.generic_answers}",
        )
        for one in learners
    ]
    head = ("", "budget", "estimated error", "labels", "near matches served", "changed, generic")
    plots = []
    for one in [one for one in learners if one.curve][:1]:
        served = [(float(step.labels), step.served) for step in one.curve]
        errors = [(float(s.labels), s.error) for s in one.curve if s.error is not None]
        budget = [(labels, one.estimate.budget) for labels, _ in served]
        plots = [
            Plot(title, "labels", "share", series, y_percent=True)
            for title, series in {
                "Learning curve (first row)": {"near matches served": served},
                "Estimated error (first row)": {"wrong, per hit": errors, "budget": budget},
            }.items()
        ]
    return Section("Error budget", head=head, rows=rows, plots=plots)


def worst(evidence: PlotData) -> Section:
    rows = [(match.a, match.b, f"{match.distance:.2f}", match.note) for match in evidence.worst]
    return Section(
        "The worst matches", head=("stored", "asked", "distance", ""), rows=rows, page_only=True
    )


def headline(figures: Figures) -> list[tuple[str, object]]:
    tiers = f"{figures.exact:,} exact, {figures.semantic:,} semantic"
    checked = ", ".join(
        f"{n:,} {name.replace('_', ' ')}" for name, n in figures.audits.items() if n
    )
    return [
        (
            "requests",
            f"{figures.requests:,} ({figures.misses:,} missed, {figures.bypasses:,} bypassed)",
        ),
        ("hit rate", f"{shown(figures.hit_rate)} ({tiers})"),
        ("false-hit rate", shown(figures.false_hit_rate)),
        ("hits checked", checked or "none"),
    ]


def sliced(dimension: str, slices: Mapping[str, Figures], payoffs: Mapping[str, Payoff]) -> Section:
    head = [dimension, "requests", "hit rate", "false-hit rate", *["verdict"] * bool(payoffs)]
    rows = [
        [
            name,
            f"{f.requests:,}",
            shown(f.hit_rate),
            shown(f.false_hit_rate),
            *([payoffs[name].verdict] if payoffs else []),
        ]
        for name, f in slices.items()
    ]
    return Section(f"By {dimension}", head=head, rows=rows, page_only=len(rows) > 100)


def counted(title: str, counts: Mapping[str, int]) -> Section:
    return Section(title, rows=[(f"{count:,}", name) for name, count in counts.items()])
