"""The RedisVL indexes, one for each size of vector. They only propose keys, so may lag or fail."""

from collections.abc import Sequence
from typing import Any

import redis
from redisvl.exceptions import RedisSearchError
from redisvl.index import SearchIndex
from redisvl.query import VectorQuery
from redisvl.query.filter import Tag
from redisvl.redis.utils import convert_bytes
from redisvl.schema import IndexSchema

from semcache_core._runtime.vectors import Vector, tidy
from semcache_core.stores.redis.server import text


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

    def nearest(
        self, node: Any, partitions: Sequence[str], vector: Vector, count: int
    ) -> dict[str, float]:
        """Keys and their distances."""
        if not (partitions and all(partitions)):  # RedisVL would turn this into "match everything"
            raise ValueError("no partition to search")
        among = Tag("partition") == list(partitions)
        query = VectorQuery(
            vector.tobytes(), vector_field(len(vector)), filter_expression=among, num_results=count
        ).sort_by(None)  # which Valkey's search lacked at first
        try:
            reply = self.index(node, len(vector)).search(query, query_params=query.params)
        except RedisSearchError as error:
            if not isinstance(error.__cause__, redis.ResponseError):
                raise
            self.forget()
            reply = self.index(node, len(vector)).search(query, query_params=query.params)
        return {
            row["id"].rpartition(":")[2]: tidy(float(row["vector_distance"]))
            for row in _rows(reply)
            if "vector_distance" in row  # else it expired during the search
        }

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
        attrs = {"algorithm": "hnsw", "distance_metric": "cosine", "ef_runtime": 64}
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


def _rows(reply: Any) -> list[dict[str, str]]:
    """RedisVL's own parser cannot read a client that speaks RESP3."""
    if not isinstance(reply, dict):
        return list(map(vars, reply.docs))
    rows = convert_bytes(reply)["results"]
    return [{"id": row["id"], **(row.get("extra_attributes") or {})} for row in rows]
