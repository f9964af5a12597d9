"""The kill switch, as flags in the store."""

from semcache_core.scoping import checked

OFF = "off:"


def off_flag(intent: str | None) -> str:
    return OFF if intent is None else f"{OFF}{checked({'intent': intent})['intent']}"


def off_flags(intent: str | None) -> set[str]:
    """Any of these stops a request of this intent."""
    return {off_flag(None), off_flag(intent)}
