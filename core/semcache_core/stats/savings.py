"""What each tier saved, in tokens and at the user's prices."""

from dataclasses import dataclass, field

from semcache_core.options import Price
from semcache_core.types import Usage


@dataclass(frozen=True)
class Saving:
    tokens: int = 0
    cost: float | None = None  # None: no price was given
    counted_by: dict[str, int] = field(default_factory=dict)  # provider, tiktoken or estimate


def of_a_hit(usage: Usage, price: Price | None) -> Saving:
    tokens = usage.input + usage.output
    cost = (usage.input * price.input + usage.output * price.output) / 1e6 if price else None
    return Saving(tokens, cost, {usage.counted_by: tokens})


def of_a_prefix(usage: Usage, price: Price | None) -> Saving:
    """Net of what writing the prefix cost, so it can be negative."""
    cost = None
    if price and price.cached_input is not None and (usage.cached or usage.cache_write):
        premium = 0 if price.cache_write is None else price.cache_write - price.input
        cost = (
            usage.cached * (price.input - price.cached_input) - usage.cache_write * premium
        ) / 1e6
    return Saving(usage.cached, cost, {usage.counted_by: usage.cached})
