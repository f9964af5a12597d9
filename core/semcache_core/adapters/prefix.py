"""The prefix tier: asks the provider to cache the start of a prompt, so a miss costs less."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from semcache_core._runtime.digests import digest
from semcache_core.scope import current_names, partitioning
from semcache_core.types import Request

MARK = {"type": "ephemeral"}
_MOST_MARKS = 4  # Anthropic refuses a request with more


@dataclass(frozen=True)
class Part:
    """The tools, or one message, in the order in which Anthropic reads them."""

    role: str  # "tools", "system", or a speaker
    data: Any  # searched for marks that the user set
    markable: bool = True
    retrieved: bool = False  # it holds documents, which change from call to call


def parts_to_mark(parts: Sequence[Part], top_level_mark: Any = None) -> list[int]:
    """The end of the instructions, and the end of the history before the newest turn."""
    stable = next((i for i, part in enumerate(parts) if part.retrieved), len(parts) - 1)
    usable = [i for i in range(stable) if parts[i].markable]
    instructions = [i for i in usable if parts[i].role in ("tools", "system")]
    own = [list(_marks(part.data)) for part in parts] + [[top_level_mark] if top_level_mark else []]
    # A five-minute mark may not come before a longer-lived one.
    last_long = max(
        (i for i, marks in enumerate(own) if any(mark.get("ttl") == "1h" for mark in marks)),
        default=-1,
    )
    wanted = [i for i in sorted({*instructions[-1:], *usable[-1:]}) if i > last_long and not own[i]]
    return wanted[: max(0, _MOST_MARKS - sum(map(len, own)))]


def prompt_cache_key(request: Request) -> str:
    """Equal for a scope's requests that open alike, so that OpenAI routes them together."""
    names = partitioning({**current_names(), **request.names})
    # Only the opening: documents or a timestamp further down should not change the route.
    return digest(
        names, request.model, request.parameters.get("tools"), (request.system or "")[:1000]
    )


def _marks(data: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(data, Mapping):
        if isinstance(data.get("cache_control"), Mapping):
            yield data["cache_control"]
        data = list(data.values())
    if isinstance(data, list | tuple):
        for item in data:
            yield from _marks(item)
