"""The RedisVL indexes, one for each size of vector. They only propose keys, so may lag or fail."""

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import redis
from redisvl.exceptions import RedisSearchError
from redisvl.index import SearchIndex
from redisvl.query import VectorQuery
from redisvl.query.filter import Tag
from redisvl.redis.utils import convert_bytes
from redisvl.schema import IndexSchema

from semcache_core._runtime.memo import Memo
from semcache_core._runtime.vectors import Vector, tidy
from semcache_core.stores.redis.server import text

_SPARE = 3  # of the nearest, that may be of other partitions
_CROWDED_SECONDS = 10  # for which a partition that was crowded out goes straight to its filter


class _Schema(IndexSchema):  # type: ignore[misc]
    @property
    def redis_fields(self) -> list[Any]:
        """Without EPSILON, which Valkey's search refuses and only range queries use."""
        fields = super().redis_fields
        *kind, count = (vectors := fields[-1]).args[:3]
        place = vectors.args.index("EPSILON")
        vectors.args = [*kind, count - 2, *vectors.args[3:place], *vectors.args[place + 2 :]]
        return list(fields)


class _Index(SearchIndex):  # type: ignore[misc]
    def exists(self) -> bool:
        """So `create` just tries. RedisVL would ask first, and cannot read Valkey's "no"."""
        return False


class Search:
    """Over the records whose keys begin with the prefix."""

    def __init__(self, name: str, prefix: str) -> None:
        self._name, self._prefix = name, prefix
        self._known: dict[int, SearchIndex] = {}
        self._crowded_until: Memo[str, float] = Memo(10_000)

    def nearest(
        self, node: Any, partitions: Sequence[str], vector: Vector, count: int
    ) -> dict[str, float]:
        """Keys and their distances."""
        if not (partitions and all(partitions)):  # RedisVL would turn this into "match everything"
            raise ValueError("no partition to search")
        # With a filter, Redis compares every vector of a partition of up to 30,000, which takes
        # ten times as long. If enough of the nearest of all are in it, they are its nearest too.
        if (self._crowded_until.get(partitions[0]) or 0) < time.monotonic():
            rows = self._search(node, _among_all(len(vector), _SPARE + count), vector)
            own = _distances([row for row in rows if row.get("partition") in partitions])
            if len(own) >= count:
                return own
            self._crowded_until.put(partitions[0], time.monotonic() + _CROWDED_SECONDS)
        query = _query(len(vector), count, filter_expression=Tag("partition") == list(partitions))
        return _distances(self._search(node, query, vector))

    def _search(self, node: Any, query: VectorQuery, vector: Vector) -> list[dict[str, str]]:
        given = {query.VECTOR_PARAM: vector.tobytes()}
        try:
            return _rows(self.index(node, len(vector)).search(query, query_params=given))
        except RedisSearchError as error:
            if not isinstance(error.__cause__, redis.ResponseError):
                raise
            self.forget()
            return _rows(self.index(node, len(vector)).search(query, query_params=given))

    def index(self, node: Any, dimensions: int) -> SearchIndex:
        index = self._known.get(dimensions)
        if index is None or index.client is not node:
            index = _Index(self._schema(dimensions), redis_client=node)
            try:
                index.create()
            except RedisSearchError as error:
                # Mostly it exists. If not, a search will fail and try again; records lose nothing.
                if not isinstance(error.__cause__, redis.ResponseError):
                    raise
            self._known[dimensions] = index
        return index

    def forget(self) -> None:
        """A server that was emptied has lost its indexes too."""
        self._known.clear()

    def _schema(self, dimensions: int) -> IndexSchema:
        attrs = {"algorithm": "hnsw", "distance_metric": "cosine", "ef_runtime": 128}
        vectors = {"type": "vector", "attrs": {**attrs, "dims": dimensions}}
        fields = [
            {"name": "partition", "type": "tag"},
            {"name": vector_field(dimensions), **vectors},
        ]
        name = f"{self._name}:vectors_{dimensions}"
        index = {"name": name, "prefix": self._prefix, "key_separator": ""}
        return _Schema.from_dict({"index": index, "fields": fields})


def vector_field(dimensions: int) -> str:
    return f"vector_{dimensions}"


def index_names(node: Any) -> list[str] | None:
    """None if the server has no search."""
    try:
        return list(map(text, node.execute_command("FT._LIST")))
    except redis.ResponseError as error:
        return None if "unknown command" in str(error) else []  # a hosted one may hide the list


def _query(dimensions: int, count: int, **options: object) -> VectorQuery:
    query = VectorQuery(b"", vector_field(dimensions), num_results=count, **options)
    return query.sort_by(None)  # which Valkey's search lacked at first


@lru_cache
def _among_all(dimensions: int, count: int) -> VectorQuery:
    """A server that enforces slots may not give the field, and then the filter is used."""
    return _query(dimensions, count, return_fields=["partition"])


def _distances(rows: list[dict[str, str]]) -> dict[str, float]:
    return {
        row["id"].rpartition(":")[2]: tidy(float(row["vector_distance"]))
        for row in rows
        if "vector_distance" in row  # else it expired during the search
    }


def _rows(reply: Any) -> list[dict[str, str]]:
    """RedisVL's own parser cannot read a client that speaks RESP3."""
    if not isinstance(reply, dict):
        return list(map(vars, reply.docs))
    rows = convert_bytes(reply)["results"]
    return [{"id": row["id"], **(row.get("extra_attributes") or {})} for row in rows]
