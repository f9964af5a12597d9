"""How large an input may be, and where a large one is read."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TypeVar

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import WorkerPool
from semcache_core.types import Bypass, Request

T = TypeVar("T")

MAX_REQUEST_CHARACTERS = 4_000_000
MAX_ANSWER_CHARACTERS = 2_000_000
MAX_SCOPE_VALUES, MAX_SCOPE_CHARACTERS = 2000, 100_000
MAX_SOURCES = 2000
_READ_INLINE = 20_000  # characters; more would hold up an event loop
_READER = WorkerPool("reader of long texts", 4, local_model=True)


def check_size(request: Request, names: Mapping[str, object], sources: Sized) -> None:
    if sum(map(len, request.texts())) > MAX_REQUEST_CHARACTERS:
        raise Bypass(f"the request is over {MAX_REQUEST_CHARACTERS:,} characters")
    values = [
        v for value in names.values() for v in (value if isinstance(value, list) else [value])
    ]
    if len(values) > MAX_SCOPE_VALUES:
        raise Bypass(f"the scope has over {MAX_SCOPE_VALUES:,} values")
    if sum(len(str(text)) for text in (*names, *values)) > MAX_SCOPE_CHARACTERS:
        raise Bypass(f"the scope is over {MAX_SCOPE_CHARACTERS:,} characters")
    if len(sources) > MAX_SOURCES:
        raise Bypass(f"the request has over {MAX_SOURCES:,} sources")


def scanned(texts: Iterable[str], job: Callable[[], T], deadline: Deadline) -> Steps[T]:
    """Run a job that reads these texts: here if they are short, else in a worker thread."""
    if sum(map(len, texts)) <= _READ_INLINE:
        return job()
    return (yield from deadline.spend(_READER, job))
