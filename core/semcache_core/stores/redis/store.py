"""Spreads records over shards, by the first character of their keys."""

import logging
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import redis
from redis.exceptions import RedisClusterException

from semcache_core._runtime.vectors import Vector
from semcache_core.stores.contract import Kind, Neighbour, Snapshot, Write
from semcache_core.stores.redis.connection import check_server, connect, text
from semcache_core.stores.redis.shard import Shard
from semcache_core.types import SetupError

log = logging.getLogger("semcache")
_HOMES = string.hexdigits[:16]


class RedisStore:
    concurrency = 16
    shared = True

    def __init__(
        self, server: object, namespace: str, clock: Callable[[], float], *, create: bool
    ) -> None:
        if not isinstance(server, str | redis.Redis | redis.RedisCluster):
            raise SetupError(
                "Name the store by a URL or a file, or pass a synchronous redis.Redis or "
                "redis.RedisCluster. Async requests use it from worker threads."
            )
        self._server, self._namespace, self._clock = server, namespace, clock
        self._connected: list[Shard] = []
        try:
            self._check(create)
        except redis.AuthenticationError as error:
            raise SetupError("Redis refused the login. Use redis://user:password@host.") from error
        except (redis.RedisError, RedisClusterException) as error:
            log.warning("SemCache: Redis cannot be used (%s); requests miss until it can.", error)

    def part_of(self, key: str) -> str:
        return key[0] if len(self._connected) > 1 else ""

    def read(self, keys: Sequence[str]) -> Snapshot:
        groups = self._by_shard(keys) or {self._shards[0]: []}
        first, *others = (shard.read(own) for shard, own in groups.items())
        for other in others:
            first = replace(first, bodies=first.bodies | other.bodies)
        return first

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        groups = self._by_shard(partitions).items()
        found = [n for shard, own in groups for n in shard.indexes.nearest(own, vector, count)]
        return sorted(found, key=lambda neighbour: neighbour.distance)[:count]

    def write(self, writes: Sequence[Write]) -> list[bool]:
        homes = [self._shard(write.record.key) for write in writes]
        taken = {
            shard: iter(
                shard.write([w for w, at in zip(writes, homes, strict=True) if at is shard])
            )
            for shard in set(homes)
        }
        return [next(taken[shard]) for shard in homes]

    def remove(self, tags: Collection[str]) -> int:
        return sum(self._on_every_shard(lambda shard: shard.remove(tags)))

    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None:
        self._on_every_shard(lambda shard: shard.set_flags(add, drop))

    def claim(self, key: str, holder: str, seconds: float) -> str:
        return self._shard(key).claim(key, holder, seconds)

    def count(self) -> int:
        return sum(shard.indexes.count() for shard in self._shards)

    def scan(self, kind: Kind, tags: Collection[str], limit: int) -> list[bytes]:
        found: list[bytes] = []
        for shard in self._shards:
            if len(found) < limit:
                found += shard.indexes.bodies(kind, tags, limit - len(found))
        return found

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        together = self._client.pipeline()
        for name, amount in amounts.items():
            together.hincrbyfloat(self._counts, name, amount)
        together.execute()

    def counts(self) -> dict[str, float]:
        return {
            text(name): float(n) for name, n in self._client.hscan_iter(self._counts, count=1000)
        }

    def reset_counts(self) -> None:
        self._client.unlink(self._counts)

    def hazards(self) -> list[str]:
        server, found = self._shards[0].node().info(), []
        if (policy := server.get("maxmemory_policy", "")).startswith("allkeys"):
            found += [f"maxmemory-policy {policy} may evict the kill switch. Use volatile-lru."]
        if server.get("rdb_saves") and not server.get("aof_enabled"):
            found += [
                "A crash would bring back a snapshot, with entries invalidated since. "
                'Set appendonly yes, or save "".'
            ]
        return found

    def close(self) -> None:
        if isinstance(self._server, str) and self._connected:
            self._client.close()

    @property
    def _shards(self) -> list[Shard]:
        """Connected at first use, since only a server that is up can say if it is a cluster."""
        if not self._connected:
            client = connect(self._server) if isinstance(self._server, str) else self._server
            names = [self._namespace]
            if isinstance(client, redis.RedisCluster):
                names = [f"{self._namespace}:{{{home}}}" for home in _HOMES]
            self._connected = self._connected or [Shard(client, n, self._clock) for n in names]
        return self._connected

    @property
    def _client(self) -> Any:
        return self._shards[0].client

    @property
    def _counts(self) -> str:
        return f"{self._shards[0].name}:counts"

    def _shard(self, key: str) -> Shard:
        return self._shards[_HOMES.index(key[0]) % len(self._shards)]

    def _by_shard(self, keys: Iterable[str]) -> dict[Shard, list[str]]:
        groups = defaultdict(list)
        for key in keys:
            groups[self._shard(key)].append(key)
        return groups

    def _on_every_shard(self, change: Callable[[Shard], Any]) -> list[Any]:
        """A server that is down keeps the change from no other."""
        results, failures = [], {}
        for shard in self._shards:
            if (node := shard.node()) not in failures:
                try:
                    shard.read([])  # restores first what the server may have lost
                    results.append(change(shard))
                except Exception as error:
                    failures[node] = error
        if failures:
            raise next(iter(failures.values()))
        return results

    def _check(self, create: bool) -> None:
        node = self._shards[0].node()
        check_server(node)
        if not create:
            names = map(text, node.execute_command("FT._LIST"))
            used = sorted({name.partition(":")[0] for name in names if name.endswith(":tags")})
            if used and self._namespace not in used:
                raise SetupError(
                    f"No cache uses the namespace {self._namespace}. There are: {', '.join(used)}."
                )
        for shard in self._shards:
            shard.read([])
            shard.indexes.of(None)
