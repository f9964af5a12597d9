"""`cached`: a chat model whose streams go through the cache too."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, Generation
from langchain_core.runnables import (
    Runnable,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from pydantic import Field

from langchain_semcache.calls import Call, current_run_manager
from langchain_semcache.exchange import ModelExchange
from langchain_semcache.generations import as_chunk
from langchain_semcache.prefix import with_prefix_cache
from langchain_semcache.runs import watch_runs
from semcache_core import SemanticCache, SetupError
from semcache_core._runtime.steps import Steps, arun, call, current_task, run
from semcache_core._runtime.workers import inside_cache
from semcache_core.adapters import CallContext
from semcache_core.adapters.exchange import core_of

_SHARED_FIELDS = ("name", "callbacks", "tags", "metadata", "verbose", "profile", "output_version")


def cached(model: Runnable[Any, Any], cache: object, *, prefix_cache: bool = False) -> Any:
    """Wrap a chat model, also one that has tools or structured output already.

    `prefix_cache` asks Anthropic or OpenAI to cache the start of the prompt on a miss.
    """
    core = core_of(cache)
    watch_runs()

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


def _delegated(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.inner, name)(*args, **kwargs)


class CachedChatModel(BaseChatModel):
    """Calls the inner model's own methods, so that handlers see one run, and its usage once."""

    inner: BaseChatModel
    core: SemanticCache = Field(exclude=True)
    prefix_cache: bool = False
    call_context: CallContext | None = Field(None, exclude=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name in CachedChatModel.model_fields
        super().__setattr__(name, value) if own else setattr(self.inner, name, value)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        own = {k: v for k, v in (update or {}).items() if k in CachedChatModel.model_fields}
        if theirs := {k: v for k, v in (update or {}).items() if k not in own}:
            own["inner"] = self.inner.model_copy(update=theirs)
        return super().model_copy(update=own, deep=deep)

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        return _with_models(self.inner.bind_tools(tools, **kwargs), self._around)

    def with_structured_output(self, schema: Any = None, **kwargs: Any) -> Any:
        return _with_models(self.inner.with_structured_output(schema, **kwargs), self._around)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[AIMessageChunk]:
        return BaseChatModel.stream(self._here(), *args, **kwargs)

    def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[AIMessageChunk]:
        return BaseChatModel.astream(self._here(), *args, **kwargs)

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
        for chunk in exchange.stream(lambda: run(ask()), _replay, _merge):
            yield _own_copy(chunk)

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
        async with aclosing(exchange.astream(lambda: arun(ask()), _replay, _merge)) as chunks:
            async for chunk in chunks:
                yield _own_copy(chunk)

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
        exchange = ModelExchange(
            self.core, Call(self.inner, messages, arguments, manager), self.call_context
        )

        def ask() -> Steps[Any]:
            sent, options = messages, arguments
            if self.prefix_cache:
                sent, options = with_prefix_cache(self.inner, messages, arguments, exchange)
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

    def _here(self) -> "CachedChatModel":
        return self.model_copy(update={"call_context": CallContext()})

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


def _with_models(runnable: Any, change: Callable[[BaseChatModel], BaseChatModel]) -> Any:
    """The runnable with its chat models changed, or the very same one if it has none."""
    if isinstance(runnable, BaseChatModel):
        return change(runnable)
    if isinstance(runnable, RunnableWithFallbacks):
        first, *rest = (_with_models(other, change) for other in runnable.runnables)
        return runnable.model_copy(update={"runnable": first, "fallbacks": rest})
    if isinstance(runnable, RunnableBindingBase):
        parts = {"bound": runnable.bound}
    elif isinstance(runnable, RunnableSequence):
        parts = {"first": runnable.first}
    elif isinstance(runnable, RunnableParallel) and "raw" in runnable.steps__:
        raw = _with_models(runnable.steps__["raw"], change)
        return runnable.model_copy(update={"steps__": {**runnable.steps__, "raw": raw}})
    else:
        return runnable
    changed = {name: _with_models(part, change) for name, part in parts.items()}
    return (
        runnable
        if all(changed[n] is parts[n] for n in parts)
        else runnable.model_copy(update=changed)
    )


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


def _own_copy(chunk: ChatGenerationChunk) -> ChatGenerationChunk:
    """LangChain and the application change what we yield, and we have yet to store it."""
    return chunk.model_copy(update={"message": chunk.message.model_copy()})
