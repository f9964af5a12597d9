"""The Redis store: one hash for each record, found through RedisVL's indexes."""

import json
import logging
import math
import operator
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any
from uuid import uuid4

import redis
from redisvl.exceptions import RedisSearchError
from redisvl.index import SearchIndex
from redisvl.query import CountQuery, FilterQuery, VectorQuery
from redisvl.query.filter import FilterExpression, Tag
from redisvl.schema import IndexSchema

from semcache_core.errors import SetupError
from semcache_core.stores.contract import (
    FORMAT,
    REMOVALS_REMEMBERED,
    Kind,
    Neighbour,
    Record,
    Snapshot,
    check_format,
)
from semcache_core.vectors import Vector, tidy

log = logging.getLogger("semcache")
_SOCKET_SECONDS = 2  # requests stop waiting much sooner; this frees the thread
_INDEXING_SECONDS = 60
_MOST_RESULTS = 10_000  # Redis refuses a search for more
_NO_SEARCH = (
    "This Redis has no vector search. Run Redis 8 or Redis Stack, for example "
    '`docker run -p 6379:6379 redis:8`, or use a file: SemanticCache("answers.db").'
)


class RedisStore:
    concurrency = 16

    def __init__(
        self, url: str, namespace: str, clock: Callable[[], float], *, create: bool
    ) -> None:
        # Not through RedisVL, which takes a comma in the password for a cluster.
        self._client: Any = redis.Redis.from_url(
            url, protocol=2, socket_timeout=_SOCKET_SECONDS, socket_connect_timeout=_SOCKET_SECONDS
        )
        self._namespace = namespace
        self._clock = clock
        self._prefix = f"{namespace}:record:"
        self._removals, self._flags, self._format, self._counts = (
            f"{namespace}:{name}" for name in ("removals", "flags", "format", "counts")
        )
        self._read, self._write = (
            self._client.register_script((Path(__file__).parent / "lua" / name).read_bytes())
            for name in ("read.lua", "write.lua")
        )
        self._indexes: dict[int | None, SearchIndex] = {}
        self._check_server(create)

    def read(self, keys: Sequence[str]) -> Snapshot:
        ticket, flags, format_, *bodies = self._read(
            [self._removals, self._flags, self._format, *(self._prefix + key for key in keys)],
            [f"{uuid4().hex}:", FORMAT],
        )
        check_format(int(format_ or FORMAT), f"The namespace {self._namespace!r}")
        found = {key: body for key, body in zip(keys, bodies, strict=True) if body}
        return Snapshot(ticket.decode(), frozenset(flag.decode() for flag in flags), found)

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        query = VectorQuery(
            vector.tobytes(),
            f"vector_{len(vector)}",
            return_fields=["body"],
            filter_expression=_any_of("partition", partitions),
            num_results=count,
        )
        return [
            Neighbour(row.get("body", "").encode(), tidy(float(row["vector_distance"])))
            for row in self._query(len(vector), query)
        ]

    def write(self, record: Record, ticket: str, unless: Collection[str] = ()) -> bool:
        fields: list[Any] = ["kind", record.kind, "body", record.body]
        if record.vector is not None:
            self._index(len(record.vector))
            fields += ["partition", record.partition]
            fields += [f"vector_{len(record.vector)}", record.vector.tobytes()]
        milliseconds = math.ceil((record.expires_at - self._clock()) * 1000)
        keys = [self._removals, self._flags, self._prefix + record.key]
        arguments: list[Any] = [
            ticket,
            json.dumps(list(unless)),
            ",".join(record.tags),
            milliseconds,
        ]
        return bool(self._write(keys, [*arguments, *fields]))

    def remove(self, tags: Collection[str]) -> int:
        # Logged first, so that no answer in flight can land behind the deletions.
        logged = self._client.pipeline().lpush(self._removals, f"{uuid4().hex}:{','.join(tags)}")
        logged.ltrim(self._removals, 0, REMOVALS_REMEMBERED - 1).execute()
        self._await_indexing()
        removed = {}
        for kind in ("entry", "note"):
            query = FilterQuery(_having(kind, tags), num_results=1000).no_content()
            removed[kind] = 0
            while found := self._index(None).search(query).docs:
                deleted = self._client.delete(*(document.id for document in found))
                removed[kind] += deleted
        return removed["entry"]

    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None:
        if add:
            self._client.sadd(self._flags, *add)
        if drop:
            self._client.srem(self._flags, *drop)

    def count(self) -> int:
        return int(self._query(None, CountQuery(_any_of("kind", ["entry"]))))

    def scan(self, kind: Kind, tags: Collection[str], limit: int) -> list[bytes]:
        query = FilterQuery(_having(kind, tags), ["body"], num_results=min(limit, _MOST_RESULTS))
        return [row.get("body", "").encode() for row in self._query(None, query)]

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        together = self._client.pipeline()
        for name, amount in amounts.items():
            together.hincrbyfloat(self._counts, name, amount)
        together.execute()

    def counts(self) -> dict[str, float]:
        return {
            name.decode(): float(n) for name, n in self._client.hscan_iter(self._counts, count=1000)
        }

    def reset_counts(self) -> None:
        self._client.unlink(self._counts)

    def hazards(self) -> list[str]:
        policy = self._client.info("memory").get("maxmemory_policy", "")
        fix = f"maxmemory-policy {policy} may evict the kill switch. Use a volatile-* policy."
        return [fix] if policy.startswith("allkeys") else []

    def close(self) -> None:
        self._client.close()

    def _check_server(self, create: bool) -> None:
        if self._client.get_connection_kwargs().get("db"):
            raise SetupError(
                "Redis searches only database 0. Use /0, with namespace= to keep apart."
            )
        indexes: list[bytes] = []
        try:
            indexes = self._client.execute_command("FT._LIST")
            modules = {m[b"name"]: m[b"ver"] for m in self._client.module_list()}
        except redis.AuthenticationError as error:
            raise SetupError("Redis refused the login. Use redis://user:password@host.") from error
        except (redis.ConnectionError, redis.TimeoutError) as error:
            log.warning(
                "SemCache: Redis cannot be reached (%s); requests miss until it can.", error
            )
            return
        except redis.ResponseError as error:
            if "unknown command" in str(error) and "FT._LIST" in str(error):
                raise SetupError(_NO_SEARCH) from error
            modules = {}  # hosted servers may hide administrative commands
        if modules.get(b"search", math.inf) < 20600:
            raise SetupError(_NO_SEARCH)
        used = sorted(n.decode().removesuffix(":tags") for n in indexes if n.endswith(b":tags"))
        if not create and used and self._namespace not in used:
            raise SetupError(
                f"No cache uses the namespace {self._namespace}. There are: {', '.join(used)}."
            )
        self.read([])
        self._index(None)

    def _query(self, dimensions: int | None, query: Any) -> Any:
        try:
            return self._index(dimensions).query(query)
        except RedisSearchError as error:
            if not isinstance(error.__cause__, redis.ResponseError):
                raise
            self._indexes.clear()  # the server was emptied, and its indexes went too
            return self._index(dimensions).query(query)

    def _await_indexing(self) -> None:
        """A new index misses older records until it has scanned them."""
        self._indexes.pop(None, None)
        index, deadline = self._index(None), time.monotonic() + _INDEXING_SECONDS
        while int(index.info()["indexing"]):
            if time.monotonic() > deadline:
                raise TimeoutError("Redis is still building its index")
            time.sleep(0.01)

    def _index(self, dimensions: int | None) -> SearchIndex:
        """The index of vectors of this size or, for None, the index of tags."""
        if (index := self._indexes.get(dimensions)) is None:
            index = SearchIndex(self._schema(dimensions), redis_client=self._client)
            try:
                index.create()
            except RedisSearchError:
                if not index.exists():  # else another process was first
                    raise
            self._indexes[dimensions] = index
        return index

    def _schema(self, dimensions: int | None) -> IndexSchema:
        fields: list[dict[str, Any]]
        if dimensions is None:
            name, fields = "tags", [{"name": n, "type": "tag"} for n in ("kind", "tags")]
        else:
            name = f"vector_{dimensions}"
            attrs = {"algorithm": "hnsw", "distance_metric": "cosine", "ef_runtime": 64}
            fields = [
                {"name": "partition", "type": "tag"},
                {"name": name, "type": "vector", "attrs": {**attrs, "dims": dimensions}},
            ]
        index = {"name": f"{self._namespace}:{name}", "prefix": self._prefix, "key_separator": ""}
        return IndexSchema.from_dict({"index": index, "fields": fields})


def _having(kind: str, tags: Collection[str]) -> FilterExpression:
    return reduce(operator.and_, (_any_of("tags", [tag]) for tag in tags), _any_of("kind", [kind]))


def _any_of(field: str, values: Sequence[str]) -> FilterExpression:
    if not (values and all(values)):  # RedisVL would turn this into "match everything"
        raise ValueError(f"no {field} to filter by")
    return Tag(field) == list(values)
