"""The wire format of Chat Completions."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from uuid import uuid4

from semcache_core import Reply, Request
from semcache_core.adapters import (
    Message,
    Reported,
    chat_request,
    reported_finish,
    with_new_call_ids,
)

Json = dict[str, Any]
PATH = "/chat/completions"
PROMPT_KEYS = ("messages",)
LAST_EVENT = re.compile(rb"^data: ?\[DONE\]")
NO_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
_NOT_EXTRA = ("role", "content", "tool_calls", "tool_call_id", "parsed", "annotations")
_SENT_WHOLE = ("role", "id", "type", "finish_reason")


def request(body: Json) -> Request:
    messages = [
        Message(
            message["role"],
            message.get("content") or "",
            [(call["id"], *_called(call)) for call in message.get("tool_calls") or ()],
            message.get("tool_call_id"),
            {key: value for key, value in message.items() if key not in _NOT_EXTRA},
        )
        for message in body["messages"]
    ]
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


def assemble(chunks: list[Json]) -> Json:
    """The completion that a stream adds up to."""
    if any("error" in chunk for chunk in chunks):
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
    chunks = []
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if delta.get("tool_calls"):
            delta["tool_calls"] = [{**c, "index": i} for i, c in enumerate(delta["tool_calls"])]
        blank: Json = {"index": choice["index"], "delta": {}, "finish_reason": None}
        chunks += [
            head | {"choices": [blank | {"delta": {"role": "assistant"}}]},
            head
            | {
                "choices": [
                    blank | {"delta": delta | {"role": None}, "logprobs": choice.get("logprobs")}
                ]
            },
            head | {"choices": [blank | {"finish_reason": choice.get("finish_reason") or "stop"}]},
        ]
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": completion["usage"]})
    for data in [*map(json.dumps, chunks), "[DONE]"]:
        yield f"data: {data}\n\n"


def _merged(pieces: list[Any], key: str = "") -> Any:
    """Join the pieces of one field: text is appended, and items with one index are one item."""
    pieces = [piece for piece in pieces if piece is not None]
    match pieces:
        case []:
            return None
        case [str(), *_]:
            return next(filter(None, pieces), "") if key in _SENT_WHOLE else "".join(pieces)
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


def _calls(message: Json) -> list[Json]:
    legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
    return message.get("tool_calls") or legacy


def _called(call: Json) -> tuple[str, str]:
    tool = call.get("function") or call["custom"]
    return tool["name"], tool.get("arguments") or tool.get("input") or ""
