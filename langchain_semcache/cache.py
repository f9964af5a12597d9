"""`SemCache`: LangChain's cache interface over the core's request path."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, Generation

from langchain_semcache import generations
from langchain_semcache.calls import Call, current_call
from langchain_semcache.identity import endpoint_of, parameters_of
from langchain_semcache.prompts import chat_request
from langchain_semcache.runs import watch_runs
from semcache_core import Reply, Request, SemanticCache, SetupError
from semcache_core.concurrency.steps import Steps, arun, call, current_task, run
from semcache_core.policy.finishing import Finishes

_TEMPERATURE = re.compile(r"""["']temperature["'][:,] (\d+(?:\.\d+)?)""")


class SemCache(BaseCache):
    """Takes a `SemanticCache`, or the arguments to make one. The core is `.core`."""

    def __init__(
        self, url: SemanticCache | str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        if isinstance(url, SemanticCache) and options:
            raise SetupError(f"Give {', '.join(options)} to SemanticCache(...), not beside it.")
        self.core = url if isinstance(url, SemanticCache) else SemanticCache(url, **options)
        self._path = self.core.path
        self._runs = watch_runs()
        self._finishes = Finishes()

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
        if (model_call := current_call(llm_string)) is None:
            return (yield from self._direct_lookup(prompt, llm_string))
        pending = model_call.pending(self._path.abandon)
        parse_as = model_call.arguments.get("response_format")
        restore = partial(generations.restore, chat=model_call.chat, parse_as=parse_as)
        pending.lookups.append(None)  # keeps a batch's answers in step if translating fails
        try:
            lookup = yield from self._path.begin(self._request(prompt, model_call), restore=restore)
        except asyncio.CancelledError:
            pending.give_up()
            raise
        if not lookup.result.hit:
            pending.lookups[-1] = lookup
            task = yield from current_task()
            if model_call.chat and isinstance(task, asyncio.Task):
                # Handlers hear of a failure only when the whole batch has ended.
                task.add_done_callback(lambda _: pending.give_up())
            return None
        pending.lookups.pop()
        found: list[Generation] = lookup.result.answer
        for generation in found:
            generations.mark(generation, lookup.result)
        self._watch(model_call, lookup.result.entry_id)
        yield from _replay_tokens(model_call, found[0])
        return found

    def _update(self, prompt: str, llm_string: str, answers: Sequence[Generation]) -> Steps[None]:
        if (model_call := current_call(llm_string)) is None:
            reply = self._reply(answers, llm_string, streamed='"streaming": true' in llm_string)
            yield from self._path.store(_direct_request(prompt, llm_string), reply)
            return
        pending = model_call.pending(self._path.abandon)
        if not (pending.lookups and (lookup := pending.lookups.pop(0))):
            return
        request = lookup.turn.request if lookup.turn else Request("")
        try:
            model = [request.endpoint, request.model]
            reply = self._reply(answers, model, request.output_schema, streamed=pending.streamed)
        except Exception:
            reply = Reply(None, finish="other")
        result = yield from self._path.finish(lookup, reply)
        self._watch(model_call, result.entry_id)

    def _direct_lookup(self, prompt: str, llm_string: str) -> Steps[list[Generation] | None]:
        restore = partial(generations.restore, chat=False, parse_as=None)
        result = yield from self._path.lookup(_direct_request(prompt, llm_string), restore=restore)
        for generation in result.answer or ():
            if isinstance(generation, ChatGeneration):  # plain ones must come back equal
                generations.mark(generation, result)
        return result.answer if result.hit else None

    def _request(self, prompt: str, model_call: Call) -> Request:
        request = chat_request(prompt) if model_call.chat else Request(prompt)
        assert request is not None
        parameters = parameters_of(model_call.model, model_call.arguments)
        name = next(filter(None, map(parameters.get, ("model", "model_name", "model_id"))), None)
        metadata, run_id = model_call.manager.metadata, getattr(model_call.manager, "run_id", None)
        return replace(
            request,
            model=name if isinstance(name, str) else None,
            endpoint=endpoint_of(model_call.model),
            parameters={**parameters, **request.parameters},
            output_schema=run_id and self._runs.output_schema(run_id),
            names={n: metadata[n] for n in ("tenant", *self.core.options.require) if n in metadata},
        )

    def _reply(
        self, answers: Sequence[Generation], model: object, schema: Any = None, *, streamed: bool
    ) -> Reply:
        expected = streamed and any(map(generations.has_place_for_finish, answers))
        reported = list(map(generations.reported_finish, answers))
        finish = self._finishes.settle(model, reported, expected=expected)
        return generations.to_reply(answers, finish, schema)

    def _watch(self, model_call: Call, entry_id: str | None) -> None:
        if entry_id:
            parent = model_call.manager.parent_run_id
            self._runs.answered(parent, lambda: run(self._path.forget(entry_id)))


def _direct_request(prompt: str, llm_string: str) -> Request:
    """With no model in sight, its string is its identity, and other text is not a question."""
    request = chat_request(prompt) or Request(prompt, continuation=True)
    temperatures = map(float, _TEMPERATURE.findall(llm_string))
    parameters = {**request.parameters, "temperature": max(temperatures, default=None)}
    return replace(request, endpoint=llm_string, parameters=parameters)


def _replay_tokens(model_call: Call, generation: Generation) -> Steps[None]:
    """Send a hit's text to the handlers that would have been streamed to on a miss."""
    model: Any = model_call.model
    if not isinstance(generation, ChatGeneration):
        return
    asynchronous = (yield from current_task()) is not None
    how = {"async_api": asynchronous, "run_manager": model_call.manager, **model_call.arguments}
    if model._should_stream(**how) and not model._should_use_protocol_streaming(**how):
        fields = generation.message.model_dump(exclude={"type"})
        chunk = ChatGenerationChunk(message=AIMessageChunk(**fields, chunk_position="last"))
        yield from call(partial(model_call.manager.on_llm_new_token, generation.text, chunk=chunk))
