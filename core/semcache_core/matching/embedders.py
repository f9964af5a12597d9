"""Gives every kind of embedder one shape, a name and a memory."""

import inspect
import logging
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from semcache_core._runtime.digests import digest
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector, unit
from semcache_core._runtime.workers import Deadline, WorkerPool
from semcache_core.types import SetupError

# LangChain's, LlamaIndex's and RedisVL's, in that order.
_METHODS = ("embed_query", "get_query_embedding", "embed")
_IDENTITY = ("model", "model_name", "model_id", "deployment", "base_url", "dimensions", "dims")
_REMEMBERED_BYTES = 8 << 20
_MOST_PARTS = 50_000  # of an object, that are read to tell it from others
_first_seen: dict[int, list[str]] = {}


class Embedder:
    """A function from text to vector, an OpenAI client, or another library's embedder.

    `name` keeps its vectors apart from all others. Without one, it is named after its code and
    the models that it holds. `model` is for an OpenAI client.
    """

    far: float | None = None  # known only for the default embedder

    def __init__(
        self, source: Any, *, name: str | None = None, model: str = "text-embedding-3-small"
    ) -> None:
        self._function = _as_function(source, model)
        self.declared_name = name or _declared_name(source, model)  # a policy file may hold either
        held = [] if name else _held_by(source)
        self.name = digest(self.declared_name, held) if held else self.declared_name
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


def name_of(source: Any) -> str:
    """A name for a callable that is the same in every process, and differs where its models do."""
    owner = getattr(source, "__self__", source)
    settings = [] if inspect.isfunction(owner) else _state_of(owner)
    return digest(_declared_name(source, ""), _held_by(source), settings)


def _declared_name(source: Any, model: str) -> str:
    if inspect.ismethod(source):
        return digest(source.__name__, _declared_name(source.__self__, model))
    if inspect.isfunction(source) or isinstance(source, partial):
        return digest(source)
    settings = {name: getattr(source, name, None) for name in _IDENTITY}
    if settings["base_url"]:  # a URL object would equal only itself
        settings["base_url"] = str(settings["base_url"])
    return digest(type(source).__module__, type(source).__name__, model, [*settings.values()])


def _held_by(source: Any, depth: int = 4) -> list[object]:
    """What the declared name leaves out: the objects that a function uses, or an object's state."""
    if inspect.ismethod(source):
        return _held_by(source.__self__, depth)
    if isinstance(source, partial):
        return _held_by(source.func, depth)
    if not inspect.isfunction(source):
        return [] if any(getattr(source, n, None) for n in _IDENTITY) else [*_state_of(source)]
    used = inspect.getclosurevars(source)
    defaults = [*(source.__defaults__ or ()), *(source.__kwdefaults__ or {}).values()]
    shared = [value for value in used.globals.values() if not inspect.isroutine(value)]
    return [
        [_declared_name(value, ""), _held_by(value, depth - 1)]
        for value in (*used.nonlocals.values(), *defaults, *shared)
        # Plain containers are logs and memos, which change while the model stays.
        if depth and not isinstance(value, str | int | float | list | dict | set | None)
        if not _is_code(value)
    ]


def _state_of(thing: object) -> list[str]:
    """As it was when first seen, since an object may go on to count its calls."""
    if id(thing) in _first_seen:
        return _first_seen[id(thing)]
    state = list(_settings_in(thing))
    with suppress(TypeError):  # not every object can be referred to weakly
        weakref.finalize(thing, _first_seen.pop, id(thing), None)
        _first_seen[id(thing)] = state
    return state


def _settings_in(thing: object) -> Iterator[str]:
    waiting, seen = deque([thing]), set[int]()
    while waiting and len(seen) < _MOST_PARTS:
        part = waiting.popleft()
        if isinstance(part, str | int | float | PurePath) or hasattr(type(part), "__array__"):
            yield repr(part)  # of a large array, the corners
        elif id(part) not in seen and not _is_code(part):
            seen.add(id(part))
            if inspect.isfunction(part):
                yield digest(part)
            elif isinstance(part, list | tuple):
                waiting += part
            else:
                waiting += (
                    part if isinstance(part, dict) else getattr(part, "__dict__", {})
                ).values()


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or isinstance(value, type | logging.Logger | re.Pattern)
