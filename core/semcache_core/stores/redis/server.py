"""One Redis server: connecting to it, and what it keeps on its disk and its replicas."""

import re
import time
from collections import deque
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redisvl.redis.connection import RedisConnectionFactory

from semcache_core._runtime.forks import ForkSafe
from semcache_core.types import SetupError

_SOCKET_SECONDS = 2  # requests stop waiting much sooner; this frees the thread
_REPLICA_MILLISECONDS, _DISK_MILLISECONDS, _DISK_TRIES = 1000, 1500, 4
_REWRITE_SECONDS = 600
_MOST_READY = 16
_SETTINGS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": _SOCKET_SECONDS,
    "socket_connect_timeout": _SOCKET_SECONDS,
    # Once, for a pooled connection to a server that has since restarted.
    "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
}
# After a deletion, even of nothing, a script may write to a full server.
_SET = "redis.call('PERSIST', KEYS[1]) redis.call('SET', KEYS[1], unpack(ARGV))"


def connect(url: str) -> Any:
    url = re.sub(r"(?<=://)([^:/]*:)(.*)(?=@)", lambda m: m[1] + quote(unquote(m[2]), ""), url)
    if url.startswith("redis+sentinel://"):
        return RedisConnectionFactory.get_redis_connection(url, **_SETTINGS)
    # Not through RedisVL, which takes a comma in the password for a cluster.
    url = re.sub(r"(?<=[?&])cluster=true&?", "", url)  # RedisVL's mark; the server tells us
    client: Any = redis.Redis.from_url(url, **_SETTINGS)
    check_database(client)
    if not client.info("cluster").get("cluster_enabled"):
        return client
    client.close()
    return redis.RedisCluster.from_url(url, **_SETTINGS, require_full_coverage=False)


def check_database(node: Any) -> None:
    if int(node.get_connection_kwargs().get("db") or 0):
        raise SetupError("Redis searches only database 0. Use /0, with namespace= to keep apart.")


def text(reply: bytes | str) -> str:
    """The application's own client may decode its replies."""
    return reply if isinstance(reply, str) else reply.decode()


def literal(prefix: str) -> str:
    """As a pattern for SCAN."""
    return re.sub(r"[][*?\\]", r"\\\g<0>", prefix)


def set_even_if_full(node: Any, key: str, *value: object) -> None:
    node.eval(_SET, 1, key, *value)


class ReadyConnections(ForkSafe):
    """For requests' own threads, which must never wait for a name server or a handshake."""

    def __init__(self, client: Any) -> None:
        self._pool, self._seconds = client.connection_pool, 0.0
        super().__init__()

    def _reset(self) -> None:
        self._idle: deque[Any] = deque(maxlen=_MOST_READY)

    def send(self, seconds: float, *command: object) -> Any:
        """The reply, or None if no connection is ready."""
        self._seconds = min(seconds, _SOCKET_SECONDS)
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        try:
            connection.send_command(*command)
            if not connection.can_read(seconds):
                raise TimeoutError
            reply = connection.read_response(disable_decoding=True)
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append(connection)
        return reply

    def replenish(self) -> None:
        """From a worker thread."""
        if self._seconds and not self._idle:
            settings = {**self._pool.connection_kwargs, "socket_timeout": self._seconds}
            with suppress(redis.RedisError):
                (connection := self._pool.connection_class(**settings)).connect()
                self._idle.append(connection)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().disconnect()


class Server:
    """What a server says of itself at this moment."""

    def __init__(self, node: Any) -> None:
        self._node, self.info = node, node.info()
        info = self.info
        self.run_id = str(info.get("run_id", ""))
        self._replicas = sum(
            isinstance(s, dict) and s.get("state") == "online" for s in info.values()
        )
        # A server that replicates may be a replica that missed a removal, whatever its disk says.
        alone = not (info.get("repl_backlog_active") or info.get("connected_slaves"))
        version = [int(part) for part in re.findall(r"\d+", str(info.get("redis_version")))]
        # Whether it can confirm that a change would outlast a crash.
        self.durable = bool(
            info.get("aof_enabled")
            and alone
            and version >= [7, 2]
            and self._setting("appendfsync") in ("always", "everysec")
        )

    def confirm(self, key: str, value: object, *, on_disk: bool) -> None:
        """Wait until the replicas, and the disk, have every change so far.

        Redis waits only for a connection's own writes, so this sets a key again.
        """
        if self._replicas:
            waited = self._after_writing(key, value, "WAIT", self._replicas, _REPLICA_MILLISECONDS)
            if waited < self._replicas:
                raise TimeoutError("a replica has not confirmed the change")
        if on_disk and self.durable:
            wait = "WAITAOF", 1, 0, _DISK_MILLISECONDS
            if not any(self._after_writing(key, value, *wait)[0] for _ in range(_DISK_TRIES)):
                raise TimeoutError("the disk has not confirmed the change")

    def rewrite_files(self) -> None:
        """Replace the append-only file and the snapshot, which still hold what was deleted."""
        if self.info.get("aof_enabled"):
            self._rewrite("BGREWRITEAOF", "aof_last_bgrewrite_status")
        loaded = self.info.get("rdb_last_load_keys_loaded") and not self.info.get("aof_enabled")
        if self.info.get("rdb_saves") or loaded or self._setting("save"):
            self._rewrite("BGSAVE", "rdb_last_bgsave_status")

    def _rewrite(self, command: str, status: str) -> None:
        self._at_rest()  # a rewrite that is under way began before the erasure
        try:
            self._node.execute_command(command)
        except redis.ResponseError as error:
            if "already in progress" not in str(error):
                raise RuntimeError(
                    f"the text has left Redis's memory but not its files, since it refuses "
                    f"{command} ({error}). Have its administrator or provider rewrite them"
                ) from error
        if self._at_rest()[status] != "ok":
            raise RuntimeError(f"Redis's {command} failed, so its files still hold the text")

    def _at_rest(self) -> Any:
        deadline = time.monotonic() + _REWRITE_SECONDS
        busy = "aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress"
        while any(map((found := self._node.info("persistence")).get, busy)):
            if time.monotonic() > deadline:
                raise TimeoutError("Redis is still rewriting its files")
            time.sleep(0.05)
        return found

    def _after_writing(self, key: str, value: object, *command: object) -> Any:
        together = self._node.pipeline(transaction=False)
        set_even_if_full(together, key, value)
        together.execute_command(*command)
        return together.execute()[1]

    def _setting(self, name: str) -> str:
        with suppress(redis.ResponseError):  # hosted servers hide CONFIG
            return "".join(map(text, self._node.config_get(name).values()))
        return ""
