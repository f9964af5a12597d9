"""`SemCache`: LangChain's cache interface over the core's request path."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal

from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import LanguageModelInput
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import Runnable, RunnableConfig

from langchain_semcache import generations
from langchain_semcache.exchange import ModelExchange, configured, serialized_request
from langchain_semcache.model import call_of
from langchain_semcache.runs import Call, current_call, enclosing_configs, runs
from semcache_core import Request, Result, SemanticCache, SetupError, Stats
from semcache_core.adapters import Steps, arun, call, current_task, details_of, run
from semcache_core.stores import Location

# LangChain ends a model's string with the call's sorted arguments, and `stop` is always there.
_MADE_BY_LANGCHAIN = re.compile(r"\('stop', ")
_TEMPERATURE = re.compile(r"""["']temperature["'][:,] (\d+(?:\.\d+)?)""")


class SemCache(BaseCache):
    """Takes a `SemanticCache`, or the arguments to make one. The core is `.core`."""

    def __init__(self, url: "SemanticCache | Location" = None, **options: Any) -> None:
        if isinstance(url, SemanticCache) and options:
            raise SetupError(f"Give {', '.join(options)} to SemanticCache(...), not beside it.")
        self.core = url if isinstance(url, SemanticCache) else SemanticCache(url, **options)

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        return run(self.core.pipeline.failing_open(self._lookup(prompt, llm_string)))

    async def alookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        return await arun(self.core.pipeline.failing_open(self._lookup(prompt, llm_string)))

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        run(self.core.pipeline.failing_open(self._update(prompt, llm_string, return_val)))

    async def aupdate(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        await arun(self.core.pipeline.failing_open(self._update(prompt, llm_string, return_val)))

    def clear(self, **kwargs: Any) -> None:
        """Remove every entry or, given conditions, those that `invalidate` would."""
        if kwargs:
            self.core.invalidate(**kwargs)
        else:
            self.core.clear()

    async def aclear(self, **kwargs: Any) -> None:
        await asyncio.to_thread(self.clear, **kwargs)

    def invalidate(self, **conditions: Any) -> int:
        """Remove the entries that meet all conditions, as `SemanticCache.invalidate` does."""
        return self.core.invalidate(**conditions)

    async def ainvalidate(self, **conditions: Any) -> int:
        return await self.core.ainvalidate(**conditions)

    def stats(self, last: Literal["hour", "day", "week"] | None = None) -> Stats:
        return self.core.stats(last)

    def explain(
        self,
        question: Runnable[Any, Any] | LanguageModelInput | Request | None = None,
        messages: LanguageModelInput | None = None,
        config: RunnableConfig | None = None,
        *,
        model: Runnable[Any, Any] | None = None,
        **arguments: Any,
    ) -> Result:
        """What the cache would do, and why. The model is not called, and nothing is recorded.

        `explain(model, messages, config)` is about `model.invoke(messages, config)`, and so is
        `explain(messages, model=model)`. A question alone goes to `SemanticCache.explain`.
        """
        asked: Any = messages or question
        model = question if isinstance(question, Runnable) else model
        if model is None and isinstance(question, str | Request) and messages is None:
            return self.core.explain(question, **arguments)
        if model is None or isinstance(asked, Runnable | Request | None):
            raise SetupError("explain() takes a model and then its messages, or a question alone.")
        exchange = ModelExchange(self.core, call_of(model, asked, config, arguments))
        return self.core.explain(run(exchange.describe()))

    def _lookup(self, prompt: str, llm_string: str) -> Steps[list[Generation] | None]:
        if (model_call := current_call(prompt, llm_string)) is None:
            return (yield from self._direct_lookup(prompt, llm_string))
        misses, exchange = _Misses.of(model_call, self), ModelExchange(self.core, model_call)
        try:
            found = yield from exchange.begin()
        except BaseException:
            misses.give_up()
            raise
        if found:
            yield from self.core.pipeline.failing_open(_replay_tokens(model_call, found[0]))
            return found
        misses.waiting.append(exchange)
        if model_call.chat and isinstance(task := (yield from current_task()), asyncio.Task):
            # Handlers hear of a failure only when the whole batch has ended.
            task.add_done_callback(lambda _: misses.give_up())
        return None

    def _update(self, prompt: str, llm_string: str, answers: Sequence[Generation]) -> Steps[None]:
        if (model_call := current_call(prompt, llm_string)) is None:
            yield from self._direct_update(prompt, llm_string, answers)
        elif (misses := _Misses.of(model_call, self)).waiting:
            yield from misses.waiting.pop(0).finish(lambda: list(answers), streamed=misses.streamed)

    def _direct_lookup(self, prompt: str, llm_string: str) -> Steps[list[Generation] | None]:
        restore = partial(generations.restore, chat=False, parse_as=None)
        result = yield from self.core.pipeline.lookup(
            _direct_request(self.core, prompt, llm_string), restore=restore
        )
        for generation in result.answer or ():
            if isinstance(generation, ChatGeneration):  # plain ones must come back equal
                generations.mark(generation, details_of(result))
        return result.answer if result.hit else None

    def _direct_update(
        self, prompt: str, llm_string: str, answers: Sequence[Generation]
    ) -> Steps[None]:
        reply, reported = generations.to_reply(answers, None)
        # For all we know, it was streamed.
        finish = self.core.pipeline.finishes.settle(llm_string, reported, streamed=True)
        yield from self.core.pipeline.store(
            _direct_request(self.core, prompt, llm_string), replace(reply, finish=finish)
        )


class _Misses(BaseCallbackHandler):
    """The misses of one call. It lives among the call's handlers, to hear of its failure."""

    run_inline = True

    def __init__(self, cache: SemCache) -> None:
        self.cache = cache
        self.waiting: list[ModelExchange] = []  # in the order in which their answers will come
        self.streamed = False

    @classmethod
    def of(cls, model_call: Call, cache: SemCache) -> "_Misses":
        for handler in model_call.manager.handlers:
            if isinstance(handler, cls) and handler.cache is cache:
                return handler
        misses = cls(cache)
        for manager in dict.fromkeys([model_call.manager, *model_call.batch]):
            manager.handlers = [*manager.handlers, misses]  # the old list may be shared
        return misses

    def on_llm_new_token(self, *args: Any, **kwargs: Any) -> None:
        self.streamed = True

    def on_stream_event(self, *args: Any, **kwargs: Any) -> None:
        self.streamed = True

    def on_llm_error(self, *args: Any, **kwargs: Any) -> None:
        self.give_up()

    def give_up(self) -> None:
        while self.waiting:
            self.waiting.pop().abandon()


def _direct_request(cache: SemanticCache, prompt: str, llm_string: str) -> Request:
    """With no model in sight, its string is its identity, and other text is not a question."""
    if _MADE_BY_LANGCHAIN.search(llm_string) or runs.in_chat_call():
        _warn_of_hidden_model()
        return Request(prompt, control={"skip": True})  # that string lacks the key and endpoint
    request = serialized_request(prompt) or Request(prompt, continuation=True)
    temperatures = map(float, _TEMPERATURE.findall(llm_string))
    parameters = {**request.parameters, "temperature": max(temperatures, default=None)}
    request = replace(request, endpoint=llm_string, parameters=parameters)
    return configured(request, cache, enclosing_configs())


@lru_cache(1)
def _warn_of_hidden_model() -> None:
    logging.getLogger("semcache").warning(
        "SemCache: a call was bypassed because its model could not be found. If a cache of yours "
        "wraps SemCache, let it delegate alookup and aupdate too. To cache streams, use cached()."
    )


def _replay_tokens(model_call: Call, generation: Generation) -> Steps[None]:
    """Send a hit's text to the handlers that would have been streamed to on a miss."""
    model: Any = model_call.model
    if not isinstance(generation, ChatGeneration):
        return
    asynchronous = (yield from current_task()) is not None
    how = {"async_api": asynchronous, "run_manager": model_call.manager, **model_call.arguments}
    if model._should_stream(**how) and not model._should_use_protocol_streaming(**how):
        chunk = generations.as_chunk(generation)
        yield from call(partial(model_call.manager.on_llm_new_token, generation.text, chunk=chunk))
