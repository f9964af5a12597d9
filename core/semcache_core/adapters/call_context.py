"""Carries the `with` blocks around a call to a stream that is read after they have ended."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from semcache_core.freshness import bound_sources
from semcache_core.hints import bound_hints
from semcache_core.scope import Binding, bound_names, current_names

_VARIABLES: tuple[ContextVar[Mapping[str, Any]], ...] = (bound_names, bound_sources, bound_hints)


class CallContext:
    def __init__(self) -> None:
        current_names()  # the scope is in use, though the request comes later
        self._values = [(variable, variable.get()) for variable in _VARIABLES]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as blocks:
            for variable, values in self._values:
                blocks.enter_context(Binding(variable, values))
            yield
