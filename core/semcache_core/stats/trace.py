"""All that the statistics may know of one finished request. An `Event` is its public part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from semcache_core._runtime.vectors import Vector
from semcache_core.policy import Ruling
from semcache_core.types import AlertKind, Request, Result, Usage


@dataclass(frozen=True)
class Trace:
    request: Request
    names: Mapping[str, object]
    result: Result
    withheld: Result | None  # a hit that was held back, to compare with a fresh answer
    ruling: Ruling | None  # None if the request was turned away, as one with a secret is
    scope: str | None
    alerts: frozenset[AlertKind]
    saved: Usage | None  # by a hit, unless an audit spent it again
    spent: Usage | None
    seconds: float  # in the lookup
    seconds_in_all: float
    seconds_saved: float
    recall: Callable[[str], Vector | None] | None  # a text's vector, if it has been made
