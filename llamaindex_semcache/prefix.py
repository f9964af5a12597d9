"""Applies the prefix tier to a LlamaIndex call."""

from typing import Any

from llama_index.core.base.llms.types import MessageRole
from llama_index.core.llms import LLM

from llamaindex_semcache.exchange import LLMExchange, Prompt
from llamaindex_semcache.identity import made_by
from semcache_core.adapters import MARK, Part, parts_to_mark, prompt_cache_key


def with_prefix_cache(
    llm: LLM, prompt: Prompt, arguments: dict[str, Any], exchange: LLMExchange
) -> tuple[Prompt, dict[str, Any]]:
    request = exchange.request
    extra_body = request.parameters.get("extra_body") or {}
    if made_by(llm, "openai"):
        if "prompt_cache_key" in {**request.parameters, **extra_body}:
            return prompt, arguments
        return prompt, arguments | {"prompt_cache_key": prompt_cache_key(request)}
    # `cache_idx` marks every message up to it, so the user has taken charge.
    if not made_by(llm, "anthropic") or isinstance(prompt, str):
        return prompt, arguments
    if getattr(llm, "cache_idx", None) is not None or "system" in extra_body:
        return prompt, arguments

    def part(role: str, text: str, data: Any = None) -> Part:
        flat = " ".join(text.split())
        return Part(role, data, bool(flat), any(opening in flat for opening in exchange.retrieved))

    tools = arguments.get("tools") or []
    system = "\n".join(m.content or "" for m in prompt if m.role == MessageRole.SYSTEM)
    turns = [message for message in prompt if message.role != MessageRole.SYSTEM]
    parts = [Part("tools", tools, bool(tools)), part("system", system)]
    # A mark inside a tool result is not allowed, and that is where the integration would put it.
    parts += [
        part(
            m.role.value,
            (m.content or "") if m.role in ("user", "assistant") else "",
            m.model_dump(),
        )
        for m in turns
    ]
    for index in parts_to_mark(parts, request.parameters.get("cache_control")):
        if index == 0:
            arguments = arguments | {"tools": [*tools[:-1], tools[-1] | {"cache_control": MARK}]}
        elif index == 1:  # the integration sends the system prompt as a string, which takes no mark
            blocks = [{"type": "text", "text": system, "cache_control": MARK}]
            arguments = arguments | {"extra_body": {**extra_body, "system": blocks}}
        else:
            turn = turns[index - 2]
            marked = turn.model_copy(
                update={"additional_kwargs": turn.additional_kwargs | {"cache_control": MARK}}
            )
            prompt = [marked if message is turn else message for message in prompt]
    return prompt, arguments
