"""What makes a replayed answer a new one: fresh ids and no spend."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from semcache_core.types import Usage

_OF_ONE_CALL = ("id", "headers", "request_id", "semcache")
_SPEND = re.compile(r"usage|eval_count|cost|_tokens$")
_CALL_ID_KEYS = ("id", "call_id", "tool_call_id")
_ARGUMENT_KEYS = ("args", "input", "tool_kwargs")


def usage_in(raw: object) -> Usage | None:
    """Token counts from a provider's or a framework's usage object."""
    counts = _mapping(raw)
    for key in ("prompt_tokens_details", "input_tokens_details", "input_token_details"):
        counts |= _mapping(counts.get(key))

    def count(pattern: str) -> int:
        return sum(n for k, n in counts.items() if isinstance(n, int) and re.fullmatch(pattern, k))

    # Anthropic's and Bedrock's own counts of input leave these two out; the others' include them.
    read = count("cache_read_input_tokens|cacheReadInputTokens")
    written = count("cache_creation_input_tokens|cacheWriteInputTokens")
    input_ = count("prompt_tokens") or count("input_tokens|inputTokens|prompt_token_count")
    output = count("completion_tokens") or count(
        "output_tokens|outputTokens|(candidates|thoughts)_token_count"
    )
    # LangChain puts the service tier before a name, and splits a write by its lifetime.
    cached = read or count(r"cached_tokens|cached_content_token_count|(\w+_)?cache_read")
    caching = (
        written
        or count(r"cache_write_tokens|(\w+_)?cache_creation")
        or count(r"ephemeral_\w+_input_tokens")
    )
    return Usage(input_ + read + written, output, cached, caching) if input_ or output else None


def without_spend(details: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in details.items() if key not in _OF_ONE_CALL}
    return {key: _zeroed(value) if _SPEND.search(key) else value for key, value in kept.items()}


def _zeroed(value: Any) -> Any:
    if isinstance(value, dict | BaseModel):
        return {key: _zeroed(item) for key, item in dict(value).items()}
    return 0 if isinstance(value, int | float) else value


def with_new_call_ids(data: Any, call_ids: Iterable[str | None]) -> Any:
    """A copy with other tool call ids, since agents pair calls and results by id."""
    new = {old: f"call_{uuid4().hex[:24]}" for old in call_ids if old}

    def renamed(value: Any, key: str = "") -> Any:
        if isinstance(value, dict) and key not in _ARGUMENT_KEYS:
            return {k: renamed(item, k) for k, item in value.items()}
        if isinstance(value, list) and key not in _ARGUMENT_KEYS:
            return [renamed(item, key) for item in value]
        return new.get(value, value) if key in _CALL_ID_KEYS and isinstance(value, str) else value

    return renamed(data)


def _mapping(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping | BaseModel) else {}
