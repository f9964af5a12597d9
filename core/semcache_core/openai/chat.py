"""The wire format of Chat Completions."""

import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from uuid import uuid4

from semcache_core.adapters import (
    Message,
    Reported,
    chat_request,
    reported_finish,
    with_new_call_ids,
)
from semcache_core.types import Reply, Request

Json = dict[str, Any]
PATH = "/chat/completions"
PROMPT_KEYS = ("messages",)
NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
_NOT_EXTRA = ("role", "content", "tool_calls", "tool_call_id", "parsed", "annotations")
_SENT_WHOLE = ("role", "id", "type", "severity", "native_finish_reason")
_REASONING = re.compile("reasoning|thinking")


def request(body: Json) -> Request:
    messages = map(_message, body["messages"])
    format_ = body.get("response_format") or {"type": "text"}
    return replace(chat_request(messages), output_schema=format_["type"] != "text" and format_)


def reply(completion: Json) -> tuple[Reply, list[Reported]]:
    messages = [choice["message"] for choice in completion["choices"]]
    calls = [_called(call) for message in messages for call in _calls(message)]
    result = Reply(
        {key: value for key, value in completion.items() if key not in ("id", "semcache")},
        finish="refused" if any(message.get("refusal") for message in messages) else "complete",
        texts=[message.get("content") or "" for message in messages] + [args for _, args in calls],
        tool_calls=[name for name, _ in calls],
    )
    return result, [reported_finish(choice) or "unstated" for choice in completion["choices"]]


def of_text(text: str, body: Json) -> Json:
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    choices = [choice | {"index": index} for index in range(body.get("n") or 1)]
    return {
        "object": "chat.completion",
        "model": body.get("model"),
        "choices": choices,
        "usage": NO_USAGE,
    }


def fresh(completion: Json, body: Json) -> Json:
    ids = [call.get("id") for choice in completion["choices"] for call in _calls(choice["message"])]
    new = {"id": f"chatcmpl-semcache-{uuid4().hex}", "created": int(time.time())}
    return {**with_new_call_ids(completion, ids), **new}


def drop_reasoning(completion: Json, quotes: Callable[[str], bool]) -> None:
    for message in (choice["message"] for choice in completion["choices"]):
        for key in filter(_REASONING.match, message):
            value = message[key]
            # The provider wants signed reasoning back unchanged with a tool's result.
            signed = _calls(message) and "'signature':" in str(value)
            if value and not signed and quotes(str(value)):
                message[key] = type(value)()


def is_last(data: object) -> bool:
    return data == b"[DONE]"


def assemble(chunks: list[Any]) -> Json:
    """The completion that a stream adds up to.

    The SDK's `ChatCompletionStreamState` will not do. It raises on Azure's filter chunks and on
    annotations, doubles a role or an id that a server repeats, and drops late citations.
    """
    chunks = [chunk for chunk in chunks if not is_last(chunk)]
    if any(chunk.get("error") for chunk in chunks):
        raise ValueError("the stream reported an error")
    choices = _merged([chunk.get("choices") or [] for chunk in chunks])
    for choice in choices:
        choice["message"] = {"role": "assistant", "content": None, **choice.pop("delta")}
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
    head = {key: value for chunk in chunks for key, value in chunk.items() if value}
    head.pop("obfuscation", None)
    return {**head, "object": "chat.completion", "choices": choices}


def events(completion: Json, body: Json) -> Iterator[str]:
    head = {**completion, "object": "chat.completion.chunk", "usage": None}
    chunks = [head | {"choices": [p]} for choice in completion["choices"] for p in _pieces(choice)]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": completion["usage"]})
    for data in [*map(json.dumps, chunks), "[DONE]"]:
        yield f"data: {data}\n\n"


def _pieces(choice: Json) -> Iterator[Json]:
    """As a model sends them, since readers branch on what a chunk holds."""
    said = {key: value for key, value in choice["message"].items() if value and key != "role"}
    calls = [call | {"index": i} for i, call in enumerate(said.pop("tool_calls", ()))]
    reasoning = {key: said.pop(key) for key in list(said) if _REASONING.match(key)}
    blank: Json = {"index": choice["index"], "delta": {}, "finish_reason": None}
    yield blank | {"delta": {"role": "assistant"}}
    if reasoning:
        yield blank | {"delta": reasoning}
    if said:
        yield blank | {"delta": said, "logprobs": choice.get("logprobs")}
    yield from (blank | {"delta": {"tool_calls": [call]}} for call in calls)
    rest = {key: value for key, value in choice.items() if key not in ("message", "logprobs")}
    yield blank | rest | {"finish_reason": choice.get("finish_reason") or "stop"}


def _merged(pieces: list[Any], key: str = "") -> Any:
    """Join the pieces of one field: text is appended, and items with one index are one item."""
    pieces = [piece for piece in pieces if piece is not None]
    match pieces:
        case []:
            return None
        case _ if key == "finish_reason":  # a filter may object after the model has stopped
            reasons = list(filter(None, pieces))
            bad = (r for r in reasons if reported_finish({key: r}) != "complete")
            return next(bad, next(iter(reasons), None))
        case [str(), *_] if key in _SENT_WHOLE or (key == "name" and len(set(pieces)) == 1):
            return next(filter(None, pieces), "")
        case [str(), *_]:
            return "".join(pieces)
        case [dict(), *_]:
            keys = dict.fromkeys(k for piece in pieces for k in piece)
            return {k: _merged([piece.get(k) for piece in pieces], k) for k in keys}
        case [list(), *_] if key in ("", "tool_calls"):
            groups: dict[int, list[Any]] = {}
            for item in (item for piece in pieces for item in piece):
                groups.setdefault(item["index"], []).append(item)
            return [_merged(groups[index]) for index in sorted(groups)]
        case [list(), *_]:
            return [item for piece in pieces for item in piece]
    return pieces[-1]


def _message(message: Json) -> Message:
    role, content = message["role"], message.get("content") or ""
    if len(message) == 2 and content:  # as below, but a long history feels the difference
        return Message(role, content)
    return Message(
        role,
        content,
        [(call["id"], *_called(call)) for call in message.get("tool_calls") or ()],
        message.get("tool_call_id"),
        {key: value for key, value in message.items() if _is_extra(key, message)},
    )


def _is_extra(key: str, message: Json) -> bool:
    """The reasoning behind a tool call does not count, since a hit may come without it."""
    return key not in _NOT_EXTRA and not (message.get("tool_calls") and _REASONING.match(key))


def _calls(message: Json) -> list[Json]:
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    return message.get("tool_calls") or legacy


def _called(call: Json) -> tuple[str, str]:
    tool = call.get("function") or call["custom"]
    return tool["name"], tool.get("arguments") or tool.get("input") or ""
