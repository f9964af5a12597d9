"""One chat or completion call of a LlamaIndex LLM."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    MessageRole,
    TextBlock,
    ToolCallBlock,
)
from llama_index.core.llms import LLM
from pydantic_core import to_jsonable_python

from llamaindex_semcache.identity import identify
from llamaindex_semcache.nodes import retrieved_within
from semcache_core import Reply, Request, SemanticCache
from semcache_core.adapters import (
    CallContext,
    Exchange,
    Message,
    Reported,
    Steps,
    around,
    chat_request,
    reported_finish,
    usage_in,
    with_new_call_ids,
    without_spend,
)

Response = ChatResponse | CompletionResponse
# One response, or a stream's last chunks: the very last has the text, any may say why it ended.
Ending = list[Response]


@dataclass(frozen=True)
class Purpose:
    """What a method above `chat` knows, and the messages no longer show."""

    question: str | None = None
    fillings: Sequence[str] = ()
    answering: bool = False
    output_schema: Mapping[str, Any] | None = None
    call_context: CallContext | None = None
    exchanges: list["LLMExchange"] = field(default_factory=list)


class _Raw(dict[str, Any]):
    """Stands for the provider's response, which is read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a cached response has no raw.{name}")
        return self[name]


class LLMExchange(Exchange[Ending]):
    def __init__(
        self,
        cache: SemanticCache,
        llm: LLM,
        prompt: str | Sequence[ChatMessage],
        arguments: Mapping[str, Any],
        purpose: Purpose,
    ) -> None:
        super().__init__(cache, purpose.call_context)
        self._llm, self._prompt, self._arguments, self._purpose = llm, prompt, arguments, purpose
        texts = [prompt] if isinstance(prompt, str) else [m.content or "" for m in prompt]
        self.retrieved = retrieved_within(texts)
        purpose.exchanges.append(self)

    def describe(self) -> Steps[Request]:
        prompt, purpose = self._prompt, self._purpose
        request = (
            Request(prompt) if isinstance(prompt, str) else chat_request(map(_message, prompt))
        )
        if purpose.question:
            request = around(
                request, purpose.question, purpose.fillings, answering=purpose.answering
            )
        endpoint, parameters = yield from identify(self._llm, self._arguments)
        return replace(
            request,
            model=str(parameters["model"]),
            endpoint=[*endpoint, isinstance(prompt, str)],
            parameters={**parameters, **request.parameters},
            output_schema=purpose.output_schema or parameters.get("response_format"),
            sources=dict.fromkeys(id_ for ids in self.retrieved.values() for id_ in ids),
        )

    def restore(self, stored: Any) -> Ending:
        if isinstance(stored, str):  # published text
            stored = {"text": stored, "message": {"role": "assistant", "content": stored}}
        if isinstance(self._prompt, str):
            return [CompletionResponse.model_validate(stored)]
        call_ids = [block.get("tool_call_id") for block in stored["message"].get("blocks", ())]
        return [ChatResponse.model_validate(with_new_call_ids(stored, call_ids))]

    def mark(self, answer: Ending, details: dict[str, Any]) -> None:
        answer[-1].additional_kwargs["semcache"] = details
        if not details["hit"]:
            return
        usage = _Raw(prompt_tokens=0, completion_tokens=0, total_tokens=0)
        answer[0].raw = _Raw(usage=usage, choices=[_Raw(finish_reason="stop")])

    def to_reply(self, answer: Ending) -> tuple[Reply, Sequence[Reported]]:
        last = answer[-1]
        data = last.model_dump(mode="json", include={"text", "logprobs"})
        data["additional_kwargs"] = without_spend(last.additional_kwargs)
        texts, called = [data.get("text", "")], []
        if isinstance(last, ChatResponse):
            calls = [block for block in last.message.blocks if isinstance(block, ToolCallBlock)]
            extra = without_spend(last.message.additional_kwargs)
            if (extra.get("tool_calls") or extra.get("function_call")) and not calls:
                raise ValueError("tool calls in a provider's own types cannot be restored")
            if "tool_calls" in extra:
                extra["tool_calls"] = to_jsonable_python(extra["tool_calls"])
            blocks = [block.model_dump(mode="json") for block in last.message.blocks]
            data["message"] = {
                "role": last.message.role.value,
                "blocks": blocks,
                "additional_kwargs": extra,
            }
            texts = [
                (last.message.content or "") + "".join(json.dumps(c.tool_kwargs) for c in calls)
            ]
            carrier = (self._purpose.output_schema or {}).get("title")
            called = [call.tool_name for call in calls if call.tool_name != carrier]
        raws = [response.raw for response in reversed(answer)]
        usage = next(filter(None, (usage_in(_field(raw, "usage")) for raw in raws)), None)
        finish = reported_finish(
            [*raws, last.additional_kwargs, data.get("message", {}).get("additional_kwargs")]
        )
        return Reply(data, texts=texts, tool_calls=called, usage=usage), [finish]


def ending(chunks: list[Response]) -> Ending:
    """Most LLMs put the whole text so far in each chunk, but the reader goes by the deltas."""
    last, text = chunks[-1].model_copy(), "".join(chunk.delta or "" for chunk in chunks)
    if text and isinstance(last, CompletionResponse):
        last.text = text
    elif text and isinstance(last, ChatResponse) and text != last.message.content:
        others = [block for block in last.message.blocks if block.block_type != "text"]
        last.message = last.message.model_copy(update={"blocks": [*others, TextBlock(text=text)]})
    return [*chunks[-3:-1], last]


def _message(message: ChatMessage) -> Message:
    calls = [block for block in message.blocks if isinstance(block, ToolCallBlock)]
    extra = dict(message.additional_kwargs)
    for passing in ("cache_control", *(["tool_calls"] if calls else [])):
        extra.pop(passing, None)
    answers = extra.pop("tool_call_id", None)
    return Message(
        "tool" if message.role == MessageRole.FUNCTION else message.role.value,
        [_block(b) for b in message.blocks if b.block_type not in ("tool_call", "cache")],
        [(call.tool_call_id, call.tool_name, call.tool_kwargs) for call in calls],
        answers,
        without_spend(extra) if message.role == MessageRole.ASSISTANT else extra,
    )


def _block(block: Any) -> dict[str, Any]:
    data = {"type": block.block_type, **block.model_dump(mode="json")}
    if path := data.get("path"):  # the model will read the file as it is now
        status = Path(path).stat()
        data["version"] = [status.st_mtime_ns, status.st_size]
    return data


def _field(raw: object, name: str) -> object:
    return raw.get(name) if isinstance(raw, Mapping) else getattr(raw, name, None)
