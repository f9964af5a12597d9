"""The parts that the calibration, replay and live reports share."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from semcache_core.error_budget.progress import Progress
from semcache_core.rates import Rate, shown
from semcache_core.stats.costs import ASSUMED, Costs, Payoff
from semcache_core.stats.stats import Figures
from semcache_core.tools.evidence import Evidence, Point
from semcache_core.tools.reports.model import Plot, Section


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


def matching(evidence: Evidence, names: tuple[str, str], text: str, *more: Plot) -> Section:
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
        bars=True,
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


def worst(evidence: Evidence) -> Section:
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
