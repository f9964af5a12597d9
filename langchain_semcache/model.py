"""`cached`: a chat model whose streams go through the cache too."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from langchain_core.language_models import BaseChatModel, BaseLanguageModel, LanguageModelInput
from langchain_core.language_models.chat_models import (
    _format_ls_structured_output,
    generate_from_stream,
)
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, Generation
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import ensure_config, merge_configs
from pydantic import Field

from langchain_semcache.exchange import ModelExchange
from langchain_semcache.generations import as_chunk
from langchain_semcache.runs import Call, Lineage, current_run_manager, enclosing_configs, runs
from semcache_core import SemanticCache, SetupError
from semcache_core.adapters import (
    MARK,
    CallContext,
    Part,
    Steps,
    arun,
    call,
    core_of,
    current_task,
    inside_cache,
    parts_to_mark,
    prompt_cache_key,
    run,
)

_SHARED_FIELDS = ("name", "callbacks", "tags", "metadata", "verbose", "profile", "output_version")


def cached(model: Runnable[Any, Any], cache: object, *, prefix_cache: bool = False) -> Any:
    """Wrap a chat model, also one that has tools or structured output already.

    `prefix_cache` asks Anthropic or OpenAI to cache the start of the prompt on a miss.
    """
    core = core_of(cache)

    def wrapped(inner: BaseChatModel) -> "CachedChatModel":
        inner = inner.inner if isinstance(inner, CachedChatModel) else inner
        shared = {name: getattr(inner, name) for name in _SHARED_FIELDS}
        return CachedChatModel(
            inner=inner, core=core, prefix_cache=prefix_cache, cache=False, **shared
        )

    result = _with_models(model, wrapped)
    if result is model:
        raise SetupError("cached() takes a chat model. For others, use set_llm_cache(SemCache()).")
    return result


def call_of(
    runnable: Any, messages: LanguageModelInput, config: RunnableConfig | None, arguments: Any
) -> Call:
    """The model call that `runnable.invoke` would make, through any tools or schema bound to it."""
    while not isinstance(runnable, BaseLanguageModel):
        if isinstance(runnable, RunnableBindingBase):
            config = merge_configs(runnable.config, config)
            arguments = {**runnable.kwargs, **arguments}
        if not (parts := _parts(runnable)):
            raise SetupError("Give a model, not a chain. Its messages are prompt.invoke(inputs).")
        runnable = parts[0]
    model: Any = runnable.inner if isinstance(runnable, CachedChatModel) else runnable
    value = model._convert_input(messages)
    arguments = dict(arguments)
    schema = _format_ls_structured_output(arguments.pop("ls_structured_output_format", None))
    configs = [*enclosing_configs(), config or {}, {"metadata": model.metadata}]
    lineage = Lineage(configs, schema.get("ls_structured_output_format"))
    prompt = value.to_messages() if isinstance(model, BaseChatModel) else value.to_string()
    return Call(model, prompt, arguments, None, lineage)


def _delegated(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.inner, name)(*args, **kwargs)


def _from_here(name: str) -> Any:
    def method(self: "CachedChatModel", input: Any, config: Any = None, **kwargs: Any) -> Any:
        configs = [*enclosing_configs(), ensure_config(config)]
        here = self.model_copy(update={"call_context": CallContext(), "call_configs": configs})
        return getattr(BaseChatModel, name)(here, input, config, **kwargs)

    return method


class CachedChatModel(BaseChatModel):
    """Calls the inner model's own methods, so that handlers see one run, and its usage once."""

    inner: BaseChatModel
    core: SemanticCache = Field(exclude=True)
    prefix_cache: bool = False
    skips: bool = False  # `cache` has been set to False
    call_context: CallContext | None = Field(None, exclude=True)
    call_configs: list[Any] = Field([], exclude=True, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cache":  # the field stays False, or LangChain would look up a second time
            self.skips, self.core = value is False, getattr(value, "core", self.core)
        elif name.startswith("_") or name in CachedChatModel.model_fields:
            super().__setattr__(name, value)
        else:
            setattr(self.inner, name, value)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        own = {k: v for k, v in (update or {}).items() if k in CachedChatModel.model_fields}
        if theirs := {k: v for k, v in (update or {}).items() if k not in own}:
            own["inner"] = self.inner.model_copy(update=theirs)
        copy = super().model_copy(deep=deep)
        for name, value in own.items():
            setattr(copy, name, value)
        return copy

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        return _with_models(self.inner.bind_tools(tools, **kwargs), self._around)

    def with_structured_output(self, schema: Any = None, **kwargs: Any) -> Any:
        return _with_models(self.inner.with_structured_output(schema, **kwargs), self._around)

    # These start only when they are read, which may be outside the caller's scope and config.
    stream = _from_here("stream")
    astream = _from_here("astream")
    _chat_model_stream_v3 = _from_here("_chat_model_stream_v3")
    _achat_model_stream_v3 = _from_here("_achat_model_stream_v3")

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        return run(self._answer("_generate", messages, run_manager, kwargs | {"stop": stop}))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await arun(
            self._answer("_agenerate", messages, run_manager, kwargs | {"stop": stop})
        )

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        exchange, ask = self._prepare(
            "_stream",
            messages,
            run_manager or current_run_manager(self),
            kwargs | {"stop": stop},
        )
        details = [exchange.details]
        for chunk in exchange.stream(lambda: run(ask()), _replay, _merge):
            yield _own_copy(chunk, details)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        exchange, ask = self._prepare(
            "_astream",
            messages,
            run_manager or current_run_manager(self),
            kwargs | {"stop": stop},
        )
        details = [exchange.details]
        async with aclosing(exchange.astream(lambda: arun(ask()), _replay, _merge)) as chunks:
            async for chunk in chunks:
                yield _own_copy(chunk, details)

    def _answer(
        self,
        method: str,
        messages: list[BaseMessage],
        manager: Any,
        arguments: dict[str, Any],
    ) -> Steps[ChatResult]:
        exchange, ask = self._prepare(method, messages, manager, arguments)
        return exchange.answer(
            ask(), lambda hit: ChatResult.model_construct(generations=hit), _generations
        )

    def _prepare(
        self,
        method: str,
        messages: list[BaseMessage],
        manager: Any,
        arguments: dict[str, Any],
    ) -> tuple[ModelExchange, Callable[[], Steps[Any]]]:
        """The exchange, and the steps that ask the inner model."""
        lineage = runs.lineage(manager) if manager else Lineage([*enclosing_configs(), {}, {}])
        *configs, own = lineage.configs
        configs = [*(self.call_configs or configs), own]
        if self.skips:
            configs.append({"metadata": {"semcache": {"skip": True}}})
        lineage = replace(lineage, configs=configs)
        model_call = Call(self.inner, messages, arguments, manager, lineage)
        exchange = ModelExchange(self.core, model_call, self.call_context)

        def ask() -> Steps[Any]:
            sent, options = messages, arguments
            if self.prefix_cache:
                sent, options = _with_prefix_cache(self.inner, messages, arguments, exchange)
            function = getattr(self.inner, method)
            # LangChain itself tells the handlers of each chunk that we yield.
            if "generate" in method and "run_manager" in inspect.signature(function).parameters:
                options = options | {"run_manager": None if inside_cache() else manager}
            if limiter := self.inner.rate_limiter:
                yield from call(
                    limiter.aacquire if (yield from current_task()) else limiter.acquire
                )
            return (yield from call(partial(function, sent, **options)))

        return exchange, ask

    def _around(self, inner: BaseChatModel) -> "CachedChatModel":
        return self.model_copy(update={"inner": inner})

    @property
    def _llm_type(self) -> str:
        return self.inner._llm_type

    _should_stream = _delegated("_should_stream")
    _should_use_protocol_streaming = _delegated("_should_use_protocol_streaming")
    _requires_finish_signal = _delegated("_requires_finish_signal")
    _get_invocation_params = _delegated("_get_invocation_params")
    _get_ls_params = _delegated("_get_ls_params")
    _combine_llm_outputs = _delegated("_combine_llm_outputs")
    get_token_ids = _delegated("get_token_ids")
    get_num_tokens_from_messages = _delegated("get_num_tokens_from_messages")


def _parts(runnable: object) -> list[Any]:
    """The runnables within this one that are given its input, and may be models."""
    match runnable:
        case RunnableBindingBase():
            return [runnable.bound]
        case RunnableSequence():
            return [runnable.first]
        case RunnableWithFallbacks():
            return list(runnable.runnables)
        case RunnableParallel() if "raw" in runnable.steps__:  # `include_raw=True`
            return [runnable.steps__["raw"]]
    return []


def _with_models(runnable: Any, change: Callable[[BaseChatModel], BaseChatModel]) -> Any:
    """The runnable with its chat models changed, or the very same one if it has none."""
    if isinstance(runnable, BaseChatModel):
        return change(runnable)
    parts = _parts(runnable)
    changed = [_with_models(part, change) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return runnable
    update: dict[str, Any]
    match runnable:
        case RunnableWithFallbacks():
            update = {"runnable": changed[0], "fallbacks": changed[1:]}
        case RunnableParallel():
            update = {"steps__": {**runnable.steps__, "raw": changed[0]}}
        case _:
            update = {"first" if isinstance(runnable, RunnableSequence) else "bound": changed[0]}
    return runnable.model_copy(update=update)


def _generations(result: ChatResult) -> list[Generation]:
    for generation in result.generations if len(result.generations) == 1 else ():
        # As LangChain is about to do, and has done by the time that it updates a cache.
        generation.message.response_metadata = {
            **(result.llm_output or {}),
            **generation.message.response_metadata,
        }
    return list(result.generations)


def _replay(hit: list[Generation]) -> list[ChatGenerationChunk]:
    return [
        as_chunk(generation) for generation in hit[:1] if isinstance(generation, ChatGeneration)
    ]


def _merge(chunks: list[ChatGenerationChunk]) -> list[Generation]:
    return list(generate_from_stream(iter(chunks)).generations)


def _own_copy(chunk: ChatGenerationChunk, details: list[dict[str, Any]]) -> ChatGenerationChunk:
    """LangChain and the application change what we yield, and we have yet to store it.

    Only the first chunk takes the details, since adding chunks would join their texts.
    """
    metadata = chunk.message.response_metadata | ({"semcache": details.pop()} if details else {})
    message = chunk.message.model_copy(update={"response_metadata": metadata})
    return chunk.model_copy(update={"message": message})


def _with_prefix_cache(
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
    tools = arguments.get("tools") or []
    documents = [document.page_content for document in exchange.call.lineage.documents]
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
