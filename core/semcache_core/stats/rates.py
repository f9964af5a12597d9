"""Shares with their 95% intervals."""

import math
from dataclasses import dataclass

from semcache_core.types import Z95


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float
    count: int
    of: int

    def scaled(self, factor: float) -> "Rate":
        return Rate(self.value * factor, self.low * factor, self.high * factor, self.count, self.of)

    def __format__(self, spec: str) -> str:
        """With a format such as ".1%" it reads like the plain shares beside it."""
        return format(self.value, spec) if spec else str(self)

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def rate(count: float, of: float) -> Rate | None:
    """With Wilson's interval, which holds up near zero. None, never 0, if nothing was measured."""
    if not of:
        return None
    share, spread = count / of, Z95**2 / of
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    low, high = (centre - half if count else 0.0), (centre + half if count < of else 1.0)
    return Rate(share, low, high, int(count), int(of))


def corrected(found: Rate, false_alarms: Rate, least_sensitivity: float) -> Rate:
    """The true share behind what a fallible test has `found` (Rogan and Gladen, 1978).

    The interval of the difference is Newcombe's. Its high end allows for cases that were missed.
    """
    if false_alarms.value >= least_sensitivity:  # the test tells nothing
        return Rate(found.value, 0, 1, found.count, found.of)
    excess = found.value - false_alarms.value
    below = math.hypot(found.value - found.low, false_alarms.high - false_alarms.value)
    above = math.hypot(found.high - found.value, false_alarms.value - false_alarms.low)
    value, low = (max(share, 0) / (1 - false_alarms.value) for share in (excess, excess - below))
    high = (max(excess, 0) + above) / (least_sensitivity - false_alarms.value)
    return Rate(value, low, min(high, 1), found.count, found.of)


def shown(measured: Rate | float | None) -> str:
    if measured is None:
        return "not measured yet"
    return str(measured) if isinstance(measured, Rate) else f"{measured:.1%}"
