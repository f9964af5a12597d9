"""`SemCache`: LangChain's cache interface over the core's request path."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import ChatGeneration, Generation

from langchain_semcache import generations
from langchain_semcache.calls import Call, current_call
from langchain_semcache.exchange import ModelExchange, carried_names
from langchain_semcache.prompts import serialized_request
from langchain_semcache.runs import watch_runs
from semcache_core import Request, SemanticCache, SetupError
from semcache_core._runtime.steps import Steps, arun, call, current_task, run
from semcache_core.adapters import details_of
from semcache_core.stores import Location

_TEMPERATURE = re.compile(r"""["']temperature["'][:,] (\d+(?:\.\d+)?)""")


class SemCache(BaseCache):
    """Takes a `SemanticCache`, or the arguments to make one. The core is `.core`."""

    def __init__(self, url: "SemanticCache | Location" = None, **options: Any) -> None:
        if isinstance(url, SemanticCache) and options:
            raise SetupError(f"Give {', '.join(options)} to SemanticCache(...), not beside it.")
        self.core = url if isinstance(url, SemanticCache) else SemanticCache(url, **options)
        self._path = self.core.path
        watch_runs()

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        return run(self._path.failing_open(self._lookup(prompt, llm_string)))

    async def alookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        return await arun(self._path.failing_open(self._lookup(prompt, llm_string)))

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        run(self._path.failing_open(self._update(prompt, llm_string, return_val)))

    async def aupdate(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        await arun(self._path.failing_open(self._update(prompt, llm_string, return_val)))

    def clear(self, **kwargs: Any) -> None:
        """Remove every entry or, given conditions, those that `invalidate` would."""
        if kwargs:
            self.core.invalidate(**kwargs)
        else:
            self.core.clear()

    async def aclear(self, **kwargs: Any) -> None:
        await asyncio.to_thread(self.clear, **kwargs)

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
            yield from self._path.failing_open(_replay_tokens(model_call, found[0]))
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
        result = yield from self._path.lookup(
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
        finish = self._path.finishes.settle(llm_string, reported, streamed=True)  # for all we know
        yield from self._path.store(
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
    request = serialized_request(prompt) or Request(prompt, continuation=True)
    temperatures = map(float, _TEMPERATURE.findall(llm_string))
    parameters = {**request.parameters, "temperature": max(temperatures, default=None)}
    names = carried_names(cache, watch_runs().current_metadata())
    return replace(request, endpoint=llm_string, parameters=parameters, names=names)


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
