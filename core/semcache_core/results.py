"""What a request comes to: a result for the caller and an event, without text, for hooks."""

from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["exact", "semantic", "miss", "bypass"]
ArmName = Literal["control", "cached"]
Verdict = Literal["right", "wrong", "cannot_tell", "skipped"]
AlertKind = Literal["hit_rate_jump", "wrong_scope", "stale_source", "distance_drift", "false_hits"]


@dataclass(frozen=True)
class Alert:
    kind: AlertKind
    message: str


@dataclass(frozen=True)
class Candidate:
    question: str
    distance: float
    verdict: str
    confidence: float | None = None  # the verifier's, if it was asked
    risk: float | None = None  # of a wrong answer, as learned under an error budget


@dataclass(frozen=True)
class Estimate:
    """The share of semantic hits that are wrong now, with its 95% interval."""

    budget: float
    labels: int
    error: float | None = None  # None until matches are served by what was learned
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.error is None:
            return "not estimated yet"
        return f"{self.error:.2%} ({self.low:.2%} to {self.high:.2%})"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str
    answer: Any = None
    distance: float | None = None  # to the match or, on a miss, to the nearest entry
    matched: str | None = None
    age: float | None = None
    entry_id: str | None = None
    intent: str | None = None
    candidates: tuple[Candidate, ...] = ()
    stored: bool = False
    not_stored_because: str | None = None
    match: str | None = None  # names the two questions, unless it is the scope's own exact hit
    arm: ArmName | None = None  # in shadow mode
    estimate: Estimate | None = None  # under an error budget
    observation: str | None = field(default=None, repr=False)  # for `report_bad_hit`

    @property
    def hit(self) -> bool:
        return self.outcome in ("exact", "semantic")

    def __str__(self) -> str:
        lines = [f"{self.outcome}: {self.reason}"]
        for c in self.candidates:
            risk = "" if c.risk is None else f" (risk {c.risk:.2%})"
            lines.append(f"  {c.distance:.3f}  {c.question!r}: {c.verdict}{risk}")
        if e := self.estimate:
            lines.append(f"  error budget {e.budget:.2%}; error {e}, from {e.labels:,} labels")
        if self.not_stored_because:
            lines.append(f"  not stored: {self.not_stored_because}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Event:
    outcome: Outcome
    reason: str
    scope: str | None
    intent: str | None
    arm: ArmName | None
    distances: tuple[float, ...]
    entry_id: str | None
    age: float | None
    seconds: float  # in the lookup, not in the model
    seconds_in_all: float
    stored: bool
    not_stored_because: str | None
    tokens_saved: int  # by a hit or, otherwise, by the provider's prefix cache
    cost_saved: float | None  # None without a price for the model
    seconds_saved: float
    alerts: tuple[Alert, ...]  # raised since the last event
    audits: tuple[Verdict, ...]  # ended since the last event
    question: str | None  # only with `text_in_events`
