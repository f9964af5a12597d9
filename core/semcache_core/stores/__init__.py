"""The public contract for stores, and the opening of our own by a URL or a path."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from semcache_core._runtime.vectors import Vector
from semcache_core.stores.contract import Kind, Neighbour, Record, Snapshot, Store, Write
from semcache_core.stores.sqlite.store import SQLiteStore
from semcache_core.types import SetupError

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

__all__ = ["Kind", "Neighbour", "Record", "Snapshot", "Store", "Vector", "Write", "open_store"]

Location: TypeAlias = "str | os.PathLike[str] | Store | Redis | RedisCluster | None"
_REDIS = ("redis://", "rediss://", "redis+sentinel://", "unix://")


def open_store(
    location: Location,
    *,
    namespace: str | None = None,
    max_entries: int | None = None,
    clock: Callable[[], float] = time.time,
    create: bool = True,
    vectors: bool = False,
) -> Store:
    """With `vectors`, a server that cannot search them is refused."""
    if isinstance(location, Store):
        if namespace is not None or max_entries is not None:
            raise SetupError("namespace and max_entries do not apply to a Store that you pass in.")
        return location
    if location is None:
        location = os.environ.get("SEMCACHE_URL") or ":memory:"
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if not isinstance(location, str) or location.startswith(_REDIS):
        if max_entries is not None:
            raise SetupError("max_entries bounds the embedded store. On Redis, set its maxmemory.")
        from semcache_core.stores.redis.store import RedisStore  # RedisVL is slow to import

        return RedisStore(location, namespace or "semcache", clock, create=create, vectors=vectors)
    if "://" in location or re.fullmatch(r"[\w.-]+:\d+|\s*", location):
        raise SetupError('Name the store as "redis://host:6379", or as a file: "answers.db".')
    if namespace is not None:
        raise SetupError("namespace divides a Redis server. Embedded, use another file.")
    path = None if location == ":memory:" else Path(location).expanduser().absolute()
    if not (create or (path and path.is_file() and path.stat().st_size)):
        raise SetupError(f"There is no store at {location}.")
    return SQLiteStore(path, max_entries or 100_000, clock)
