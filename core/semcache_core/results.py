"""What a request comes to: a result for the caller and an event, without text, for hooks."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["exact", "semantic", "miss", "bypass"]


@dataclass(frozen=True)
class Candidate:
    question: str
    distance: float
    verdict: str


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
    distances: tuple[float, ...]
    entry_id: str | None
    age: float | None
    seconds: float  # in the lookup, not in the model
    stored: bool
    not_stored_because: str | None
    tokens_saved: int  # by a hit or, otherwise, by the provider's prefix cache
    cost_saved: float | None  # None without a price for the model
    seconds_saved: float
    question: str | None  # only with `text_in_events`
