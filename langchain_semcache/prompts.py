"""Translates LangChain's messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from semcache_core import Request
from semcache_core.adapters.conversation import Message, chat_request

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}


def request_of(messages: Iterable[Mapping[str, Any]]) -> Request:
    """From each message's fields."""
    return chat_request(map(_message, messages))


def serialized_request(prompt: str) -> Request | None:
    """From the string that a cache is given; None if that is not a list of messages."""
    try:
        return request_of([message["kwargs"] for message in json.loads(prompt)])
    except (ValueError, TypeError, KeyError):
        return None


def _message(fields: Mapping[str, Any]) -> Message:
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    extra = dict(
        fields.get("additional_kwargs", {}), name=fields.get("name"), status=fields.get("status")
    )
    return Message(
        fields.get("role") or _ROLES.get(fields["type"], fields["type"]),
        fields.get("content", ""),
        [(call.get("id"), call["name"], call["args"]) for call in calls],
        fields.get("tool_call_id"),
        {key: value for key, value in extra.items() if key not in ("parsed", "tool_calls")},
    )
