"""`CachedLLM`: any LlamaIndex LLM, behind the cache.

All of an LLM's methods end in one of eight: chat and complete, plain or streamed, sync or async.
Those eight are cached. The others run as the inner LLM wrote them, on a copy whose eight lead
here, so the provider gets the very request that it would have got without us.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage, LLMMetadata
from llama_index.core.callbacks import CallbackManager
from llama_index.core.llms import LLM
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.prompts import BasePromptTemplate
from pydantic import BaseModel, PrivateAttr, SerializationInfo, model_serializer

from llamaindex_semcache.exchange import LLMExchange, Prompt, Purpose
from llamaindex_semcache.instrumentation import instrument
from llamaindex_semcache.prefix import with_prefix_cache
from llamaindex_semcache.replies import Response, Stream, replay
from semcache_core import SemanticCache, SetupError
from semcache_core.adapters import CallContext, Steps, arun, call, core_of, run

_BASIC = [a + s + verb for a in ("", "a") for s in ("", "stream_") for verb in ("chat", "complete")]
_ANSWERING = ("text_qa", "refine", "summary")  # the types of LlamaIndex's own answer prompts


def _higher(name: str) -> Any:
    def method(self: "CachedLLM", *args: Any, **kwargs: Any) -> Any:
        return run(self._run_higher(name, args, kwargs))

    async def async_method(self: "CachedLLM", *args: Any, **kwargs: Any) -> Any:
        return await arun(self._run_higher(name, args, kwargs))

    return async_method if name.startswith("a") else method


class CachedLLM(FunctionCallingLLM):
    """`prefix_cache` asks Anthropic or OpenAI to cache the start of the prompt on a miss."""

    _llm: LLM = PrivateAttr()
    _cache: SemanticCache = PrivateAttr()
    _prefix_cache: bool = PrivateAttr()
    _purpose: Purpose | None = PrivateAttr(None)

    def __init__(self, llm: LLM, cache: object, *, prefix_cache: bool = False) -> None:
        if not isinstance(llm, LLM):
            raise SetupError(f"CachedLLM takes a LlamaIndex LLM, not {type(llm).__name__}.")
        if isinstance(llm, StructuredLLM):
            raise SetupError("Wrap first: CachedLLM(llm, cache).as_structured_llm(...).")
        super().__init__(**{name: getattr(llm, name) for name in LLM.model_fields})
        self._llm = llm._llm if isinstance(llm, CachedLLM) else llm
        self._cache, self._prefix_cache = core_of(cache), prefix_cache
        instrument()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self._llm, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """LlamaIndex sets the callback manager on us, but only the inner LLM's calls are spend."""
        if name.startswith("_") or name in LLM.model_fields:
            super().__setattr__(name, value)
        if not name.startswith("_") and (llm := (self.__pydantic_private__ or {}).get("_llm")):
            setattr(llm, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), prefix_cache=self._prefix_cache), (self._llm, self._cache)

    @model_serializer(mode="wrap")
    def custom_model_dump(self, handler: Any, info: SerializationInfo) -> dict[str, Any]:
        """An `IngestionPipeline` tells its steps apart by this, so it holds the inner LLM."""
        return {**handler(self), "llm": self._llm.model_dump(mode=info.mode)}

    @classmethod
    def class_name(cls) -> str:
        return "CachedLLM"

    @property
    def metadata(self) -> LLMMetadata:
        return self._llm.metadata

    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return run(self._answer("chat", messages, kwargs))

    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return await arun(self._answer("achat", messages, kwargs))

    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return run(self._answer("complete", prompt, kwargs | {"formatted": formatted}))

    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return await arun(self._answer("acomplete", prompt, kwargs | {"formatted": formatted}))

    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return self._stream("stream_chat", messages, kwargs)

    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> Any:
        return self._stream("astream_chat", messages, kwargs)

    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return self._stream("stream_complete", prompt, kwargs | {"formatted": formatted})

    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> Any:
        return self._stream("astream_complete", prompt, kwargs | {"formatted": formatted})

    predict, apredict = _higher("predict"), _higher("apredict")
    stream, astream = _higher("stream"), _higher("astream")
    structured_predict = _higher("structured_predict")
    astructured_predict = _higher("astructured_predict")
    stream_structured_predict = _higher("stream_structured_predict")
    astream_structured_predict = _higher("astream_structured_predict")
    chat_with_tools, achat_with_tools = _higher("chat_with_tools"), _higher("achat_with_tools")
    stream_chat_with_tools = _higher("stream_chat_with_tools")
    astream_chat_with_tools = _higher("astream_chat_with_tools")
    predict_and_call, apredict_and_call = _higher("predict_and_call"), _higher("apredict_and_call")

    def get_tool_calls_from_response(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("get_tool_calls_from_response")(*args, **kwargs)

    def _prepare_chat_with_tools(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._llm, "_prepare_chat_with_tools_compat")(*args, **kwargs)  # noqa: B009

    def as_structured_llm(self, output_cls: type[BaseModel], **kwargs: Any) -> StructuredLLM:
        return _UncountedStructuredLLM(llm=self, output_cls=output_cls, **kwargs)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        other = super().model_copy(
            update={k: v for k, v in (update or {}).items() if k in LLM.model_fields}, deep=deep
        )
        if update:
            other._llm = self._llm.model_copy(update=update)
        return other

    def for_purpose(self, purpose: Purpose) -> "CachedLLM":
        other = self.model_copy()
        other._purpose = purpose
        return other

    def _run_higher(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Steps[Any]:
        purpose = _purpose_of(args, kwargs, self._purpose or Purpose())
        ours, stand_in = self.for_purpose(purpose), copy.copy(self._llm)
        vars(stand_in).update({basic: getattr(ours, basic) for basic in _BASIC})
        return (yield from call(partial(getattr(stand_in, name), *args, **kwargs)))

    def _answer(self, method: str, prompt: Prompt, arguments: dict[str, Any]) -> Steps[Response]:
        exchange, ask = self._prepare(method, prompt, arguments)
        return exchange.answer(call(lambda: ask(self._llm)))

    def _stream(self, method: str, prompt: Prompt, arguments: dict[str, Any]) -> Any:
        exchange, ask = self._prepare(method, prompt, arguments)
        stream = exchange.astream if method.startswith("a") else exchange.stream
        chunks = Stream(lambda chunk: exchange.mark(chunk, exchange.details))
        return stream(lambda: ask(chunks.overhearing(self._llm)), replay, chunks.whole, chunks.add)

    def _prepare(
        self, method: str, prompt: Prompt, arguments: dict[str, Any]
    ) -> tuple[LLMExchange, Callable[[LLM], Any]]:
        prompt = prompt if isinstance(prompt, str) else list(prompt)  # a chat memory may grow
        exchange = LLMExchange(
            self._cache, self._llm, prompt, arguments, self._purpose or Purpose()
        )

        def ask(llm: LLM) -> Any:
            sent: Prompt = prompt
            options = arguments
            if self._prefix_cache:
                sent, options = with_prefix_cache(self._llm, prompt, arguments, exchange)
            return getattr(llm, method)(sent, **options)

        return exchange, ask


class _UncountedStructuredLLM(StructuredLLM):
    """LlamaIndex's own reports each call as spend, whether or not the inner LLM was asked."""

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.llm, name, value) if name == "callback_manager" else super().__setattr__(
            name, value
        )

    def model_post_init(self, context: Any) -> None:
        vars(self)["callback_manager"] = CallbackManager()


def _purpose_of(args: Sequence[Any], kwargs: dict[str, Any], outer: Purpose) -> Purpose:
    given = [*args, kwargs.get("prompt"), kwargs.get("output_cls")]
    template = next((a for a in given if isinstance(a, BasePromptTemplate)), None)
    output = next((a for a in given if isinstance(a, type) and issubclass(a, BaseModel)), None)
    values = {**(template.kwargs if template else {}), **kwargs}
    question = values.pop("query_str", None)
    return replace(
        outer,
        question=question if isinstance(question, str) else outer.question,
        fillings=[*outer.fillings, *(value for value in values.values() if isinstance(value, str))],
        answering=bool(template and template.metadata.get("prompt_type") in _ANSWERING),
        output_schema=output.model_json_schema() if output else None,
        call_context=outer.call_context or CallContext(),
    )
