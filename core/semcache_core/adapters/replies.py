"""What makes a replayed answer a new one: fresh ids, no spend, and the match's details."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from semcache_core.types import Result, Usage

_OF_ONE_CALL = ("id", "headers", "request_id", "semcache")
_SPEND = re.compile(r"usage|eval_count|cost|_tokens$")
_CALL_ID_KEYS = ("id", "call_id", "tool_call_id")
_ARGUMENT_KEYS = ("args", "input", "tool_kwargs")


def match_details(hit: Result) -> dict[str, Any]:
    names = (
        "hit",
        "outcome",
        "reason",
        "distance",
        "matched",
        "age",
        "entry_id",
        "intent",
        "match",
        "observation",
    )
    return {name: getattr(hit, name) for name in names}


def usage_in(raw: object) -> Usage | None:
    """Token counts from OpenAI's, Anthropic's or LangChain's usage object."""
    counts = _mapping(raw)
    read = counts.get("prompt_tokens") or counts.get("input_tokens") or 0
    written = counts.get("completion_tokens") or counts.get("output_tokens") or 0
    for key in ("prompt_tokens_details", "input_tokens_details", "input_token_details"):
        counts |= _mapping(counts.get(key))
    # Anthropic's own count of input leaves these two out; the others' include them.
    apart = [counts.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation")]
    cached = apart[0] or counts.get("cached_tokens") or counts.get("cache_read") or 0
    caching = apart[1] or counts.get("cache_write_tokens") or counts.get("cache_creation") or 0
    return Usage(read + sum(apart), written, cached, caching) if read or written else None


def without_spend(details: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in details.items() if key not in _OF_ONE_CALL}
    return {key: zeroed(value) if _SPEND.search(key) else value for key, value in kept.items()}


def zeroed(value: Any) -> Any:
    if isinstance(value, dict | BaseModel):
        return {key: zeroed(item) for key, item in dict(value).items()}
    return 0 if isinstance(value, int | float) else value


def with_new_call_ids(data: Any, call_ids: Iterable[str | None]) -> Any:
    """A copy with other tool call ids, since agents pair calls and results by id."""
    new = {old: f"call_{uuid4().hex[:24]}" for old in call_ids if old}

    def renamed(value: Any, key: str = "") -> Any:
        if isinstance(value, dict) and key not in _ARGUMENT_KEYS:
            return {k: renamed(item, k) for k, item in value.items()}
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return new.get(value, value) if key in _CALL_ID_KEYS and isinstance(value, str) else value

    return renamed(data)


def _mapping(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping | BaseModel) else {}
