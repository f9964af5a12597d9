"""`cached_retriever`: gives a paraphrase the documents that its original was answered from."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable
from pydantic import Field

from langchain_semcache.exchange import carried_names
from langchain_semcache.runs import sources_of, watch_runs
from semcache_core import Request, SemanticCache, SetupError
from semcache_core.adapting.exchange import core_of
from semcache_core.concurrency.steps import Steps, arun, run
from semcache_core.path.revalidation import Revalidation


def cached_retriever(
    retriever: Runnable[str, list[Document]], cache: object, *, name: str | None = None
) -> BaseRetriever:
    """Every call still retrieves, with the caller's own permissions. No document is stored.

    `name` keeps apart retrievers of one class over different documents; without it, they only
    cost each other hits.
    """
    if not isinstance(retriever, Runnable):
        raise SetupError("cached_retriever() takes a retriever: try store.as_retriever().")
    watch_runs()
    return CachedRetriever(inner=retriever, core=core_of(cache), name=name)


class CachedRetriever(BaseRetriever):
    inner: Runnable[str, list[Document]]
    core: SemanticCache = Field(exclude=True)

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
        request = Request(
            query,
            endpoint=["retriever", self.name, self.inner.get_name()],
            names=carried_names(self.core, manager.metadata),
        )
        revalidation: Revalidation[Document] = Revalidation(
            self.core.path, lambda d: d.page_content, sources_of
        )
        retrieve = partial(invoke, config={"callbacks": manager.get_child()}, **arguments)
        return list((yield from revalidation.retrieve(request, retrieve)))
