"""What a report plots."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from semcache_core.stats.labels import distance_bin


@dataclass(frozen=True)
class Point:
    x: float
    false_hits: float | None
    false_misses: float | None


@dataclass(frozen=True)
class Match:
    a: str
    b: str
    distance: float
    note: str


@dataclass(frozen=True)
class Evidence:
    by_distance: list[Point]  # had the far distance been x
    far: float
    distances: dict[str, dict[float, int]]  # histograms
    refused: dict[float, int]  # near misses: within the far distance, and not served
    worst: list[Match]
    by_confidence: list[Point] = field(default_factory=list)


def spread(distances: Iterable[float]) -> dict[float, int]:
    return dict(sorted(Counter(distance_bin(d) for d in distances if d <= 2).items()))
