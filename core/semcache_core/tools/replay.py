"""What a scratch cache does with a log of past requests (`replay`), or with a pair (`compare`)."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

from dateutil import parser

from semcache_core.adapters.prompts import Message, chat_request
from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed, Report, Section, tracked
from semcache_core.matching.models.defaults import FAR
from semcache_core.request.audit import Judge
from semcache_core.scope import current_names
from semcache_core.stats.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.stats.rates import Rate, rate, shown
from semcache_core.stats.report import (
    WORST,
    Match,
    PlotData,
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
from semcache_core.tools.tables import (
    ANSWER,
    QUESTION,
    BadFile,
    Names,
    Row,
    plain_name,
    read_rows,
    refuse,
    unify,
)
from semcache_core.types import Outcome, Request

_MESSAGES = ("messages", "body.messages", "request.messages")
_OPENS_MESSAGES = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']\s*:""")  # in a CSV cell
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function")}
_NUMERIC_DATE = re.compile(r"(?<![\d./:-])(\d\d?)[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d)(?!\d)")
_ISO_TIME = re.compile(r"[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")
_OPTIONAL: Names = {
    "answer": ANSWER,
    "label": ["label", "category"],
    "intent": ["intent"],
    "time": ["time", "timestamp", "created_at", "created", "datetime", "date"],
    **{
        name: [name, f"{name}_id", f"body.{name}", f"request.{name}"]
        for name in ("tenant", "user", "model", "system")
    },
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
    evidence: PlotData

    def layout(self) -> Report:
        return _layout(self)


class _Call(NamedTuple):
    request: Request
    cells: dict[str, str]


class _Log(NamedTuple):
    calls: list[tuple[float, _Call]]  # in the order of their times
    columns: list[str]
    ignored_columns: list[str]


class _Step(NamedTuple):
    """Only what the summary reads of a result, since one is kept for every line."""

    cells: dict[str, str]
    verdict: str | None  # on a hit, whether it was right; on a miss, whether the nearest was
    hit: bool
    outcome: Outcome
    reason: str
    intent: str | None
    distance: float | None
    matched: str | None


def replay(
    file: str | os.PathLike[str],
    *,
    columns: dict[str, str] | None = None,
    limit: int | None = None,
    day_first: bool | None = None,
    costs: Costs | None = None,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """Run a log through a scratch cache, which takes `SemanticCache`'s options.

    `columns` names unusual ones, as in `{"question": "body", "label": "topic"}`. `day_first`
    says how to read 01/02/2026, in a log where no date shows it.
    """
    log = _read(Path(file), columns or {}, day_first, progress)
    timed = log.calls[:limit]
    refuse([] if timed else ["limit must be at least 1."])
    truth = next((field for field in ("label", "answer", "intent") if field in log.columns), None)
    now = 0.0
    with _scratch({**options, "audit_rate": 0, "clock": lambda: now}) as cache:
        judge = Judge(options.get("judge"), cache.options.models)
        steps: list[_Step] = []
        asked: dict[str, dict[str, str]] = {}
        for now, call in tracked(timed, "Replaying", progress):  # noqa: B007
            # In a context of its own, since the caller's scope() is not the log's.
            steps.append(Context().run(_step, cache, judge, truth, *call, asked, steps))
    return _summary(
        steps,
        costs or ASSUMED,
        cache.options.policy.far,
        columns=log.columns,
        ignored_columns=log.ignored_columns,
        judged_by=truth,
    )


def _read(path: Path, columns: dict[str, str], day_first: bool | None, progress: bool) -> _Log:
    own = {field: [name] for field, name in columns.items()}
    refuse(
        [
            f"{field!r} is none of question, {', '.join(_OPTIONAL)}."
            for field in own
            if field not in (*_OPTIONAL, "question")
        ]
    )
    optional = {field: names for field, names in _OPTIONAL.items() if field not in own}
    required: Names = {"question": (*QUESTION, *_MESSAGES), **own}
    rows = read_rows(path, required, optional, progress=progress)
    unify(rows, "label")
    unify(rows, "intent")
    times = _times(rows, day_first)
    used = {field for row in rows for field in row.cells}
    ignored = sorted({name for row in rows for name in row.ignored})
    distinct: dict[object, _Call] = {}  # lines that differ only in their time share one
    calls = []
    for time, row in zip(times, rows, strict=True):
        row.cells.pop("time", None)
        if (key := (row.nested, *row.cells, *row.cells.values())) not in distinct:
            distinct[key] = _call(row)
            used.update(distinct[key].cells)
        calls.append((time, distinct[key]))
    return _Log(sorted(calls, key=itemgetter(0)), sorted(used), ignored)


def _scratch(options: Mapping[str, Any]) -> SemanticCache:
    """No scope can be lost here, so no name is required for being in use."""
    optional = {"tenant", "user", *current_names()} - set(options.get("require", ()))
    usual: dict[str, Any] = {"timeout": 60, "optional": sorted(optional)}
    return SemanticCache(":memory:", **{**usual, **options})


def _step(
    cache: SemanticCache,
    judge: Judge,
    truth: str | None,
    request: Request,
    cells: dict[str, str],
    asked: dict[str, dict[str, str]],
    steps: list[_Step],
) -> _Step:
    # The stored answer is the row's number, by which a hit is traced to its row.
    result = cache.get_or_call(request, lambda: f"row {len(steps)}")
    other = asked.get(result.candidates[0].question) if result.candidates else None
    if result.hit:
        other = steps[int(result.answer.split()[1])].cells
    asked[request.question] = cells
    verdict = None
    if other and truth and truth in cells and truth in other:
        if truth != "answer":
            verdict = "right" if cells[truth] == other[truth] else "wrong"
        elif result.hit:
            verdict = judge(request.question, other[truth], cells[truth])
    reason, matched = intern(result.reason), result.matched and intern(result.matched)
    return _Step(
        cells, verdict, result.hit, result.outcome, reason, result.intent, result.distance, matched
    )


def _call(row: Row) -> _Call:
    """The question is text, or OpenAI-style messages that may end with the answer."""
    cells, request = row.cells, Request(row.cells["question"])
    if "question" in row.nested or _OPENS_MESSAGES.match(request.question):
        try:
            messages = [_message(**message) for message in json.loads(request.question)]
            if len(messages) > 1 and messages[-1].role == "assistant":
                answer = chat_request([replace(messages.pop(), role="user")]).question
                cells = {"answer": answer, **cells} if answer else cells
            request = chat_request(messages)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BadFile(
                f"{row.where}: the messages are not a JSON list of objects, each with its content "
                f"and one of the roles {', '.join(_ROLES)}."
            ) from None
    request = replace(
        request,
        model=cells.get("model"),
        system="\n\n".join(filter(None, [cells.get("system"), request.system])) or None,
        names={name: cells[name] for name in ("tenant", "user") if name in cells},
    )
    return _Call(request, {**cells, "question": request.question})


def _message(
    role: str,
    content: Any = "",
    tool_calls: Any = (),
    tool_call_id: str | None = None,
    **extra: Any,
) -> Message:
    calls = [(call.get("id"), "", call.get("function")) for call in tool_calls or ()]
    return Message(_ROLES[plain_name(role)], content or "", calls, tool_call_id, extra)


def _times(rows: list[Row], day_first: bool | None) -> list[float]:
    """Without times, nothing expires."""
    texts = [row.cells.get("time", "") for row in rows]
    if not any(texts):
        return [0.0] * len(rows)
    if day_first is None:  # 31/01/2026 shows how the whole log is written
        dates = [date for date in map(_NUMERIC_DATE.search, texts) if date and len(date[3]) == 4]
        orders = {int(date[1]) > 12 for date in dates if max(int(date[1]), int(date[2])) > 12}
        day_first = orders.pop() if len(orders) == 1 else None
    times, problems = [], []
    for row, text in zip(rows, texts, strict=True):
        try:
            times.append(_moment(text, day_first))
        except (ValueError, OverflowError):
            problems.append(
                f"{row.where}: the time {text!r} is ambiguous or not a date. Write it as "
                "2026-01-31 14:05"
                + (", or pass --day-first or --month-first." if _NUMERIC_DATE.search(text) else ".")
            )
    refuse(problems)
    return times


def _moment(text: str, day_first: bool | None) -> float:
    if text.replace(".", "", 1).isdigit():
        # Since 1970, in any unit. Another number may be a spreadsheet's day.
        for per_second in (1, 1e3, 1e6, 1e9):
            if 1e9 <= float(text) / per_second < 4e9:
                return float(text) / per_second
        raise ValueError(text)
    moment = _parsed(text, day_first)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parsed(text: str, day_first: bool | None) -> datetime:
    if _ISO_TIME.fullmatch(text):  # dateutil would take as long as the line's lookup
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    if date := _NUMERIC_DATE.search(text):
        if day_first is None and int(date[1]) != int(date[2]):
            raise ValueError(text)
        day, month = (date[1], date[2]) if day_first else (date[2], date[1])
        year = int(date[3]) % 100 + 2000
        text = text.replace(date[0], f"{datetime(year, int(month), int(day)):%Y-%m-%d}")
    # dateutil fills in what is missing from a default, so two defaults show whether it had to.
    moment, again = (
        parser.parse(text, default=default, tzinfos=lambda _, offset: offset or 0)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
    )
    if moment != again:
        raise ValueError(text)
    return moment


def _figures(steps: list[_Step]) -> Figures:
    verdicts = Counter(step.verdict for step in steps if step.hit and step.verdict)
    figures = figures_of({**Counter(step.outcome for step in steps), **verdicts})
    return replace(
        figures, false_hit_rate=rate(verdicts["wrong"], verdicts["wrong"] + verdicts["right"])
    )


def _summary(steps: list[_Step], costs: Costs, far: float | None, **reading: Any) -> Replay:
    groups = defaultdict(list)
    for step in steps:
        groups[step.cells.get("intent") or step.cells.get("label") or step.intent or "none"].append(
            step
        )
    overall, by_intent = _figures(steps), {name: _figures(g) for name, g in sorted(groups.items())}
    return Replay(
        **vars(overall),
        **reading,
        eligible_rate=1 - overall.bypasses / overall.requests,
        wrong_hits=overall.false_hit_rate.count if overall.false_hit_rate else None,
        reasons=dict(Counter(s.reason for s in steps if not s.hit).most_common()),
        by_intent=by_intent,
        costs=costs,
        payoff=payoff(costs, overall),
        payoff_by_intent={name: payoff(costs, figures) for name, figures in by_intent.items()},
        evidence=_evidence(steps, FAR if far is None else far),
    )


def _evidence(steps: list[_Step], far: float) -> PlotData:
    near = [(step, step.distance) for step in steps if step.distance is not None]
    hits = [(step, distance) for step, distance in near if step.hit]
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
    return PlotData(
        by_distance=[point(far * n / 20) for n in range(1, 21)],
        far=far,
        distances={
            "hits": spread(d for _, d in hits),
            "misses": spread(d for s, d in near if not s.hit),
        },
        refused=spread(d for step, d in near if not step.hit and d <= far),
        worst=[
            Match(
                s.matched or "",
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
    with _scratch(options) as cache:
        stored = cache.store(Request(a), "An answer.")
        result = cache.explain(Request(b))
    reason = result.reason
    if not (result.hit or result.outcome == "bypass") and (
        not stored.stored or result.intent != stored.intent
    ):
        reason = f"the first question is treated otherwise: {stored.reason}"
    confidence = result.candidates[0].confidence if result.candidates else None
    return Comparison(a, b, result.hit, result.outcome, reason, result.distance, confidence)
