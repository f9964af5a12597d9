"""The `semcache` details that every adapter puts on its replies."""

from collections.abc import Mapping
from typing import Any

from semcache_core.types import Result

# Not `matched` or `candidates`: they hold what other people asked, and a reply goes to the asker.
_FIELDS = """hit outcome reason distance age entry_id intent stored not_stored_because match
    published observation""".split()
# The keys and attributes that lead from a framework's reply to its details.
_PLACES = """semcache response_metadata message generation_info additional_kwargs raw
    response""".split()
_DEEPEST = 4


def details_of(result: Result) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _FIELDS}


def find_details(reply: object, depth: int = _DEEPEST) -> Mapping[str, Any] | None:
    """The details in a `Result`, in any adapter's reply, or given as they are."""
    if isinstance(reply, Result):
        return details_of(reply)
    if isinstance(reply, Mapping) and "outcome" in reply and "semcache" not in reply:
        return reply
    for place in _PLACES if depth and reply is not None else ():
        inner = reply.get(place) if isinstance(reply, Mapping) else getattr(reply, place, None)
        if details := find_details(inner, depth - 1):
            return details
    return None
