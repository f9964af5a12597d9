"""Counts, alerts and savings. They know a request only by its `Trace`, once it has ended."""

from bisect import bisect
from collections.abc import Callable, Mapping
from typing import NamedTuple

from semcache_core._runtime.vectors import Vector
from semcache_core.policy import NOT_ENGLISH, Ruling
from semcache_core.types import AlertKind, Request, Result, Usage

AGES = ("under 1 min", "1 to 10 min", "10 to 60 min", "1 to 24 h", "over 24 h")
DISTANCE_STEP = 0.05
_AGE_LIMITS = (60, 600, 3600, 86400)


class Trace(NamedTuple):
    """One finished request. An `Event` is its public part."""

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


def labels_of(trace: Trace) -> dict[str, str]:
    """The slices of the statistics that a request falls in."""
    ruling, result = trace.ruling, trace.withheld or trace.result
    labels = name_labels(trace.names, result.intent, trace.result.arm)
    if "language" not in labels:
        foreign = NOT_ENGLISH in (result.reason, ruling and ruling.reason)
        english = ruling and ruling.intent and ruling.intent.built_in
        labels["language"] = "not English" if foreign else "en" if english else "unknown"
    if result.age is not None:
        labels["age"] = AGES[bisect(_AGE_LIMITS, result.age)]
    if result.distance is not None and result.outcome != "exact":
        labels["distance"] = f"{distance_bin(result.distance):.2f}"
    return labels


def distance_bin(distance: float) -> float:
    return round(float(min(distance, 1) // DISTANCE_STEP) * DISTANCE_STEP, 2)


def name_labels(names: Mapping[str, object], intent: str | None, arm: str | None) -> dict[str, str]:
    language = names.get("language") or names.get("locale")
    tenant = names.get("tenant")
    tenant = "(several)" if isinstance(tenant, list) else tenant  # an erasure could not find a list
    labels = {"tenant": tenant, "intent": intent, "language": language, "arm": arm}
    return {"all": "", **{key: str(value) for key, value in labels.items() if value is not None}}
