"""A forked child has none of its parent's threads, but every lock that they held."""

import os
import weakref
from collections.abc import Callable

_heirs: weakref.WeakSet["ForkSafe"] = weakref.WeakSet()


class ForkSafe:
    """Keeps its locks and its work under way in `_reset`, which runs again in a child."""

    def __init__(self) -> None:
        self._reset()
        _heirs.add(self)

    def _reset(self) -> None:
        raise NotImplementedError


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def _reset_all() -> None:
    for heir in _heirs:
        heir._reset()


at_fork(after_in_child=_reset_all)
