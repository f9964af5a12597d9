"""Turns LangChain's generations into plain data, and plain data into fresh generations."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any, cast
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    message_to_dict,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, Generation
from pydantic import BaseModel

from semcache_core import Reply
from semcache_core.adapters import (
    Reported,
    reported_finish,
    usage_in,
    with_new_call_ids,
    without_spend,
)

# What providers echo of the request or its sender. Ollama's `context` is the prompt in tokens.
_OF_THE_ASKER = ("user", "safety_identifier", "prompt_cache_key", "context", "ResponseMetadata")
_REASONING = ("thinking", "reasoning", "reasoning_content", "reasoning_details")
_TWICE = re.compile(r"^(\w+?)\1+$")
_BYTES = "semcache:bytes"


def to_reply(generations: Sequence[Generation], output_schema: Any) -> tuple[Reply, list[Reported]]:
    messages = [g.message for g in generations if isinstance(g, ChatGeneration)]
    carrier = output_schema and output_schema["schema"].get("title")
    called = [call["name"] for message in messages for call in _tool_calls(message)]
    reply = Reply(
        [_packed(_to_data(generation)) for generation in generations],
        texts=[_readable(generation) for generation in generations],
        tool_calls=[name for name in called if name != carrier],
        usage=usage_in(getattr(messages[0], "usage_metadata", None)) if messages else None,
    )
    return reply, [_finish(generation) for generation in generations]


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
        for data in _unpacked(answer)
    ]


def mark(generation: Generation, details: dict[str, Any]) -> None:
    if isinstance(generation, ChatGeneration):
        generation.message.response_metadata["semcache"] = details
        if details["outcome"] == "semantic":
            _drop_reasoning(generation.message)
    else:
        info = generation.generation_info or {}
        generation.generation_info = {**info, "semcache": details}


def as_chunk(generation: ChatGeneration) -> ChatGenerationChunk:
    fields = {name: value for name, value in generation.message if name != "type"}
    return ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))


def _drop_reasoning(message: BaseMessage) -> None:
    """It was about another asker's wording, and often quotes it.

    Providers want it back whole with a tool's result, so there it counts as part of the answer.
    """
    if _tool_calls(message) or not _reasoning(message):
        return
    for name in _REASONING:
        message.additional_kwargs.pop(name, None)
    if isinstance(message.content, list):
        message.content = [
            {"type": block["type"], "id": block["id"], "summary": []} if thought else block
            for block in cast(list[Any], message.content)
            # OpenAI refuses a history in which the item with that id is missing.
            if not (thought := isinstance(block, dict) and block.get("type") in _REASONING)
            or "id" in block
        ]


def _reasoning(message: BaseMessage) -> str:
    """What can be read of it."""
    blocks = [b.get("reasoning") for b in message.content_blocks if b["type"] == "reasoning"]
    extras = map(message.additional_kwargs.get, _REASONING)
    own = [b.get("thinking") for b in message.content if isinstance(b, dict)]
    texts = (text for text in (*blocks, *extras, *own) if text and isinstance(text, str))
    return "\n".join(dict.fromkeys(texts))


def _packed(value: Any) -> Any:
    """As JSON data. Signed or redacted reasoning comes as bytes."""
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_packed, value))
    return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _BYTES in value:
        return base64.b64decode(value[_BYTES])
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    return list(map(_unpacked, value)) if isinstance(value, list) else value


def _finish(generation: Generation) -> Reported:
    if isinstance(message := getattr(generation, "message", None), AIMessage):
        kinds = [block.get("type") for block in message.content if isinstance(block, dict)]
        if message.additional_kwargs.get("refusal") or "refusal" in kinds:
            return "refused"
        if message.invalid_tool_calls:
            return "failed"
    # Adding chunks joins their texts, so a reason that was sent twice reads "stopstop".
    details = {
        key: _TWICE.sub(r"\1", value) if key.endswith("reason") and type(value) is str else value
        for key, value in _details(generation).items()
    }
    # An integration that names its provider also passes finish reasons on.
    return reported_finish(details) or ("unstated" if "model_provider" in details else None)


def _to_data(generation: Generation) -> dict[str, Any]:
    info = generation.generation_info and _shareable(generation.generation_info)
    if not isinstance(generation, ChatGeneration):
        return {"text": generation.text, "info": info}
    message = generation.message
    extra = dict(message.additional_kwargs)
    if isinstance(extra.get("parsed"), BaseModel):
        # As the model wrote it: a dump of the object would lose aliases and be validated twice.
        extra["parsed"] = json.loads(message.text)
    update = {"additional_kwargs": extra, "response_metadata": _shareable(_details(generation))}
    return {"message": message_to_dict(message.model_copy(update=update)), "info": info}


def _shareable(details: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in without_spend(details).items() if key not in _OF_THE_ASKER}


def _fresh(data: dict[str, Any], parse_as: object) -> BaseMessage:
    call_ids = [call["id"] for call in data["data"].get("tool_calls", ())]
    message = messages_from_dict([with_new_call_ids(data, call_ids)])[0]
    message.id = f"lc_run--{uuid4()}-0"  # LangGraph merges messages that share an id
    message.response_metadata = _shareable(message.response_metadata) | {"id": message.id}
    if isinstance(message, AIMessage):
        message.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    if (
        message.additional_kwargs.get("parsed") is not None
        and isinstance(parse_as, type)
        and issubclass(parse_as, BaseModel)
    ):
        message.additional_kwargs["parsed"] = parse_as.model_validate_json(message.text)
    return message


def _readable(generation: Generation) -> str:
    if not (isinstance(generation, ChatGeneration) and (calls := _tool_calls(generation.message))):
        return generation.text
    written = "".join(json.dumps(call, ensure_ascii=False) for call in calls)
    return _reasoning(generation.message) + generation.text + written


def _tool_calls(message: BaseMessage) -> list[dict[str, Any]]:
    calls = [{"name": c["name"], "args": c["args"]} for c in getattr(message, "tool_calls", ())]
    return calls or list(filter(None, [message.additional_kwargs.get("function_call")]))


def _details(generation: Generation) -> dict[str, Any]:
    metadata = (
        generation.message.response_metadata if isinstance(generation, ChatGeneration) else {}
    )
    return {**(generation.generation_info or {}), **metadata}
