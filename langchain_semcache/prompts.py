"""Splits the prompt that LangChain hands to a cache into the question and all the rest."""

import json
from itertools import takewhile
from typing import Any

from semcache_core import Request

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_BLOCKS_WITH_PASSING_IDS = ("text", "tool_use", "tool_call", "function_call", "tool_result")
_PASSING_IDS = ("id", "call_id", "tool_use_id", "index")


def chat_request(prompt: str) -> Request | None:
    """None if the prompt is not a list of messages."""
    try:
        messages = [message["kwargs"] for message in json.loads(prompt)]
    except (ValueError, TypeError, KeyError):
        return None
    call_numbers: dict[str, int] = {}
    turns = [_turn(message, call_numbers) for message in messages]
    opening = list(takewhile(_is_plain_system, turns))
    system = "\n\n".join(_text(turn["content"]) for turn in opening) or None
    turns = turns[len(opening) :]
    asked = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
    question = _text(asked["content"]) if asked else ""
    if asked is None or asked is not turns[-1]:
        return Request(question, system=system, history=turns, continuation=True)
    speaker = {key: value for key, value in asked.items() if key not in ("role", "content")}
    return Request(
        question,
        system=system,
        history=turns[:-1],
        attachments=[] if _only_text(asked["content"]) else asked["content"],
        parameters={"speaker": speaker} if speaker else {},
    )


def _turn(message: dict[str, Any], call_numbers: dict[str, int]) -> dict[str, Any]:
    """A message as the model reads it: no usage, and tool calls numbered instead of named by id."""

    def number(call_id: str | None) -> int | None:
        return call_numbers.setdefault(call_id, len(call_numbers) + 1) if call_id else None

    calls = [*message.get("tool_calls", ()), *message.get("invalid_tool_calls", ())]
    extra = message.get("additional_kwargs", {})
    details = {
        "name": message.get("name"),
        "calls": [[number(call.get("id")), call["name"], call["args"]] for call in calls],
        "answers": number(message.get("tool_call_id")),
        "status": message.get("status"),
        "extra": {k: v for k, v in extra.items() if v and k not in ("parsed", "tool_calls")},
    }
    content = message.get("content", "")
    return {
        "role": message.get("role") or _ROLES.get(message["type"], message["type"]),
        "content": content if isinstance(content, str) else list(map(_block, content)),
        **{key: value for key, value in details.items() if value},
    }


def _block(block: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(block, str):
        return {"type": "text", "text": block}
    if block.get("type") in _BLOCKS_WITH_PASSING_IDS:  # elsewhere an id may name a file
        return {key: value for key, value in block.items() if key not in _PASSING_IDS}
    return block


def _is_plain_system(turn: dict[str, Any]) -> bool:
    return turn["role"] == "system" and len(turn) == 2 and _only_text(turn["content"])


def _only_text(content: str | list[dict[str, Any]]) -> bool:
    return isinstance(content, str) or all(block.get("type") == "text" for block in content)


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block.get("type") == "text")
