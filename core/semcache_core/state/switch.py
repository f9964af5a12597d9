"""The kill switch, as flags in the store."""

from semcache_core.scope import checked

OFF = "off:"
DISABLED = "the cache is disabled"


def off_flag(intent: str | None) -> str:
    return OFF if intent is None else f"{OFF}{checked({'intent': intent})['intent']}"


def off_flags(intent: str | None) -> set[str]:
    """Any of these stops a request of this intent."""
    return {OFF, f"{OFF}{intent or ''}"}
