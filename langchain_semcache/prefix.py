"""Applies the prefix tier to a LangChain call."""

from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langchain_semcache.exchange import ModelExchange
from semcache_core.adapters.prefix import MARK, Part, parts_to_mark, prompt_cache_key


def with_prefix_cache(
    model: BaseChatModel,
    messages: list[BaseMessage],
    arguments: dict[str, Any],
    exchange: ModelExchange,
) -> tuple[list[BaseMessage], dict[str, Any]]:
    request = exchange.request
    if model._llm_type in ("openai-chat", "azure-openai-chat"):
        extra = request.parameters.get("extra_body") or {}
        if "prompt_cache_key" in {**request.parameters, **extra}:
            return messages, arguments
        return messages, arguments | {"prompt_cache_key": prompt_cache_key(request)}
    if "anthropic" not in model._llm_type:
        return messages, arguments
    tools, documents = arguments.get("tools") or [], exchange.lineage.documents
    parts = [Part("tools", tools, markable=bool(tools))] + [
        Part(
            m.type, m.content, _last_text(m) is not None, any(text in m.text for text in documents)
        )
        for m in messages
    ]
    messages = list(messages)
    for index in parts_to_mark(parts, request.parameters.get("cache_control")):
        if index == 0:
            arguments = arguments | {"tools": [*tools[:-1], tools[-1] | {"cache_control": MARK}]}
        else:
            messages[index - 1] = _marked(messages[index - 1])
    return messages, arguments


def _blocks(message: BaseMessage) -> list[dict[str, Any]]:
    content = [message.content] if isinstance(message.content, str) else message.content
    return [
        {"type": "text", "text": block} if isinstance(block, str) else block for block in content
    ]


def _last_text(message: BaseMessage) -> int | None:
    """Empty text and thinking cannot take a mark."""
    places = [
        i for i, b in enumerate(_blocks(message)) if b.get("type") == "text" and b["text"].strip()
    ]
    return max(places, default=None)


def _marked(message: BaseMessage) -> BaseMessage:
    last = _last_text(message)
    blocks = [
        b | {"cache_control": MARK} if i == last else b for i, b in enumerate(_blocks(message))
    ]
    return message.model_copy(update={"content": blocks})
