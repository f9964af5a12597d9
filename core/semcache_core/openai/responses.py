"""The wire format of Responses."""

import json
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
PATH = "/responses"
PROMPT_KEYS = ("input", "instructions")
ID_PREFIX = "resp_semcache_"
NO_USAGE = {
    **dict.fromkeys(["input_tokens", "output_tokens", "total_tokens"], 0),
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
# A response repeats these from its request. They are not stored; a hit repeats its own.
_ECHOED = ("instructions", "user", "safety_identifier", "prompt_cache_key", "metadata")
_STREAMED = ("summary", "content", "arguments", "input")  # an item opens with these empty


def request(body: Json) -> Request:
    opening = [Message("system", body["instructions"])] if body.get("instructions") else []
    result = chat_request([*opening, *map(_message, _items(body))])
    format_ = (body.get("text") or {}).get("format") or {"type": "text"}
    # A stored prompt's instructions cannot be read here, so the wording may matter.
    attachments = [*result.attachments, *filter(None, [body.get("prompt")])]
    return replace(
        result, output_schema=format_["type"] != "text" and format_, attachments=attachments
    )


def reply(response: Json) -> tuple[Reply, list[Reported]]:
    parts = [p for item in response["output"] if item["type"] == "message" for p in item["content"]]
    calls = [item for item in response["output"] if item["type"] not in ("message", "reasoning")]
    result = Reply(
        {key: value for key, value in response.items() if key not in ("id", "semcache", *_ECHOED)},
        finish="refused" if any(part["type"] == "refusal" for part in parts) else "complete",
        texts=[
            "".join(part.get("text", "") for part in parts),
            *(c.get("arguments", "") for c in calls),
        ],
        tool_calls=[call.get("name", call["type"]) for call in calls],
    )
    return result, [reported_finish(response) or "unstated"]


def of_text(text: str, body: Json) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {
        "type": "message",
        "id": f"msg_{uuid4().hex}",
        "role": "assistant",
        "status": "completed",
    }
    return {
        "object": "response",
        "model": body.get("model"),
        "status": "completed",
        "output": [message | {"content": content}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": body.get("tools") or [],
        "usage": NO_USAGE,
    }


def fresh(response: Json, body: Json) -> Json:
    renamed = with_new_call_ids(response, [item.get("call_id") for item in response["output"]])
    new = {"id": ID_PREFIX + uuid4().hex, "created_at": int(time.time())}
    return {**renamed, **{key: body.get(key) for key in _ECHOED}, **new}


def drop_reasoning(response: Json, quotes: Callable[[str], bool]) -> None:
    for item in response["output"]:
        for key in ("summary", "content") if item["type"] == "reasoning" else ():
            if any(quotes(part["text"]) for part in item.get(key) or ()):
                item[key] = []


def is_last(data: object) -> bool:
    ends = ("response.completed", "response.incomplete", "response.failed")
    return isinstance(data, dict) and data.get("type") in ends


def assemble(events: list[Json]) -> Json:
    """The latest state of the response, which is "in_progress" if the stream was cut."""
    response: Json = next(event["response"] for event in reversed(events) if "response" in event)
    return response


def events(response: Json, body: Json) -> Iterator[str]:
    opening: Json = {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    steps = [("created", opening), ("in_progress", opening)]
    for index, item in enumerate(response["output"]):
        steps += [(kind, {"output_index": index, **data}) for kind, data in _item_events(item)]
    for number, (kind, data) in enumerate([*steps, ("completed", {"response": response})]):
        event = {"type": f"response.{kind}", "sequence_number": number, **data}
        yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"


def transcript(body: Json, response: Json) -> list[Json]:
    """A request and its answer as input items, without ids for the provider to look up."""
    said = [item for item in response["output"] if item["type"] != "reasoning"]
    return _items(body) + [
        {"role": "assistant", "content": "".join(part["text"] for part in item["content"])}
        if item["type"] == "message"
        else {key: value for key, value in item.items() if key != "id"}
        for item in said
    ]


def continued(body: Json, earlier: list[Json]) -> Json:
    rest = {key: value for key, value in body.items() if key != "previous_response_id"}
    return rest | {"input": earlier + _items(body)}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    own = {"item_id": item.get("id")}
    blanks = {key: type(item[key])() for key in _STREAMED if item.get(key)}
    yield "output_item.added", {"item": item | blanks}
    if item["type"] == "custom_tool_call":
        yield "custom_tool_call_input.delta", own | {"delta": item["input"]}
        yield "custom_tool_call_input.done", own | {"input": item["input"]}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", own | {"delta": item["arguments"]}
        yield (
            "function_call_arguments.done",
            own | {"arguments": item["arguments"], "name": item["name"]},
        )
    for index, part in enumerate(item.get("summary") or ()):
        place = own | {"summary_index": index}
        yield "reasoning_summary_part.added", place | {"part": part | {"text": ""}}
        yield "reasoning_summary_text.delta", place | {"delta": part["text"]}
        yield "reasoning_summary_text.done", place | {"text": part["text"]}
        yield "reasoning_summary_part.done", place | {"part": part}
    for index, part in enumerate(item.get("content") or ()):
        place = own | {"content_index": index}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _items(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _message(item: Json) -> Message:
    if "role" in item:
        return Message(item["role"], item["content"])
    if item.get("type") == "function_call":
        return Message("assistant", "", [(item["call_id"], item["name"], item["arguments"])])
    if item.get("type") == "function_call_output":
        return Message("tool", item["output"], answers=item["call_id"])
    if item.get("type") == "reasoning" and (item.get("id") or item.get("encrypted_content")):
        # Those name it, and a hit may come without its text.
        item = item | {key: [] for key in ("summary", "content") if item.get(key)}
    return Message("item", [item])
