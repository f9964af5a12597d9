"""Who is asking: the names that partition the cache."""

import math
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from enum import Enum
from types import MappingProxyType
from typing import Any, Generic, TypeVar
from uuid import UUID

from semcache_core._runtime.digests import digest
from semcache_core.types import SetupError

T = TypeVar("T")
Value = str | int | float | bool
Names = Mapping[str, Value | list[Value]]

_LOST_SECONDS = 30
LABEL = "asked_by"  # the one name that marks entries without partitioning them
bound_names: ContextVar[Names] = ContextVar("semcache_names", default=MappingProxyType({}))
_outer: ContextVar[tuple[tuple[object, Any], ...]] = ContextVar("semcache_outer", default=())
_unused: dict[object, int] = {}  # open blocks without a request so far, and their threads


class Binding(Generic[T]):
    """Adds to a context variable inside a `with` block.

    Not `contextmanager`: used as a decorator on an async function, that would end the scope
    before the function ran.
    """

    def __init__(self, variable: ContextVar[Mapping[str, T]], values: Mapping[str, T]) -> None:
        self._variable = variable
        self._values = values

    def __enter__(self) -> None:
        _outer.set((*_outer.get(), (self, self._variable.get())))
        self._variable.set({**self._variable.get(), **self._values})

    def __exit__(self, *error: object) -> None:
        # Kept in the context, not on the object, which several tasks may enter at once.
        outer = _outer.get()
        mine = max((i for i, (block, _) in enumerate(outer) if block is self), default=None)
        if mine is not None:  # else a generator is being closed from another context
            self._variable.set(outer[mine][1])
            _outer.set(outer[:mine] + outer[mine + 1 :])


class _Scope(Binding[Value | list[Value]]):
    """Notices a block in which no request is made: its requests may have lost their names."""

    used = False
    last_unused = -math.inf

    def __enter__(self) -> None:
        super().__enter__()
        if not self.used and partitioning(self._values):
            _unused[self] = threading.get_ident()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        _unused.pop(self, None)
        if not self.used and partitioning(self._values):
            _Scope.last_unused = time.monotonic()


def scope(**names: object) -> Binding[Value | list[Value]]:
    """Keep entries made inside this block apart from those with any other names.

    Blocks nest, and follow a request into the tasks that it starts.
    """
    return _Scope(bound_names, checked(names))


def scope_may_be_lost(since: float) -> bool:
    """Whether a request with no names may belong to a block that has just ended."""
    return _Scope.last_unused > max(since, time.monotonic() - _LOST_SECONDS)


def scope_may_be_left_behind() -> bool:
    """Whether a request with no names may have been handed to this thread from an open block."""
    here = threading.current_thread()
    return here is not threading.main_thread() and bool({*_unused.copy().values()} - {here.ident})


def current_names() -> Names:
    for block, _ in _outer.get():
        if isinstance(block, _Scope):
            block.used = True
            _unused.pop(block, None)
    return bound_names.get()


def partitioning(names: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in names.items() if name != LABEL}


def shard_key(names: Mapping[str, object]) -> str:
    """Every key of these callers is made `beside` this one."""
    return digest(partitioning(names))


def person(names: Mapping[str, object]) -> str | None:
    """A digest of who is asking, if the names say."""
    who = names.get("user", names.get(LABEL))
    who = who[0] if isinstance(who, list) else who
    return None if who is None else digest(str(names.get("tenant")), str(who))


def checked(names: Mapping[str, object]) -> Names:
    return {name: _checked(name, value) for name, value in names.items()}


def _checked(name: str, value: object) -> Value | list[Value]:
    if isinstance(value, list | tuple | set | frozenset) and value:
        return sorted((_single(name, item) for item in value), key=repr)
    return _single(name, value)


def _single(name: str, value: object) -> Value:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, int | float) or (isinstance(value, str) and value.strip()):
        return value
    raise SetupError(
        f"{name} must be a non-empty string, a number, a UUID or a list of those, not {value!r}. "
        "Leave the name out where there is no value."
    )
