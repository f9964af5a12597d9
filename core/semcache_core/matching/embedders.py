"""Gives every kind of embedder one shape, a name and a memory."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.digests import digest
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector, unit
from semcache_core._runtime.workers import WorkerPool
from semcache_core.types import SetupError

# LangChain's, LlamaIndex's and RedisVL's, in that order.
_METHODS = ("embed_query", "get_query_embedding", "embed")
_IDENTITY = ("model", "model_name", "model_id", "deployment", "base_url", "dimensions", "dims")
_REMEMBERED_BYTES = 8 << 20


class Embedder:
    """A function from text to vector, an OpenAI client, or another library's embedder.

    `name` keeps its vectors apart from all others. Give one if the weights can change while
    the class and model name stay. `model` is for an OpenAI client.
    """

    far: float | None = None  # known only for the default embedder

    def __init__(
        self, source: Any, *, name: str | None = None, model: str = "text-embedding-3-small"
    ) -> None:
        self._function = _as_function(source, model)
        self.name = name or _name_of(source, model)
        self.pool = WorkerPool("embedder", 16)
        self._known: Memo[str, Vector] = Memo(_REMEMBERED_BYTES, lambda vector: vector.nbytes)

    def __call__(self, text: str) -> Vector:
        if (vector := self.recall(text)) is None:
            vector = unit(self._function(text))
            self._known.put(digest(text), vector)
        return vector

    def embed(self, text: str, deadline: Deadline) -> Steps[Vector]:
        if (vector := self.recall(text)) is not None:
            return vector
        return (yield from deadline.spend(self.pool, partial(self, text)))

    def recall(self, text: str) -> Vector | None:
        return self._known.get(digest(text))


def _as_function(source: Any, model: str) -> Callable[[str], Any]:
    function = next((getattr(source, name) for name in _METHODS if hasattr(source, name)), source)
    create = getattr(getattr(source, "embeddings", None), "create", None)
    if inspect.iscoroutinefunction(inspect.unwrap(create or function)):
        raise SetupError("Give a synchronous embedder. Async requests run it in a worker thread.")
    if create:
        return lambda text: create(model=model, input=text).data[0].embedding
    if not callable(function):
        raise SetupError(
            "embedder must be a function from text to a vector, an OpenAI client, or a "
            "LangChain, LlamaIndex or RedisVL embedder."
        )
    return function  # type: ignore[no-any-return]


def _name_of(source: Any, model: str) -> str:
    if inspect.ismethod(source):
        return digest(source.__name__, _name_of(source.__self__, model))
    if inspect.isfunction(source) or isinstance(source, partial):
        return digest(source)
    kind = type(source)
    return digest(
        kind.__module__, kind.__name__, model, [getattr(source, n, None) for n in _IDENTITY]
    )
