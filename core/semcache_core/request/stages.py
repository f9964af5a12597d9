"""The frozen values that the stages of a request hand on, in the order in which they arise."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from semcache_core._runtime.single_flight import Lease
from semcache_core._runtime.workers import Deadline
from semcache_core.error_budget import Case, Decision
from semcache_core.freshness import Versions
from semcache_core.hints import Control
from semcache_core.matching.matcher import Matcher
from semcache_core.policy import Call, Ruling
from semcache_core.records import Entry, Wording
from semcache_core.request.keys import Space
from semcache_core.stores.contract import Kind
from semcache_core.types import AlertKind, ArmName, Request, Result

Restore = Callable[[Any], Any]
S = TypeVar("S", bound="Admitted")


@dataclass(frozen=True)
class Admitted:
    """A request whose scope is sound, and which holds nothing that rules the cache out."""

    call: Call
    sources: Versions
    control: Control
    arm: ArmName | None
    deadline: Deadline
    kind: Kind
    restore: Restore  # gives a stored answer the caller's type; if it raises, the entry is corrupt
    dry_run: bool  # it must leave no trace


@dataclass(frozen=True)
class Fetched(Admitted):
    """With all that the store holds under its question, read before any model runs."""

    spaces: tuple[Space, ...]
    entries: Mapping[str, Entry | None]  # by key; None is a corrupt one
    wordings: Mapping[str, Wording]
    blocks: Mapping[str, bytes]  # by the key of a match
    flags: frozenset[str]
    invalidation_token: str  # from before the answer is made, so that a later invalidation wins


@dataclass(frozen=True)
class Query(Fetched):
    """With the policy's ruling, which narrows `spaces` to those that may serve it."""

    ruling: Ruling
    matcher: Matcher | None
    case: Case | None  # under an error budget

    @property
    def intent(self) -> str | None:
        return self.ruling.intent.name if self.ruling.intent else None

    @property
    def targets(self) -> list[Space]:
        """Where a fresh answer may go: first with the history as it is, last the most general."""
        return [space for space in self.spaces if space.intent == self.intent and not space.shared]


def advance(stage: Admitted, to: type[S], **fields: object) -> S:
    """The stage with more fields, or with new values. It copies faster than a dataclass does."""
    later = object.__new__(to)
    vars(later).update(vars(stage), **fields)
    return later


class Found(NamedTuple):
    """What the two tiers made of a query."""

    result: Result
    entry: Entry | None = None  # of a hit
    alerts: frozenset[AlertKind] = frozenset()
    decision: Decision | None = None  # under an error budget


class Lead(NamedTuple):
    """The right to call the model, while identical requests wait."""

    lease: Lease
    unclaim: Callable[[], None] | None = None  # releases other processes


class Unruled(NamedTuple):
    """Enough to store an answer later, where the store or the models were too busy to rule."""

    admitted: Admitted
    invalidation_token: str


class Lookup(NamedTuple):
    """A finished lookup. After a miss, it is what the answer is stored against."""

    request: Request
    names: Mapping[str, object]
    found: Found
    result: Result  # `found.result`, unless a hit is withheld
    seconds: float
    ended: float
    query: Query | None = None  # None if the policy has not admitted it
    lead: Lead | None = None
    unruled: Unruled | None = None
    audited: bool = False  # a hit that is served, and checked in the background

    def depending_on(self, sources: Versions) -> "Lookup":
        """With the sources that were named while the answer was made."""

        def widened(stage: S) -> S:
            return replace(stage, sources={**stage.sources, **sources})

        query, unruled = self.query, self.unruled
        return self._replace(
            query=query and widened(query),
            unruled=unruled and unruled._replace(admitted=widened(unruled.admitted)),
        )

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Around each chunk of a stream: nobody should wait long for a reader who has left."""
        if self.lead:
            self.lead.lease.paused_at = time.monotonic()
        yield
        if self.lead:
            self.lead.lease.paused_at = math.inf

    @property
    def withheld(self) -> Result | None:
        """A hit that is held back, to compare with a fresh answer."""
        if self.result is self.found.result or (self.query and self.query.control.refresh):
            return None
        return self.found.result if self.found.result.hit and not self.result.hit else None
