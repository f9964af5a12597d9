"""What a request comes to: a result for the caller and an event, without text, for hooks."""

from dataclasses import dataclass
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

    @property
    def hit(self) -> bool:
        return self.outcome in ("exact", "semantic")

    def __str__(self) -> str:
        lines = [f"{self.outcome}: {self.reason}"]
        lines += [f"  {c.distance:.3f}  {c.question!r}: {c.verdict}" for c in self.candidates]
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
