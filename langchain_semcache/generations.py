"""Turns LangChain's generations into plain data, and plain data into fresh generations."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, message_to_dict, messages_from_dict
from langchain_core.outputs import ChatGeneration, Generation
from pydantic import BaseModel

from semcache_core import Reply, Result
from semcache_core.request import Finish, finish_of

_FINISH_KEYS = (
    *("normalized_finish_reason", "finish_reason", "stop_reason", "done_reason"),
    *("stopReason", "finishReason", "status"),
)
_OF_ONE_CALL = ("id", "headers", "request_id", "semcache")
_USAGE = re.compile(r"usage|eval_count|cost")


def reported_finish(generation: Generation) -> Finish | None:
    details = _details(generation)
    if isinstance(generation, ChatGeneration) and isinstance(
        message := generation.message, AIMessage
    ):
        blocks = [block for block in message.content if isinstance(block, dict)]
        if message.additional_kwargs.get("refusal") or any(
            b.get("type") == "refusal" for b in blocks
        ):
            return "refused"
        if message.invalid_tool_calls:
            return "failed"
    return next((finish_of(str(details[key])) for key in _FINISH_KEYS if details.get(key)), None)


def has_place_for_finish(generation: Generation) -> bool:
    """Whether this comes from an integration that passes finish reasons on."""
    return bool(_details(generation).keys() & {"model_provider", "finish_reason"})


def to_reply(generations: Sequence[Generation], finish: Finish, output_schema: Any) -> Reply:
    messages = [g.message for g in generations if isinstance(g, ChatGeneration)]
    carrier = output_schema and output_schema["schema"].get("title")
    called = [call["name"] for message in messages for call in _tool_calls(message)]
    usage = next((m.usage_metadata for m in messages if isinstance(m, AIMessage)), None)
    return Reply(
        [_to_data(generation) for generation in generations],
        finish=finish,
        texts=[_readable(generation) for generation in generations],
        tool_calls=[name for name in called if name != carrier],
        input_tokens=usage["input_tokens"] if usage else 0,
        output_tokens=usage["output_tokens"] if usage else 0,
    )


def restore(answer: Any, *, chat: bool, parse_as: object) -> list[Generation]:
    if isinstance(answer, str):  # published text
        message = {"type": "ai", "data": {"content": answer}}
        answer = [{"message": message, "info": None} if chat else {"text": answer, "info": None}]
    if not answer:
        raise ValueError("no generations")
    return [
        ChatGeneration(message=_fresh(data["message"], parse_as), generation_info=data["info"])
        if "message" in data
        else Generation(text=data["text"], generation_info=data["info"])
        for data in answer
    ]


def mark(generation: Generation, hit: Result) -> None:
    details = {
        name: getattr(hit, name)
        for name in ("hit", "outcome", "reason", "distance", "matched", "age", "entry_id")
    }
    if isinstance(generation, ChatGeneration):
        generation.message.response_metadata["semcache"] = details
    else:
        generation.generation_info = {**(generation.generation_info or {}), "semcache": details}


def _to_data(generation: Generation) -> dict[str, Any]:
    info = generation.generation_info and _without_spend(generation.generation_info)
    if not isinstance(generation, ChatGeneration):
        return {"text": generation.text, "info": info}
    message = generation.message
    extra = dict(message.additional_kwargs)
    if isinstance(extra.get("parsed"), BaseModel):
        # As the model wrote it: a dump of the object would lose aliases and be validated twice.
        extra["parsed"] = json.loads(message.text)
    update = {
        "additional_kwargs": extra,
        "response_metadata": _without_spend(message.response_metadata),
    }
    return {"message": message_to_dict(message.model_copy(update=update)), "info": info}


def _fresh(data: dict[str, Any], parse_as: object) -> BaseMessage:
    """A message with new ids, since graphs merge messages and tool results by id."""
    new_ids = {
        c["id"]: f"call_{uuid4().hex[:24]}" for c in data["data"].get("tool_calls", ()) if c["id"]
    }
    message = messages_from_dict([_renamed(data, new_ids)])[0]
    message.id = f"lc_run--{uuid4()}-0"
    if isinstance(message, AIMessage):
        message.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    if (
        message.additional_kwargs.get("parsed") is not None
        and isinstance(parse_as, type)
        and issubclass(parse_as, BaseModel)
    ):
        message.additional_kwargs["parsed"] = parse_as.model_validate_json(message.text)
    return message


def _renamed(value: Any, new_ids: Mapping[str, str], key: str = "") -> Any:
    if isinstance(value, dict) and key not in ("args", "input"):
        return {k: _renamed(item, new_ids, k) for k, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, new_ids) for item in value]
    return (
        new_ids.get(value, value) if key in ("id", "call_id") and isinstance(value, str) else value
    )


def _without_spend(details: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in details.items() if key not in _OF_ONE_CALL}
    return {key: _zeroed(value) if _USAGE.search(key) else value for key, value in kept.items()}


def _zeroed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _zeroed(item) for key, item in value.items()}
    return 0 if isinstance(value, int | float) else value


def _readable(generation: Generation) -> str:
    calls = _tool_calls(generation.message) if isinstance(generation, ChatGeneration) else []
    return generation.text + "".join(json.dumps(call, ensure_ascii=False) for call in calls)


def _tool_calls(message: BaseMessage) -> list[dict[str, Any]]:
    calls = [{"name": c["name"], "args": c["args"]} for c in getattr(message, "tool_calls", ())]
    return calls or list(filter(None, [message.additional_kwargs.get("function_call")]))


def _details(generation: Generation) -> dict[str, Any]:
    metadata = (
        generation.message.response_metadata if isinstance(generation, ChatGeneration) else {}
    )
    return {**(generation.generation_info or {}), **metadata}
