"""Reads how a reply ended, and tells a model that never says from a stream that was cut."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from semcache_core._runtime.digests import digest
from semcache_core.types import Finish

# "unstated": the reply has a place for the reason, and it is empty.
Reported = Finish | Literal["unstated"] | None

_KEYS = """normalized_finish_reason finish_reason stop_reason done_reason stopReason finishReason
    status""".split()
_NESTING = ("choices", "candidates", "response", "delta")
_MEANINGS: dict[Finish, str] = {
    "complete": "stop end_turn stop_sequence complete completed eos eos_token tool_call tool_calls "
    "tool_use function_call",
    "truncated": "length max_tokens max_output_tokens incomplete",
    "cut": "in_progress",
    "refused": "refusal content_filter safety",
    "failed": "error failed",
}


def reported_finish(raw: object) -> Reported:
    """The finish reason in a provider's response, chunk or metadata, whichever its dialect."""
    stated = [part[key] for part in _parts(raw) for key in _KEYS if key in part]
    reason = next(filter(None, stated), None)
    if reason is None:
        return "unstated" if stated else None
    word = str(getattr(reason, "value", reason)).lower()
    return next((finish for finish, words in _MEANINGS.items() if word in words.split()), "other")


def _parts(raw: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(raw, list):
        for item in raw:
            yield from _parts(item)
    elif isinstance(raw, Mapping | BaseModel):
        yield (part := dict(raw))
        yield from _parts([part.get(key) for key in _NESTING])


class Finishes:
    def __init__(self) -> None:
        self._reporting: set[str] = set()

    def settle(self, model: object, reported: Sequence[Reported], *, streamed: bool) -> Finish:
        """The worst finish among a reply's choices. Silence is a cut if a reason was due."""
        name = digest(model)
        stated = [finish for finish in reported if finish is not None and finish != "unstated"]
        if stated:
            self._reporting.add(name)
        if len(stated) < len(reported) and (
            name in self._reporting or (streamed and "unstated" in reported)
        ):
            return "cut"
        return next((finish for finish in stated if finish != "complete"), "complete")
