"""Opens the store that a URL or path names."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from semcache_core.stores.contract import Store
from semcache_core.stores.sqlite.store import SQLiteStore
from semcache_core.types import SetupError

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

Location: TypeAlias = "str | os.PathLike[str] | Redis | RedisCluster | None"
_REDIS = ("redis://", "rediss://", "redis+sentinel://", "unix://")


def open_store(
    location: Location,
    *,
    namespace: str | None,
    max_entries: int | None,
    clock: Callable[[], float],
    create: bool = True,
) -> Store:
    if location is None:
        location = os.environ.get("SEMCACHE_URL") or ":memory:"
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if not isinstance(location, str) or location.startswith(_REDIS):
        if max_entries is not None:
            raise SetupError("max_entries bounds the embedded store. On Redis, set its maxmemory.")
        from semcache_core.stores.redis.store import RedisStore  # RedisVL is slow to import

        return RedisStore(location, namespace or "semcache", clock, create=create)
    if "://" in location or re.fullmatch(r"[\w.-]+:\d+|\s*", location):
        raise SetupError('Name the store as "redis://host:6379", or as a file: "answers.db".')
    if namespace is not None:
        raise SetupError("namespace divides a Redis server. Embedded, use another file.")
    path = None if location == ":memory:" else Path(location).expanduser().absolute()
    if not (create or (path and path.is_file())):
        raise SetupError(f"There is no store at {location}.")
    return SQLiteStore(path, max_entries or 100_000, clock)
