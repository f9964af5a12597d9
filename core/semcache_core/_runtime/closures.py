"""Keeps a function's variables as they are now, for a call that comes later."""

import dis
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any


def frozen(function: Callable[[], Any]) -> Callable[[], Any]:
    """In `for q in questions: ... lambda: ask(q)`, a later call would see a later `q`.

    Variables that the function assigns to stay shared.
    """
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__
    writes = {(step.opname, step.argval) for step in dis.get_instructions(code)}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name, cell in cells.items():
        if ("STORE_DEREF", name) not in writes:
            with suppress(ValueError):  # not yet assigned
                cells[name] = CellType(cell.cell_contents)
    shared = any(opname == "STORE_GLOBAL" for opname, _ in writes)
    names = function.__globals__ if shared else dict(function.__globals__)
    copy = FunctionType(code, names, None, function.__defaults__, tuple(cells.values()))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
