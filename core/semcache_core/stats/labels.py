"""The slices of the statistics that a request falls in."""

from bisect import bisect
from collections.abc import Mapping

from semcache_core.policy import NOT_ENGLISH
from semcache_core.stats.trace import Trace

AGES = ("under 1 min", "1 to 10 min", "10 to 60 min", "1 to 24 h", "over 24 h")
DISTANCE_STEP = 0.05
_AGE_LIMITS = (60, 600, 3600, 86400)


def labels_of(trace: Trace) -> dict[str, str]:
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
