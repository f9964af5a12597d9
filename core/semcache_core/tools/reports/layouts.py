"""What each kind of result shows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import singledispatch

from semcache_core.rates import shown
from semcache_core.stats.labels import AGES, DISTANCE_STEP
from semcache_core.stats.live import LiveReport, live_report
from semcache_core.stats.stats import Mean, Stats
from semcache_core.tools.calibration import Calibration
from semcache_core.tools.evidence import Evidence, Match, Point
from semcache_core.tools.replay import Replay
from semcache_core.tools.reports import sections
from semcache_core.tools.reports.model import Report, Section
from semcache_core.tools.trial import Measured


@singledispatch
def layout(result: object) -> Report:
    """A small result is a list of its fields."""
    rows = [
        (
            name.replace("_", " "),
            f"{item:.3g}" if isinstance(item, float) else "-" if item is None else item,
        )
        for name, value in vars(result).items()
        for item in (value if isinstance(value, list) else [value])
    ]
    return Report(type(result).__name__, [Section(rows=rows)])


@layout.register
def _calibration(result: Calibration) -> Report:
    def table(name: str, groups: Mapping[str, Measured], least: int = 1) -> Section:
        rows = [
            (key, f"{m.pairs:,}", shown(m.paraphrases), shown(m.traps), m.verdict)
            for key, m in groups.items()
        ]
        head = (name, "pairs", "paraphrases served", "traps served", "verdict")
        return Section(f"By {name}", head=head, rows=rows if len(rows) >= least else [])

    usual = result.at_default
    own = ", ".join(intent.name for intent in result.policy.intents if not intent.built_in)
    rows = [
        ("pairs", f"{result.pairs:,}"),
        ("cap on traps", f"{result.max_traps:.1%}"),
        (
            "chosen",
            f"far {result.far:g}, confidence {result.confidence:g}, {result.embedder} embedder",
        ),
        ("paraphrases served", shown(result.paraphrases)),
        ("traps served", shown(result.traps)),
        *([("unrelated served", shown(result.unrelated))] if result.unrelated else []),
        *([("intents with their own setting", own)] if own else []),
        (
            "the default setting",
            f"paraphrases {shown(usual.paraphrases)}, traps {shown(usual.traps)}",
        ),
    ]
    names = ("false hits: traps served", "false misses: paraphrases missed")
    evidence = result.evidence
    by_confidence = sections.curves(
        "The same, by the verifier's bar",
        "confidence",
        evidence.by_confidence,
        result.confidence,
        names,
    )
    method = " Each pair was judged by a setting that was picked without it; intervals are 95%."
    method += " Real traffic has more near neighbours than pairs do, so confirm with `replay`."
    return Report(
        "Calibration",
        [
            Section(text=result.verdict + method, rows=rows),
            table("language", result.by_language),
            table("intent", result.by_intent),
            table("embedder", result.by_embedder, least=2),
            sections.matching(
                evidence, names, "On all pairs, with one setting varied.", by_confidence
            ),
            replace(
                sections.savings(
                    result.costs,
                    result.payoff,
                    result.false_hit_rate,
                    "If traffic were like these pairs. ",
                ),
                page_only=True,
            ),
            sections.worst(evidence),
        ],
    )


@layout.register
def _replay(result: Replay) -> Report:
    rows = [*sections.headline(result), ("eligible", shown(result.eligible_rate))]
    rows.append(("wrong hits told by", result.judged_by or "nothing: add labels or answers"))
    rows.append(("columns used", ", ".join(result.columns)))
    rows.append(("columns ignored", ", ".join(result.ignored_columns) or "none"))
    names = ("false hits, per hit", "false misses: the nearest was right")
    return Report(
        "Replay",
        [
            Section(text="As an adapter would see these requests.", rows=rows),
            sections.savings(result.costs, result.payoff, result.false_hit_rate),
            sections.counted("Reasons for misses and bypasses", result.reasons),
            sections.matching(
                result.evidence, names, "Had hits beyond each distance been refused."
            ),
            sections.worst(result.evidence),
            sections.sliced("intent", result.by_intent, result.payoff_by_intent),
        ],
    )


@layout.register
def _stats(stats: Stats) -> Report:
    result = stats if isinstance(stats, LiveReport) else live_report(stats, None, [], [])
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
        *sections.headline(stats),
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
        *([("DISABLED", ", ".join(result.disabled))] if result.disabled else []),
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
    evidence = _live_evidence(result)
    names = ("false hits, per audited hit", "misses (an upper bound on false ones)")
    return Report(
        "Statistics",
        [
            Section(rows=rows),
            sections.counted("Alerts", stats.alerts),
            sections.learning(stats.learning),
            _arms(stats),
            sections.savings(result.costs, result.payoff, stats.false_hit_rate),
            Section("Saved", head=("tier", "tokens", "cost", "counted by"), rows=saved),
            sections.counted("Reasons for misses and bypasses", stats.reasons),
            sections.counted("Answers not stored", stats.not_stored),
            sections.matching(
                evidence,
                names,
                "Had hits beyond each distance been refused. The point is the furthest hit's.",
            ),
            sections.worst(evidence),
            sections.sliced("intent", stats.by["intent"], result.payoff_by_intent),
            *(
                sections.sliced(dimension, stats.by[dimension], {})
                for dimension in ("language", "tenant")
            ),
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


def _live_evidence(result: LiveReport) -> Evidence:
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
    return Evidence(
        points,
        far,
        {"hits": hits, "misses": misses},
        {x: count for x, count in misses.items() if x < far},
        [
            Match(s.a, s.b, s.distance, s.reason if s.kind == "found wrong" else "a far hit")
            for s in result.worst
        ],
    )
