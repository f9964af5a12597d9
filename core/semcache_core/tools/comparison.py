"""`compare`: why two questions match, or do not."""

from dataclasses import dataclass
from typing import Any

from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed
from semcache_core.types import Outcome, Request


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
