"""What is known of one request as it goes down the path."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.single_flight import Lease
from semcache_core._runtime.vectors import Vector
from semcache_core.error_budget.learner import Lesson
from semcache_core.freshness import Versions
from semcache_core.matching.matcher import Matcher
from semcache_core.matching.wording import canonical, trim
from semcache_core.policy.calls import wants_structure
from semcache_core.policy.options import Intent
from semcache_core.scope import Names, shard_key
from semcache_core.state.address import Space
from semcache_core.state.entries import Entry
from semcache_core.stores.contract import Kind
from semcache_core.types import AlertKind, ArmName, Estimate, Request, Result


@dataclass
class Turn:
    """A request that the policy has admitted."""

    request: Request
    names: Names
    sources: Versions
    scope: str
    space: Space
    reusable_because: str
    intent: Intent | None  # None: verbatim matches only
    matcher: Matcher | None
    deadline: Deadline
    # Turns a stored answer into the caller's type. If it raises, the entry is corrupt.
    restore: Callable[[Any], Any] = lambda answer: answer
    kind: Kind = "entry"
    # The same scope without its history, for a question that needs none.
    outside_conversation: Space | None = None
    invalidation_token: str | None = (
        None  # from before the answer was made; without one, nothing is stored
    )
    vector: Vector | None = None
    lease: Lease | None = None
    unclaim: Callable[[], None] | None = None  # releases other processes
    written: Future[bool] | None = None
    lesson: Lesson | None = None  # under an error budget
    estimate: Estimate | None = None
    served: Entry | None = None
    arm: ArmName | None = None
    withheld: Result | None = None  # a hit that is held back, to compare with a fresh answer
    audited: bool = False  # a hit that is served, and checked in the background
    noticed: set[AlertKind] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.verbatim_key = self.space.verbatim_key(self.request.question)
        self.key = self.space.canonical_key(self.form) if self.intent else self.verbatim_key

    def match_with(self, stored: str) -> str:
        """Names a pair of questions for these callers, whatever the model or the documents."""
        return colocated(shard_key(self.names), "match", sorted([self.form, canonical(stored)]))

    @property
    def intent_name(self) -> str | None:
        return self.intent.name if self.intent else None

    @property
    def reads_public(self) -> bool:
        general = self.intent is not None and not self.intent.requires_user and self.kind == "entry"
        return general and not (self.request.history or wants_structure(self.request))

    @property
    def stores_answer(self) -> bool:
        """The answer to a withheld hit is only compared, unless a learner can use it."""
        return not self.withheld or (self.lesson is not None and self.arm != "control")

    @property
    def trimmed(self) -> str:
        return trim(self.request.question)

    @property
    def observation(self) -> str | None:
        """What the learner needs, should a person rule on this match."""
        return self.lesson.seen.model_dump_json() if self.lesson and self.lesson.seen else None

    @property
    def form(self) -> str:
        return canonical(self.request.question)

    @property
    def wording_key(self) -> str | None:
        """None under an error budget, where a match is weighed afresh each time."""
        if not self.matcher or self.lesson:
            return None
        return self.space.wording_key(self.form, self.matcher.name)


@dataclass(frozen=True)
class Lookup:
    """A finished lookup. After a miss, it is what the answer is stored against."""

    request: Request
    names: Mapping[str, object]
    result: Result
    turn: Turn | None
    seconds: float
    ended: float = field(default_factory=time.monotonic)

    def seconds_so_far(self) -> float:
        return self.seconds + time.monotonic() - self.ended
