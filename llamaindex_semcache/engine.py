"""`CachedQueryEngine`: revalidates the retrieval, then answers through a `CachedLLM`."""

import copy
from collections.abc import Callable
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.llms import LLM
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle

from llamaindex_semcache.exchange import Purpose
from llamaindex_semcache.instrumentation import sources_of
from llamaindex_semcache.llm import CachedLLM
from semcache_core import Request, SetupError, depends_on
from semcache_core.adapters import CallContext, Revalidation, Steps, arun, call, core_of, run


class CachedQueryEngine(RetrieverQueryEngine):
    """Every query still retrieves, with this engine's own filters, so source nodes are current.

    `name` keeps apart engines over different indexes; without it, they only cost each other hits.
    """

    def __init__(self, engine: BaseQueryEngine, cache: object, *, name: str | None = None) -> None:
        if not isinstance(engine, RetrieverQueryEngine):
            raise SetupError(
                "CachedQueryEngine takes a RetrieverQueryEngine, such as index.as_query_engine(). "
                f"Give a {type(engine).__name__} a CachedLLM instead."
            )
        engine = engine._engine if isinstance(engine, CachedQueryEngine) else engine
        # Its state is ours, since chat engines reach in to turn streaming on.
        vars(self).update(vars(engine))
        self._engine: RetrieverQueryEngine = engine
        self._cache, self._name = core_of(cache), name

    def with_retriever(self, retriever: BaseRetriever) -> "CachedQueryEngine":
        return CachedQueryEngine(
            self._engine.with_retriever(retriever), self._cache, name=self._name
        )

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return run(self._steps(query_bundle, self._engine.retrieve, "_query"))

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return await arun(self._steps(query_bundle, self._engine.aretrieve, "_aquery"))

    def _steps(
        self, query: QueryBundle, retrieve: Callable[..., Any], method: str
    ) -> Steps[RESPONSE_TYPE]:
        if query == QueryBundle(query.query_str):
            request = Request(query.query_str, endpoint=["query engine", self._name])
            revalidation = Revalidation(self._cache.pipeline, _content, sources_of)
            nodes = yield from revalidation.retrieve(request, lambda q: retrieve(QueryBundle(q)))
        else:  # it brings its own embedding, which another wording would not have
            nodes = yield from call(lambda: retrieve(query))

        async def aretrieve(_: QueryBundle) -> list[NodeWithScore]:
            return list(nodes)

        with depends_on([id_ for node in nodes for id_ in sources_of(node)]):
            purpose = Purpose(
                query.query_str, list(map(_content, nodes)), call_context=CallContext()
            )
        # A copy, so that the engine's own query method runs, and the original stays as it is.
        engine: Any = copy.copy(self._engine)
        engine.retrieve, engine.aretrieve = lambda _: list(nodes), aretrieve
        engine._response_synthesizer = synthesizer = copy.copy(engine._response_synthesizer)
        synthesizer._llm = self._cached(synthesizer._llm, purpose)
        if (
            getattr(getattr(synthesizer, "_program_factory", None), "__self__", None)
            is self._engine._response_synthesizer
        ):
            synthesizer._program_factory = synthesizer._default_program_factory  # bound to the copy
        response: RESPONSE_TYPE = yield from call(lambda: getattr(engine, method)(query))
        # Not in `metadata`, whose keys are node ids. A stream fills the details in as it is read.
        vars(response)["semcache"] = purpose.details
        return response

    def _cached(self, llm: LLM, purpose: Purpose) -> LLM:
        if isinstance(llm, StructuredLLM):
            return llm.model_copy(update={"llm": self._cached(llm.llm, purpose)})
        prefix_cache = isinstance(llm, CachedLLM) and llm._prefix_cache
        return CachedLLM(llm, self._cache, prefix_cache=prefix_cache).for_purpose(purpose)


def _content(node: NodeWithScore) -> str:
    return node.node.get_content(MetadataMode.LLM)
