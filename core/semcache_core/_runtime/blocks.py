"""Values that `with` blocks bind, kept true when the blocks interleave or change threads.

A context variable alone is not enough. A generator's block stays bound in whichever thread
advanced it, may end out of order, and may end in another thread.
"""

import asyncio
import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__")


@dataclass(eq=False)
class Binding:
    """One entry into a block. Tasks that were started inside it keep it after it has ended."""

    kind: str
    values: Mapping[str, Any]
    overrides: frozenset[str] = frozenset()  # names that already had another value
    generator: int | None = None  # the id of the generator's frame that has the block open
    strayed: bool = False  # it was bound for code that it does not enclose
    revoked: bool = False  # it ended where it could not be unbound
    worker: object = field(default_factory=lambda: _worker())
    process: int = field(default_factory=os.getpid)
    token: Token[Any] | None = None

    def encloses_caller(self) -> bool:
        """False for code that only shares a thread or task with the block's paused generator."""
        if self.generator is None or self.worker != _worker():
            return not self.strayed
        return any(id(frame) == self.generator for frame in _callers())


_bindings: ContextVar[tuple[Binding, ...]] = ContextVar("semcache_bindings", default=())


class Block:
    """Binds values of one kind.

    Not `contextmanager`: used as a decorator on an async function, that would end the block
    before the function ran.
    """

    def __init__(self, kind: str, values: Mapping[str, Any]) -> None:
        self.kind, self.values = kind, values
        self._open: set[Binding] = set()  # several tasks may be inside one block

    def __enter__(self) -> None:
        outer = bound(self.kind, strays=True)
        overrides = {name for name, value in self.values.items() if outer.get(name, value) != value}
        binding = Binding(self.kind, self.values, frozenset(overrides), _enclosing_generator())
        binding.token = _bindings.set((*_live(), binding))
        self._open.add(binding)

    def __exit__(self, *error: object) -> None:
        here = _bindings.get()
        mine = next((binding for binding in reversed(here) if binding in self._open), None)
        if mine and _unbound(mine, here):
            mine.generator = None
        else:
            for binding in [mine] if mine else self._open.copy():
                binding.revoked = True
        self._open -= {binding for binding in self._open.copy() if binding.revoked} | {mine}


class CallContext:
    """Carries the blocks around a call to a stream that is read after they have ended."""

    def __init__(self) -> None:
        self._bindings = [
            replace(b, generator=None, strayed=not b.encloses_caller(), token=None) for b in _live()
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        kinds = {binding.kind for binding in self._bindings}
        others = [binding for binding in _live() if binding.kind not in kinds]
        token = _bindings.set((*others, *self._bindings))
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # it is being collected in another context
                _bindings.reset(token)


def bindings(kind: str) -> list[Binding]:
    """The outermost first."""
    here = _bindings.get()
    return [b for b in here if b.kind == kind and not b.revoked] if here else []


def bound(kind: str, *, strays: bool = False) -> dict[str, Any]:
    """The values of the blocks around the caller. `strays` adds those of paused generators."""
    values: dict[str, Any] = {}
    for binding in bindings(kind):
        if binding.encloses_caller():
            values |= binding.values
        elif strays:
            values = {**binding.values, **values}
    return values


def _live() -> list[Binding]:
    return [binding for binding in _bindings.get() if not binding.revoked]


def _unbound(binding: Binding, here: tuple[Binding, ...]) -> bool:
    """Remove it, if this is the context that bound it and not a copy."""
    token, binding.token = binding.token, None
    try:
        _bindings.reset(token)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return False
    _bindings.set(tuple(other for other in here if other is not binding))
    return True


def _enclosing_generator() -> int | None:
    """Looks past context managers, which open a block on their caller's behalf."""
    for frame in _callers():
        code, caller = frame.f_code, frame.f_back
        generator = code.co_flags & _GENERATOR
        if not (
            code.co_name in _ENTERING
            or code.co_filename in (__file__, contextlib.__file__)
            or (generator and caller and caller.f_code.co_name in _ENTERING)
        ):
            return id(frame) if generator else None
    return None


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _worker() -> object:
    loop = asyncio._get_running_loop()
    return id(asyncio.current_task(loop)) if loop else threading.get_ident()
