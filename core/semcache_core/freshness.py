"""What an answer depends on, and the tags by which invalidation finds it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from semcache_core._runtime.blocks import Block, bound
from semcache_core._runtime.digests import digest
from semcache_core.scope import LABEL, checked
from semcache_core.types import SetupError

Sources = str | Iterable[str] | Mapping[str, str | int | None]
Versions = Mapping[str, str | None]

_collectors: ContextVar[tuple[dict[str, str | None], ...]] = ContextVar(
    "semcache_collectors", default=()
)


def depends_on(*sources: Sources) -> Block:
    """Make answers produced inside this block depend on the sources.

    A source is an id, or `{id: version}`; a version may be a content hash.
    """
    versions = {id_: version for group in sources for id_, version in _versions(group).items()}
    report(versions)
    return Block("sources", versions)


def current_sources(given: Sources, carried: Sources = ()) -> Versions:
    return {**_versions(carried), **bound("sources", strays=True), **_versions(given)}


@contextmanager
def collecting() -> Iterator[Versions]:
    """Gather the sources that are named while an answer is being made."""
    found: dict[str, str | None] = {}
    token = _collectors.set((*_collectors.get(), found))
    try:
        yield found
    finally:
        _collectors.reset(token)


def report(versions: Versions) -> None:
    for found in _collectors.get():
        found.update(versions)


def outdated(stored: Versions, current: Versions) -> bool:
    """An answer is not known to fit a version unless it was made from that version."""
    return any(version not in (None, stored.get(id_)) for id_, version in current.items())


def tags(names: Mapping[str, object]) -> frozenset[str]:
    """One tag for each name and value. Values count as text, so that 7 also finds "7".

    A person is erased whole, whichever of their two names is used.
    """
    return frozenset(
        digest("user" if name == LABEL else name, str(item))
        for name, value in names.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    )


def _versions(sources: Sources) -> Versions:
    if not sources and not isinstance(sources, str):
        return {}
    if isinstance(sources, str):
        sources = [sources]
    pairs = sources.items() if isinstance(sources, Mapping) else [(id_, None) for id_ in sources]
    if any(version == "" for _, version in pairs):
        raise SetupError("A source's version is empty. Use None for a source without one.")
    return {
        str(checked({"source": id_})["source"]): None if version is None else str(version)
        for id_, version in pairs
    }
