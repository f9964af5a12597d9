"""The kill switch, as flags in the store."""

from semcache_core.scope import Names, checked

OFF = "off:"
NAME_IN_USE = "name:"  # followed by a name that requests to this store have carried
DISABLED = "the cache is disabled"


def off_flag(intent: str | None) -> str:
    return OFF if intent is None else f"{OFF}{checked({'intent': intent})['intent']}"


def off_flags(intent: str | None, names: Names) -> set[str]:
    """Any of these stops a request of this intent with these names."""
    return {OFF, f"{OFF}{intent or ''}"}
