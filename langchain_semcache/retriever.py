"""`cached_retriever`: gives a paraphrase the documents that its original was answered from."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config, patch_config
from langchain_core.runnables.utils import ConfigurableFieldSpec
from pydantic import Field

from langchain_semcache.exchange import configured
from langchain_semcache.runs import enclosing_configs, sources_of
from semcache_core import Request, SemanticCache, SetupError
from semcache_core.adapters import Revalidation, Steps, arun, call, core_of, run


def cached_retriever(
    retriever: Runnable[str, list[Document]], cache: object, *, name: str | None = None
) -> BaseRetriever:
    """Every call still retrieves, with the caller's own permissions. No document is stored.

    `name` keeps apart retrievers of one class over different documents; without it, they only
    cost each other hits.
    """
    if not isinstance(retriever, Runnable):
        raise SetupError("cached_retriever() takes a retriever: try store.as_retriever().")
    return CachedRetriever(inner=retriever, core=core_of(cache), name=name)


class CachedRetriever(BaseRetriever):
    inner: Runnable[str, list[Document]]
    core: SemanticCache = Field(exclude=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.inner, name)

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.inner.config_specs

    # The whole config must reach the inner retriever: it may hold the caller's filters.
    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return super().invoke(input, config, whole_config=ensure_config(config), **kwargs)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return await super().ainvoke(input, config, whole_config=ensure_config(config), **kwargs)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **kwargs: Any
    ) -> list[Document]:
        return run(self._retrieve(self.inner.invoke, query, run_manager, kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **kwargs: Any
    ) -> list[Document]:
        return await arun(self._retrieve(self.inner.ainvoke, query, run_manager, kwargs))

    def _retrieve(
        self, invoke: Callable[..., Any], query: str, manager: Any, arguments: dict[str, Any]
    ) -> Steps[list[Document]]:
        config = arguments.pop("whole_config")

        def retrieve(wording: str) -> Any:
            # Handlers may stream their events to the asker, who must not see another's wording.
            handlers: Any = manager.get_child() if wording == query else []
            return invoke(wording, patch_config(config, callbacks=handlers), **arguments)

        if not isinstance(query, str):
            return list((yield from call(partial(retrieve, query))))
        request = configured(
            Request(query, endpoint=["retriever", self.name, self.inner.get_name()]),
            self.core,
            [*enclosing_configs(), config, {"metadata": manager.metadata}],
        )
        revalidation: Revalidation[Document] = Revalidation(
            self.core.pipeline, lambda d: d.page_content, sources_of
        )
        return list((yield from revalidation.retrieve(request, retrieve)))
