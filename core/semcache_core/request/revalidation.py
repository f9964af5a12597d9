"""Retrieves with the wording of an earlier, equal question, as long as its documents stand.

A paraphrase seldom retrieves the same documents as its original, and an answer is reused only
over the same documents. This gives the paraphrase the original's, through the caller's own
retriever, so that the model call that follows can hit.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from semcache_core._runtime.digests import long_digest
from semcache_core._runtime.steps import Steps, call
from semcache_core.request.pipeline import Pipeline
from semcache_core.types import Reply, Request

D = TypeVar("D")


@dataclass(frozen=True)
class Revalidation(Generic[D]):
    pipeline: Pipeline
    content: Callable[[D], object]  # what the model would read of a document
    sources: Callable[[D], Iterable[str]]

    def retrieve(self, request: Request, retrieve: Callable[[str], Any]) -> Steps[Sequence[D]]:
        lookup = yield from self.pipeline.look_aside(request)
        earlier, question = lookup.result, request.question
        documents: Sequence[D] = yield from call(partial(retrieve, earlier.matched or question))
        if earlier.hit and self._fingerprint(documents) == earlier.answer:
            return documents
        if earlier.hit and earlier.matched != question:
            documents = yield from call(partial(retrieve, question))
        if documents:
            sources = dict.fromkeys(id_ for document in documents for id_ in self.sources(document))
            yield from self.pipeline.put_aside(lookup, Reply(self._fingerprint(documents)), sources)
        return documents

    def _fingerprint(self, documents: Sequence[D]) -> str:
        return long_digest(*map(self.content, documents))
