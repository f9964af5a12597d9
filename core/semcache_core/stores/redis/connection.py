"""Turns a URL into a client, and checks that its server will do."""

import math
import re
from typing import Any
from urllib.parse import quote, unquote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redisvl.redis.connection import RedisConnectionFactory

from semcache_core.types import SetupError

_SOCKET_SECONDS = 2  # requests stop waiting much sooner; this frees the thread
_SETTINGS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": _SOCKET_SECONDS,
    "socket_connect_timeout": _SOCKET_SECONDS,
    # Once, for a pooled connection to a server that has since restarted.
    "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
}
_NO_SEARCH = (
    "This Redis has no vector search. Run Redis 8 or Redis Stack, for example "
    '`docker run -p 6379:6379 redis:8`, or use a file: SemanticCache("answers.db").'
)


def connect(url: str) -> Any:
    url = re.sub(r"(?<=://)([^:/]*:)(.*)(?=@)", lambda m: m[1] + quote(unquote(m[2]), ""), url)
    if url.startswith("redis+sentinel://"):
        return RedisConnectionFactory.get_redis_connection(url, **_SETTINGS)
    # Not through RedisVL, which takes a comma in the password for a cluster.
    url = re.sub(r"(?<=[?&])cluster=true&?", "", url)  # RedisVL's mark; the server tells us
    client: Any = redis.Redis.from_url(url, **_SETTINGS)
    _check_database(client)
    if not client.info("cluster").get("cluster_enabled"):
        return client
    client.close()
    return redis.RedisCluster.from_url(url, **_SETTINGS, require_full_coverage=False)


def check_server(node: Any) -> None:
    _check_database(node)
    try:
        node.execute_command("FT._LIST")
        modules = {text(m.get("name") or m[b"name"]): m for m in node.module_list()}
    except redis.ResponseError as error:
        if "unknown command" in str(error) and "FT._LIST" in str(error):
            raise SetupError(_NO_SEARCH) from error
        return  # hosted servers may hide administrative commands
    search = modules.get("search", {})
    if search.get("ver", search.get(b"ver", math.inf)) < 20600:
        raise SetupError(_NO_SEARCH)


def text(reply: bytes | str) -> str:
    """The application's own client may decode its replies."""
    return reply if isinstance(reply, str) else reply.decode()


def _check_database(client: Any) -> None:
    if int(client.get_connection_kwargs().get("db") or 0):
        raise SetupError("Redis searches only database 0. Use /0, with namespace= to keep apart.")
