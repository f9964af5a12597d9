"""Splits a list of messages into the question and all the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any

from semcache_core.types import Request

_TEXT_BLOCKS = ("text", "input_text", "output_text")
_BLOCKS_WITH_PASSING_IDS = ("tool_use", "tool_call", "function_call", "tool_result")
_PASSING = ("id", "call_id", "tool_use_id", "tool_call_id", "index", "cache_control")


@dataclass(frozen=True)
class Message:
    role: str
    content: str | Sequence[str | Mapping[str, Any]]
    calls: Sequence[tuple[str | None, str, Any]] = ()  # id, tool, arguments
    answers: str | None = None  # the id of the call whose result this is
    extra: Mapping[str, Any] = field(default_factory=dict)  # all else that the model reads


def chat_request(messages: Iterable[Message]) -> Request:
    call_numbers: dict[str, int] = {}
    turns = [_turn(message, call_numbers) for message in messages]
    for earlier, turn in pairwise(turns):
        if _is_observation(earlier, turn):
            turn["role"] = "tool"
    opening = list(takewhile(_is_plain_system, turns))
    system = "\n\n".join(turn["content"] for turn in opening) or None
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
        attachments=[] if isinstance(asked["content"], str) else asked["content"],
        parameters={"speaker": speaker} if speaker else {},
    )


def _turn(message: Message, call_numbers: dict[str, int]) -> dict[str, Any]:
    """A message as the model reads it, with tool calls numbered instead of named by id."""

    def number(call_id: str | None) -> int | None:
        return call_numbers.setdefault(call_id, len(call_numbers) + 1) if call_id else None

    content: Any = message.content
    if not isinstance(content, str):
        content = list(map(_block, content))
        if all(block.get("type") == "text" for block in content):
            content = _text(content)
    details = {
        **message.extra,
        "calls": [[number(id_), name, arguments] for id_, name, arguments in message.calls],
        "answers": number(message.answers),
    }
    return {**{k: v for k, v in details.items() if v}, "role": message.role, "content": content}


def _block(block: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(block, str) or block.get("type") in _TEXT_BLOCKS:
        return {"type": "text", "text": block if isinstance(block, str) else block["text"]}
    if block.get("type") in _BLOCKS_WITH_PASSING_IDS:  # elsewhere an id may name a file
        return {key: value for key, value in block.items() if key not in _PASSING}
    return dict(block)


def _is_observation(earlier: dict[str, Any], turn: dict[str, Any]) -> bool:
    """A ReAct agent sends a tool's result as the user's turn, though it is no question."""
    return (
        (earlier["role"], turn["role"]) == ("assistant", "user")
        and _text(turn["content"]).startswith("Observation:")
        and "Action Input:" in _text(earlier["content"])
    )


def _is_plain_system(turn: dict[str, Any]) -> bool:
    plain = len(turn) == 2 and isinstance(turn["content"], str)
    return plain and turn["role"] in ("system", "developer")


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block.get("type") == "text")
