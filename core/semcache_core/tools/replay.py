"""What a scratch cache does with a log of past requests (`replay`), or with a pair (`compare`)."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed, Report, Section
from semcache_core.matching.models.defaults import FAR
from semcache_core.rates import Rate, rate, shown
from semcache_core.scope import scope
from semcache_core.stats.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.stats.judges import Judge
from semcache_core.stats.report import (
    WORST,
    Evidence,
    Match,
    Point,
    counted,
    headline,
    matching,
    savings,
    sliced,
    spread,
    worst,
)
from semcache_core.stats.stats import Figures, figures_of
from semcache_core.tools.tables import Row, read_rows, refuse
from semcache_core.types import Outcome, Request, Result

QUESTION = ["question", "text", "prompt", "query"]
_OPTIONAL = {
    "answer": ["answer", "response"],
    "label": ["label", "category"],
    "intent": ["intent"],
    "time": ["time", "timestamp", "created_at", "date"],
    **{name: [name, f"{name}_id"] for name in ("tenant", "user", "model", "system")},
}


@dataclass(frozen=True, repr=False)
class Replay(Displayed, Figures):
    columns: list[str]
    ignored_columns: list[str]
    judged_by: str | None  # the column that tells wrong hits
    eligible_rate: float  # not bypassed
    wrong_hits: int | None  # None without answers or labels
    reasons: dict[str, int]
    by_intent: dict[str, Figures]  # by the log's label, else by the cache's intent
    costs: Costs
    payoff: Payoff
    payoff_by_intent: dict[str, Payoff]
    evidence: Evidence

    def layout(self) -> Report:
        return _layout(self)


class _Step(NamedTuple):
    cells: dict[str, str]
    result: Result
    verdict: str | None  # on a hit, whether it was right; on a miss, whether the nearest was


def replay(
    file: str | os.PathLike[str],
    *,
    columns: dict[str, str] | None = None,
    limit: int | None = None,
    costs: Costs | None = None,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """Run a log through a scratch cache, which takes `SemanticCache`'s options.

    `columns` names unusual ones, as in `{"question": "body", "label": "topic"}`.
    """
    own = {field: [name] for field, name in (columns or {}).items()}
    refuse(
        [
            f"{field!r} is none of question, {', '.join(_OPTIONAL)}."
            for field in own
            if field not in (*_OPTIONAL, "question")
        ]
    )
    optional = {field: names for field, names in _OPTIONAL.items() if field not in own}
    rows = read_rows(Path(file), {"question": QUESTION, **own}, optional)
    timed = sorted(zip(_times(rows), rows, strict=True), key=lambda item: item[0])[:limit]
    refuse([] if timed else ["limit must be at least 1."])
    used = sorted({field for row in rows for field in row.cells})
    truth = next((field for field in ("label", "answer", "intent") if field in used), None)
    now = 0.0
    settings = {"timeout": 60, **options, "audit_rate": 0, "clock": lambda: now}
    with SemanticCache(":memory:", **settings) as cache:
        judge = Judge(options.get("judge"), cache.options.models)
        steps: list[_Step] = []
        asked: dict[str, dict[str, str]] = {}
        for now, row in tqdm(timed, "Replaying", disable=None if progress else True, leave=False):  # noqa: B007
            steps.append(_step(cache, judge, truth, row.cells, asked, steps))
    return _summary(
        steps,
        costs or ASSUMED,
        cache.options.policy.far,
        columns=used,
        ignored_columns=sorted({name for row in rows for name in row.ignored}),
        judged_by=truth,
    )


def _step(
    cache: SemanticCache,
    judge: Judge,
    truth: str | None,
    cells: dict[str, str],
    asked: dict[str, dict[str, str]],
    steps: list[_Step],
) -> _Step:
    request = Request(cells["question"], model=cells.get("model"), system=cells.get("system"))
    with scope(**{name: cells[name] for name in ("tenant", "user") if name in cells}):
        # The stored answer is the row's number, by which a hit is traced to its row.
        result = cache.get_or_call(request, lambda: f"row {len(steps)}")
    other = asked.get(result.candidates[0].question) if result.candidates else None
    if result.hit:
        other = steps[int(result.answer.split()[1])].cells
    asked[request.question] = cells
    verdict = None
    if other and truth and truth in cells and truth in other:
        if truth != "answer":
            verdict = "right" if cells[truth].casefold() == other[truth].casefold() else "wrong"
        elif result.hit:
            verdict = judge(request.question, other[truth], cells[truth])
    return _Step(cells, result, verdict)


def _times(rows: list[Row]) -> list[float]:
    """Without times, nothing expires."""
    times, problems = [], []
    for row in rows if any("time" in row.cells for row in rows) else ():
        text = row.cells.get("time", "")
        try:
            times.append(_moment(text))
        except ValueError:
            problems.append(
                f"{row.where}: the time {text!r} is ambiguous. Write it as 2026-01-31 14:05."
            )
    refuse(problems)
    return times or [0.0] * len(rows)


def _moment(text: str) -> float:
    if not text.replace(".", "", 1).isdigit():
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    # Since 1970, in any unit. Another number may be a spreadsheet's day, or a date run together.
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e9 <= float(text) / per_second < 4e9:
            return float(text) / per_second
    raise ValueError(text)


def _figures(steps: list[_Step]) -> Figures:
    verdicts = Counter(step.verdict for step in steps if step.result.hit and step.verdict)
    figures = figures_of({**Counter(step.result.outcome for step in steps), **verdicts})
    return replace(
        figures, false_hit_rate=rate(verdicts["wrong"], verdicts["wrong"] + verdicts["right"])
    )


def _summary(steps: list[_Step], costs: Costs, far: float | None, **reading: Any) -> Replay:
    groups = defaultdict(list)
    for step in steps:
        groups[
            step.cells.get("intent") or step.cells.get("label") or step.result.intent or "none"
        ].append(step)
    overall, by_intent = _figures(steps), {name: _figures(g) for name, g in sorted(groups.items())}
    return Replay(
        **vars(overall),
        **reading,
        eligible_rate=1 - overall.bypasses / overall.requests,
        wrong_hits=overall.false_hit_rate.count if overall.false_hit_rate else None,
        reasons=dict(Counter(s.result.reason for s in steps if not s.result.hit).most_common()),
        by_intent=by_intent,
        costs=costs,
        payoff=payoff(costs, overall),
        payoff_by_intent={name: payoff(costs, figures) for name, figures in by_intent.items()},
        evidence=_evidence(steps, FAR if far is None else far),
    )


def _evidence(steps: list[_Step], far: float) -> Evidence:
    near = [(step, step.result.distance) for step in steps if step.result.distance is not None]
    hits = [(step, distance) for step, distance in near if step.result.hit]
    could_hit = sum(step.verdict == "right" for step, _ in near)

    def point(limit: float) -> Point:
        verdicts = Counter(step.verdict for step, distance in hits if distance <= limit)
        wrong: Rate | None = rate(verdicts["wrong"], verdicts["wrong"] + verdicts["right"])
        return Point(
            limit,
            wrong.value if wrong else None,
            1 - verdicts["right"] / could_hit if could_hit else None,
        )

    ranked = sorted(hits, key=lambda hit: (hit[0].verdict != "wrong", -hit[1]))
    return Evidence(
        by_distance=[point(far * n / 20) for n in range(1, 21)],
        far=far,
        distances={
            "hits": spread(d for _, d in hits),
            "misses": spread(d for s, d in near if not s.result.hit),
        },
        refused=spread(d for step, d in near if not step.result.hit and d <= far),
        worst=[
            Match(
                s.result.matched or "",
                s.cells["question"],
                d,
                "wrong" if s.verdict == "wrong" else "a far hit",
            )
            for s, d in ranked[:WORST]
        ],
    )


def _layout(result: Replay) -> Report:
    rows = [*headline(result), ("eligible", shown(result.eligible_rate))]
    rows.append(("wrong hits told by", result.judged_by or "nothing: add labels or answers"))
    rows.append(("columns used", ", ".join(result.columns)))
    rows.append(("columns ignored", ", ".join(result.ignored_columns) or "none"))
    names = ("false hits, per hit", "false misses: the nearest was right")
    return Report(
        "Replay",
        [
            Section(text="As an adapter would see these requests.", rows=rows),
            savings(result.costs, result.payoff, result.false_hit_rate),
            counted("Reasons for misses and bypasses", result.reasons),
            matching(result.evidence, names, "Had hits beyond each distance been refused."),
            worst(result.evidence),
            sliced("intent", result.by_intent, result.payoff_by_intent),
        ],
    )


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    a: str
    b: str
    hit: bool
    outcome: Outcome
    reason: str
    distance: float | None
    confidence: float | None  # the verifier's, if it was asked


def compare(a: str, b: str, **options: Any) -> Comparison:
    """Store `a` in a scratch cache, which takes `SemanticCache`'s options, and ask `b`."""
    with SemanticCache(":memory:", **{"timeout": 60, **options}) as cache:
        stored = cache.store(Request(a), "An answer.")
        result = cache.explain(Request(b))
    reason = result.reason
    if not (result.hit or result.outcome == "bypass") and (
        not stored.stored or result.intent != stored.intent
    ):
        reason = f"the first question is treated otherwise: {stored.reason}"
    confidence = result.candidates[0].confidence if result.candidates else None
    return Comparison(a, b, result.hit, result.outcome, reason, result.distance, confidence)
