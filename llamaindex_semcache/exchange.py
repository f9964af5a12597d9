"""One chat or completion call of a LlamaIndex LLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock
from llama_index.core.llms import LLM

from llamaindex_semcache import replies
from llamaindex_semcache.identity import identified
from llamaindex_semcache.instrumentation import note_call, retrieved_within
from llamaindex_semcache.replies import Raw, Response
from semcache_core import Reply, Request, SemanticCache
from semcache_core.adapters import (
    CallContext,
    Exchange,
    Message,
    Reported,
    Steps,
    around,
    chat_request,
)

Prompt = str | Sequence[ChatMessage]


@dataclass(frozen=True)
class Purpose:
    """What a method above `chat` knows, and the messages no longer show."""

    question: str | None = None
    fillings: Sequence[str] = ()
    answering: bool = False
    output_schema: Mapping[str, Any] | None = None
    call_context: CallContext | None = None
    details: dict[str, Any] = field(default_factory=dict)  # of its latest model call


class LLMExchange(Exchange[Response]):
    def __init__(
        self,
        cache: SemanticCache,
        llm: LLM,
        prompt: Prompt,
        arguments: Mapping[str, Any],
        purpose: Purpose,
    ) -> None:
        super().__init__(cache, purpose.call_context)
        self._llm, self._prompt, self._arguments, self._purpose = llm, prompt, arguments, purpose
        self._policy = cache.options.policy
        texts = [prompt] if isinstance(prompt, str) else (m.content or "" for m in prompt)
        self.retrieved = retrieved_within(texts)
        note_call(self)

    def describe(self) -> Steps[Request]:
        prompt, purpose = self._prompt, self._purpose
        request = (
            Request(prompt) if isinstance(prompt, str) else chat_request(map(_message, prompt))
        )
        if purpose.question:
            request = around(
                request, purpose.question, purpose.fillings, answering=purpose.answering
            )
        request = yield from identified(
            request, self._llm, self._arguments, self._policy.max_temperature
        )
        return replace(
            request,
            endpoint=[*request.endpoint, isinstance(prompt, str)],
            output_schema=purpose.output_schema or request.parameters.get("response_format"),
            sources=dict.fromkeys(id_ for ids in self.retrieved.values() for id_ in ids),
        )

    def restore(self, stored: Any) -> Response:
        return replies.restore(stored, chat=not isinstance(self._prompt, str))

    def mark(self, answer: Response, details: dict[str, Any]) -> None:
        answer.additional_kwargs = answer.additional_kwargs | {"semcache": details}
        if details["hit"] and isinstance(answer.raw, Raw):
            replies.drop_reasoning(answer, self.quotes_another)
            answer.raw["semcache"] = details  # all that an agent's output keeps of the response
        self._purpose.details.update(details)

    def to_reply(self, answer: Response) -> tuple[Reply, Sequence[Reported]]:
        return replies.to_reply(answer, self.request)


def _message(message: ChatMessage) -> Message:
    role, blocks = message.role.value, message.blocks
    role = "tool" if role == "function" else role
    if len(blocks) == 1 and type(blocks[0]) is TextBlock and not message.additional_kwargs:
        return Message(role, blocks[0].text)  # as below, but a long history feels the difference
    calls = [block for block in blocks if isinstance(block, ToolCallBlock)]
    extra = dict(message.additional_kwargs)
    for passing in ("cache_control", *(["tool_calls"] if calls else [])):
        extra.pop(passing, None)
    answers = extra.pop("tool_call_id", None)  # Bedrock lists an assistant's calls here too
    if role == "assistant":  # an answer is the same, whoever gave it
        extra, answers = replies.lasting(extra), None
    # The thinking behind a tool call does not count, since a hit may come without it.
    unread = ("tool_call", "cache", *(["thinking"] if calls else []))
    return Message(
        role,
        [_block(b) for b in blocks if b.block_type not in unread],
        [(call.tool_call_id, call.tool_name, call.tool_kwargs) for call in calls],
        answers,
        extra,
    )


def _block(block: Any) -> dict[str, Any]:
    if block.block_type == "text":
        return {"type": "text", "text": block.text}
    mode = "python" if block.block_type == "thinking" else "json"  # a signature may be bytes
    data = {"type": block.block_type, **block.model_dump(mode=mode)}
    if path := data.get("path"):  # the model will read the file as it is now
        status = Path(path).stat()
        data["version"] = [status.st_mtime_ns, status.st_size]
    return data
