"""The store's contract, as jobs for the shards."""

import json
import logging
import math
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import redis
from redis.exceptions import RedisClusterException

from semcache_core._runtime.vectors import Vector
from semcache_core.stores.contract import (
    REMOVALS_REMEMBERED,
    Kind,
    Neighbour,
    Record,
    Snapshot,
    Store,
    Write,
)
from semcache_core.stores.formats import FORMAT
from semcache_core.stores.redis.search import index_names
from semcache_core.stores.redis.server import (
    ReadyConnections,
    Server,
    check_database,
    connect,
    literal,
    text,
)
from semcache_core.stores.redis.shards import SHARDS, Job, Shards, grouped, paged, record_of
from semcache_core.types import SetupError

log = logging.getLogger("semcache")
_random = random.Random()  # the application may have seeded the module's
_TIDY_EVERY, _TIDY_SAMPLE = 32, 128  # so at most about a quarter of an index is of evicted records
_MOST_PROPOSED, _DELETED_AT_ONCE, _SELECTED_AT_ONCE = 1000, 50, 50
_NO_SEARCH = (
    "This Redis has no vector search. Run Redis 8 or Redis Stack, for example "
    '`docker run -p 6379:6379 redis:8`, or use a file: SemanticCache("answers.db"). '
    "A cache with policy=Policy.exact() needs no search."
)


class RedisStore(Store):
    concurrency = 16
    shared = True

    def __init__(
        self,
        server: object,
        namespace: str,
        clock: Callable[[], float],
        *,
        create: bool,
        vectors: bool,
    ) -> None:
        if not isinstance(server, str | redis.Redis | redis.RedisCluster):
            raise SetupError(
                "Name the store by a URL or a file, or pass a Store, or a synchronous redis.Redis "
                "or redis.RedisCluster. Async requests use it from worker threads."
            )
        self._server, self._namespace, self._clock = server, namespace, clock
        self._connected: Shards | None = None
        self._ready: ReadyConnections | None = None
        self._turns = cycle(_random.sample(SHARDS, len(SHARDS)))
        try:
            check_database(node := self._shards.node("0"))
            if vectors and index_names(node) is None:
                raise SetupError(_NO_SEARCH)
            if not create:
                self._check_namespace()
            self._on_every_server(lambda shards: None)
        except redis.AuthenticationError as error:
            raise SetupError("Redis refused the login. Use redis://user:password@host.") from error
        except (redis.RedisError, RedisClusterException) as error:
            log.warning("SemCache: Redis cannot be used (%s); requests miss until it can.", error)

    def part_of(self, key: str) -> str:
        return key[0] if self._connected and self._connected.clustered else ""

    def read(self, keys: Sequence[str]) -> Snapshot:
        snapshot = self._shards.read(grouped(keys, _shard_of) or {"0": []})
        if self._ready:
            self._ready.replenish()
        return snapshot

    def read_within(self, keys: Sequence[str], seconds: float) -> Snapshot | None:
        if not (seconds and self._ready):
            return None
        return self._shards.read_plainly(keys, partial(self._ready.send, seconds))

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        shards, asked = self._shards, count
        searches = grouped(partitions, lambda partition: shards.searches[partition[0]])
        while True:
            proposed: dict[str, float] = {}
            for search, own in searches.items():
                proposed |= search.nearest(shards.node(own[0][0]), own, vector, asked)
            keys = sorted(proposed, key=proposed.__getitem__)[:asked]
            bodies = self.read(keys).bodies if keys else {}
            # Records that were set aside may have crowded out live ones.
            if len(bodies) >= count or len(keys) < asked or asked >= _MOST_PROPOSED:
                return [Neighbour(bodies[k], proposed[k]) for k in keys if k in bodies][:count]
            asked = min(8 * asked, _MOST_PROPOSED)

    def scan(
        self, kind: Kind, tags: Collection[str] = (), *, set_aside: bool = False
    ) -> Iterator[Record]:
        met: set[str] = set()  # a record that is written again moves in the index
        for found in self._find(SHARDS, [tags], kind):
            for shard, ids in grouped(found, _shard_of).items():
                job = Job(shard, "fetch", {"set_aside": set_aside}, self._record_keys(ids))
                for id_, labels, flat in self._shards.run(job):
                    fields = dict(zip(flat[::2], flat[1::2], strict=True))
                    record = record_of(_key_in(text(id_)), text(labels), fields)
                    live = record.expires_at > self._clock() and record.key not in met
                    if live and record.kind == kind and record.tags.issuperset(tags):
                        met.add(record.key)
                        yield record

    def write(self, writes: Sequence[Write]) -> list[bool]:
        taken = self._shards.run_all(list(map(self._shards.writing, writes)))
        self._tidy({w.record.key[0] for w in writes if _random.random() * _TIDY_EVERY < 1})
        return list(map(bool, taken))

    def remove(self, *selections: Collection[str], keys: Collection[str] = ()) -> int:
        logged = [",".join(tags) for tags in selections[-REMOVALS_REMEMBERED:]] or ["nothing"]
        given = {"selections": logged, "remembered": REMOVALS_REMEMBERED}
        removed: list[int] = []

        def remove(shards: list[str]) -> None:
            server = Server(self._shards.node(shards[0]))
            self._run_on(shards, "log", {**given, "durable": server.durable})
            for page in paged(map(list, selections), _SELECTED_AT_ONCE):
                removed.extend(self._delete(ids, page) for ids in self._find(shards, page))
            removed.append(self._delete([key for key in keys if key[0] in shards], [[]]))
            server.confirm(self._shards.key(shards[0], "format"), FORMAT, on_disk=True)

        self._on_every_server(remove)
        return sum(removed)

    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None:
        # Dropping nothing counts too: the flag may be lost, and a process about to put it back.
        now = time.time_ns() // 10**6 if drop or not add else False

        def set_flags(shards: list[str]) -> None:
            self._run_on(shards, "flag", {"add": list(add), "drop": list(drop), "now": now})
            server = Server(self._shards.node(shards[0]))
            server.confirm(self._shards.key(shards[0], "format"), FORMAT, on_disk=False)

        self._on_every_server(set_flags)

    def claim(self, key: str, holder: str, seconds: float) -> str:
        given = {"holder": holder, "life": round(seconds * 1000)}
        claim = self._shards.key(key[0], f"claim:{key}")
        return text(self._shards.run(Job(key[0], "claim", given, [claim])))

    def count(self) -> int:
        return sum(served for served, _ in self._run_on(SHARDS, "count"))

    def restore(self) -> int:
        restored: list[int] = []
        self._on_every_server(lambda shards: restored.extend(self._run_on(shards, "restore")))
        return sum(restored)

    def add_counts(
        self, amounts: Mapping[str, float], period: str = "", expires_at: float | None = None
    ) -> None:
        if not period:  # counts come with any traffic, even if nothing is stored
            self._tidy([next(self._turns)])
        life = expires_at is not None and math.ceil((expires_at - self._clock()) * 1000)
        given = {"amounts": {name: repr(float(n)) for name, n in amounts.items()}, "life": life}
        self._shards.run(Job("0", "add_counts", given, [self._counts_key(period)]))

    def counts(self, periods: Collection[str] = ("",)) -> dict[str, float]:
        keys = [*map(self._counts_key, periods), *[self._old_counts_key] * ("" in periods)]
        total: Counter[str] = Counter()
        for key in keys:
            found = self._shards.client.hscan_iter(key, count=1000)
            total.update({text(name): float(amount) for name, amount in found})
        return dict(total)

    def remove_counts(self, prefix: str = "") -> None:
        client = self._shards.client
        periods = self._shards.node("0").scan_iter(f"{literal(self._counts_key(''))}*", count=5000)
        for key in [*periods, self._old_counts_key]:
            for page in paged(client.hscan_iter(key, f"{literal(prefix)}*", count=1000)):
                client.hdel(key, *(name for name, _ in page))

    def purge(self) -> None:
        client = self._shards.client
        # A record whose index was evicted is never served, but no removal finds it.
        pattern = f"{literal(self._namespace)}:records:{{?}}:*"
        self._delete(_key_in(text(key)) for key in client.scan_iter(pattern, count=5000))
        cluster = client.get_nodes() if self._shards.clustered else []
        for node in [client.get_redis_connection(node) for node in cluster] or [client]:
            Server(node).rewrite_files()

    def hazards(self) -> list[str]:
        found = []
        policy = Server(self._shards.node("0")).info.get("maxmemory_policy", "")
        if policy.startswith("allkeys"):
            found += [
                f"maxmemory-policy {policy} may evict the kill switch, published answers and "
                "blocked matches. Use volatile-lru."
            ]
        if aside := sum(aside for _, aside in self._run_on(SHARDS, "count")):
            found += [
                f"Entries were set aside after a restart or failover ({aside:,} of them). Repeat "
                "any recent invalidations and run `semcache restore`, or let them expire."
            ]
        return found

    def close(self) -> None:
        if isinstance(self._server, str) and self._connected:
            self._connected.client.close()
        if self._ready:
            self._ready.close()

    @property
    def _shards(self) -> Shards:
        """Connected at first use, since only a server that is up can say if it is a cluster."""
        if not self._connected:
            client = connect(self._server) if isinstance(self._server, str) else self._server
            self._connected = self._connected or Shards(client, self._namespace, self._clock)
            # A cluster's or a sentinel's server changes, and the application's client is its own.
            direct = isinstance(self._server, str) and "+sentinel" not in self._server.split(":")[0]
            if direct and not self._connected.clustered:
                self._ready = ReadyConnections(client)
        return self._connected

    def _counts_key(self, period: str) -> str:
        return self._shards.key("0", f"counts:{period}" if period else "counts")

    @property
    def _old_counts_key(self) -> str:
        """Format 1's stay where they are, since no move between slots is atomic."""
        return f"{self._namespace}:counts"

    def _record_keys(self, ids: Iterable[str]) -> list[str]:
        return [self._shards.record_key(_key_in(id_)) for id_ in ids]

    def _run_on(
        self, shards: Iterable[str], job: str, given: Mapping[str, object] = {}
    ) -> list[Any]:
        return self._shards.run_all([Job(shard, job, given) for shard in shards])

    def _on_every_server(self, change: Callable[[list[str]], object]) -> None:
        """A server that is down keeps the change from no other."""
        failures = []
        for shards in self._shards.by_server():
            try:
                self._shards.read({shards[0]: []})  # finds the server that holds them now
                for own in grouped(shards, self._shards.node).values():
                    change(own)
                self._shards.read(dict.fromkeys(shards, ()))  # so that a loss of it is noticed
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _find(
        self, shards: Iterable[str], selections: Sequence[Collection[str]], kind: Kind | None = None
    ) -> Iterator[list[str]]:
        """Pages of the selected records' ids."""
        left = {shard: [{"tags": list(tags)} for tags in selections] for shard in shards}
        while left:
            jobs = [
                Job(s, "find", {"searches": own, "kind": kind or False}) for s, own in left.items()
            ]
            replies = dict(zip(left, self._shards.run_all(jobs), strict=True))
            yield [text(id_) for ids, _ in replies.values() for id_ in ids]
            left = {s: own for s, (_, rest) in replies.items() if (own := json.loads(rest))}

    def _delete(self, ids: Iterable[str], selections: Sequence[list[str]] = ()) -> int:
        """Those that are selected or dead. Few at a time, since each vector holds up the server."""
        removed = 0
        for page in paged(ids, _DELETED_AT_ONCE):
            jobs = [
                Job(shard, "delete", {"ids": own, "selections": selections}, self._record_keys(own))
                for shard, own in grouped(page, _shard_of).items()
            ]
            removed += sum(self._shards.run_all(jobs))
        return removed

    def _tidy(self, shards: Collection[str]) -> None:
        """Take expired and evicted records out of the index."""
        for ids in self._run_on(shards, "suspects", {"sample": _TIDY_SAMPLE}):
            self._delete(set(map(text, ids)))

    def _check_namespace(self) -> None:
        client = self._shards.client
        if any(map(client.exists, [self._shards.key("0", "format"), f"{self._namespace}:format"])):
            return
        keys = map(text, client.scan_iter("*:format", count=5000))
        if used := sorted({re.sub(r"(:\{.\})?:format$", "", key) for key in keys}):
            raise SetupError(
                f"No cache uses the namespace {self._namespace}. There are: {', '.join(used)}."
            )


def _shard_of(id_or_key: str) -> str:
    return _key_in(id_or_key)[0]


def _key_in(id_: str) -> str:
    return id_.rpartition(":")[2]
