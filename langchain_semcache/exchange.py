"""One call of a LangChain model, whether it comes through `SemCache` or `cached`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.outputs import Generation

from langchain_semcache import generations
from langchain_semcache.calls import Call
from langchain_semcache.identity import identified
from langchain_semcache.prompts import request_of
from langchain_semcache.runs import Lineage, watch_runs
from semcache_core import Reply, Request, SemanticCache
from semcache_core._runtime.steps import Steps, run
from semcache_core.adapters import CallContext
from semcache_core.adapters.exchange import Exchange
from semcache_core.hints import around
from semcache_core.policy.finishing import Reported


def carried_names(cache: SemanticCache, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metadata[name] for name in ("tenant", *cache.options.require) if name in metadata}


class ModelExchange(Exchange[list[Generation]]):
    def __init__(
        self, cache: SemanticCache, call: Call, call_context: CallContext | None = None
    ) -> None:
        super().__init__(cache, call_context)
        self._call = call
        self._cache = cache
        runs, parent = watch_runs(), getattr(call.manager, "parent_run_id", None)
        self.lineage: Lineage = runs.lineage(parent, getattr(call.manager, "run_id", None))
        runs.answered(parent, lambda: run(self.forget()))

    def describe(self) -> Steps[Request]:
        call, lineage = self._call, self.lineage
        if isinstance(call.prompt, str):
            request = Request(call.prompt)
        else:
            request = request_of(map(dict, call.prompt))
        if lineage.question:
            request = around(request, lineage.question, lineage.fillings)
        request = replace(
            request,
            output_schema=lineage.output_schema,
            sources=dict.fromkeys(lineage.sources),
            names=carried_names(self._cache, call.manager.metadata),
        )
        return (yield from identified(request, call.model, call.arguments))

    def restore(self, stored: Any) -> list[Generation]:
        parse_as = self._call.arguments.get("response_format")
        return generations.restore(stored, chat=self._call.chat, parse_as=parse_as)

    def mark(self, answer: list[Generation], details: dict[str, Any]) -> None:
        for generation in answer:
            generations.mark(generation, details)

    def to_reply(self, answer: list[Generation]) -> tuple[Reply, Sequence[Reported]]:
        return generations.to_reply(answer, self.lineage.output_schema)
