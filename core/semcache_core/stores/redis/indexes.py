"""A shard's RedisVL indexes: one of tags, and one for each size of vector."""

import operator
import time
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import redis
from redisvl.exceptions import RedisSearchError
from redisvl.index import SearchIndex
from redisvl.query import CountQuery, FilterQuery, VectorQuery
from redisvl.query.filter import FilterExpression, Tag
from redisvl.redis.utils import convert_bytes
from redisvl.schema import IndexSchema

from semcache_core._runtime.vectors import Vector, tidy
from semcache_core.stores.contract import Kind, Neighbour

_INDEXING_SECONDS = 60
_MOST_RESULTS = 10_000  # Redis refuses a search for more


class Indexes:
    """`node` gives the client of the server that holds the shard now."""

    def __init__(self, name: str, prefix: str, node: Callable[[], Any]) -> None:
        self._name, self._prefix, self._node = name, prefix, node
        self._known: dict[int | None, SearchIndex] = {}

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        query = VectorQuery(
            vector.tobytes(),
            vector_field(len(vector)),
            return_fields=["body"],
            filter_expression=_any_of("partition", partitions),
            num_results=count,
        )
        _, rows = self._search(len(vector), query)
        return [
            Neighbour(row.get("body", "").encode(), tidy(float(row["vector_distance"])))
            for row in rows
            if "vector_distance" in row  # else it expired during the search
        ]

    def count(self) -> int:
        return self._search(None, CountQuery(_having("entry", ())))[0]

    def bodies(self, kind: Kind, tags: Collection[str], limit: int) -> list[bytes]:
        query = FilterQuery(_having(kind, tags), ["body"], num_results=min(limit, _MOST_RESULTS))
        return [row.get("body", "").encode() for row in self._search(None, query)[1]]

    def some_keys(self, kind: Kind, tags: Collection[str]) -> list[str]:
        query = FilterQuery(_having(kind, tags), num_results=1000).no_content()
        return [row["id"] for row in _parsed(self.of(None).search(query))[1]]

    def await_indexing(self) -> None:
        """A new index misses older records until it has scanned them."""
        self._known.pop(None, None)
        index, deadline = self.of(None), time.monotonic() + _INDEXING_SECONDS
        while int(index.info()["indexing"]):
            if time.monotonic() > deadline:
                raise TimeoutError("Redis is still building its index")
            time.sleep(0.01)

    def of(self, dimensions: int | None) -> SearchIndex:
        """The index of vectors of this size or, for None, the index of tags."""
        index, node = self._known.get(dimensions), self._node()
        if index is None or index.client is not node:
            index = SearchIndex(self._schema(dimensions), redis_client=node)
            try:
                index.create()
            except RedisSearchError:
                if not index.exists():  # else another process was first
                    raise
            self._known[dimensions] = index
        return index

    def _search(self, dimensions: int | None, query: Any) -> tuple[int, list[dict[str, str]]]:
        try:
            reply = self.of(dimensions).search(query, query_params=query.params)
        except RedisSearchError as error:
            if not isinstance(error.__cause__, redis.ResponseError):
                raise
            self._known.clear()  # the server was emptied, and its indexes went too
            reply = self.of(dimensions).search(query, query_params=query.params)
        return _parsed(reply)

    def _schema(self, dimensions: int | None) -> IndexSchema:
        fields: list[dict[str, Any]]
        if dimensions is None:
            name, fields = "tags", [{"name": n, "type": "tag"} for n in ("kind", "tags")]
        else:
            name = vector_field(dimensions)
            attrs = {"algorithm": "hnsw", "distance_metric": "cosine", "ef_runtime": 64}
            fields = [
                {"name": "partition", "type": "tag"},
                {"name": name, "type": "vector", "attrs": {**attrs, "dims": dimensions}},
            ]
        index = {"name": f"{self._name}:{name}", "prefix": self._prefix, "key_separator": ""}
        return IndexSchema.from_dict({"index": index, "fields": fields})


def vector_field(dimensions: int) -> str:
    return f"vector_{dimensions}"


def _parsed(reply: Any) -> tuple[int, list[dict[str, str]]]:
    """The total and the rows. RedisVL's own parser cannot read a client that speaks RESP3."""
    if not isinstance(reply, dict):
        return reply.total, list(map(vars, reply.docs))
    reply = convert_bytes(reply)
    rows = [{"id": row["id"], **(row.get("extra_attributes") or {})} for row in reply["results"]]
    return reply["total_results"], rows


def _having(kind: str, tags: Collection[str]) -> FilterExpression:
    return reduce(operator.and_, (_any_of("tags", [tag]) for tag in tags), _any_of("kind", [kind]))


def _any_of(field: str, values: Sequence[str]) -> FilterExpression:
    if not (values and all(values)):  # RedisVL would turn this into "match everything"
        raise ValueError(f"no {field} to filter by")
    return Tag(field) == list(values)
