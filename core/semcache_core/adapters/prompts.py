"""Splits a prompt: into its question and the rest, and at the end of its stable prefix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any

from semcache_core._runtime.digests import digest
from semcache_core.scope import current_names, partitioning
from semcache_core.types import Request

MARK = {"type": "ephemeral"}  # asks Anthropic to cache the prompt up to here
_MOST_MARKS = 4  # it refuses a request with more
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
    content: Any = message.content
    if not isinstance(content, str):
        content = list(map(_block, content))
        if all(block.get("type") == "text" for block in content):
            content = _text(content)
    turn = {"role": message.role, "content": content}
    if not (message.calls or message.answers or any(message.extra.values())):
        return turn  # as most of a long history is

    def number(call_id: str | None) -> int | None:
        return call_numbers.setdefault(call_id, len(call_numbers) + 1) if call_id else None

    details = {
        **message.extra,
        "calls": [[number(id_), name, arguments] for id_, name, arguments in message.calls],
        "answers": number(message.answers),
    }
    return {k: v for k, v in details.items() if v} | turn


def _block(block: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(block, str) or block.get("type") in _TEXT_BLOCKS:
        return {"type": "text", "text": block if isinstance(block, str) else block["text"]}
    if block.get("type") in _BLOCKS_WITH_PASSING_IDS:  # elsewhere an id may name a file
        return {key: value for key, value in block.items() if key not in _PASSING}
    return dict(block)


def _is_observation(earlier: dict[str, Any], turn: dict[str, Any]) -> bool:
    """A ReAct agent sends a tool's result as the user's turn, though it is no question."""
    return (
        turn["role"] == "user"
        and earlier["role"] == "assistant"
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
