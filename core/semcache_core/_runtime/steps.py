"""Runs one description of the request path in sync and in async code.

The path is a generator. It yields what it must wait for, and a driver does the waiting and
throws every exception, cancellation included, back into it.
"""

import asyncio
import inspect
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

T = TypeVar("T")


@dataclass(frozen=True)
class _Wait:
    future: Future[Any]
    seconds: float | None


_Step = _Wait | Callable[[], Any] | None
Steps = Generator[_Step, Any, T]


def current_task() -> Steps[object]:
    """The task that awaits these steps, or None if they block a thread."""
    return (yield None)


def wait(future: Future[Any], seconds: float | None) -> Steps[bool]:
    """Wait for a future without cancelling it, and say whether it is done."""
    yield _Wait(future, seconds)
    return future.done()


def call(function: Callable[[], Any]) -> Steps[Any]:
    """Call the application's function in the application's own thread or task."""
    return (yield function)


def run(steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            step = resume(value)
        except StopIteration as stop:
            return cast(T, stop.value)
        try:
            resume, value = steps.send, _perform(step)
        except BaseException as error:
            resume, value = steps.throw, error


async def arun(steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            step = resume(value)
        except StopIteration as stop:
            return cast(T, stop.value)
        try:
            resume, value = steps.send, await _aperform(step)
        except BaseException as error:
            resume, value = steps.throw, error


def _perform(step: _Step) -> Any:
    if step is None:
        return None
    if isinstance(step, _Wait):
        with suppress(TimeoutError):
            step.future.exception(step.seconds)
        return None
    value = step()
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("The function is async: use `await cache.aget_or_call(...)`.")
    return value


async def _aperform(step: _Step) -> Any:
    if step is None:
        return asyncio.current_task()
    if isinstance(step, _Wait):
        waiter = asyncio.wrap_future(step.future)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())  # read later
        await asyncio.wait([waiter], timeout=step.seconds)
        return None
    value = step()
    return await value if inspect.isawaitable(value) else value
