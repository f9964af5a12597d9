"""Several real Redis servers on loopback: a cluster, and a pair behind Sentinel."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stand_ins.redis_server import NoRedis, Server, free_port, search_command, searching

_SLOTS = 16384


@contextmanager
def redis_cluster(shards: int = 3) -> Iterator[list[Server]]:
    with ExitStack() as running:
        servers, buses = [], [str(free_port()) for _ in range(shards)]
        for place, bus in enumerate(buses):
            server = searching("--cluster-enabled", "yes", "--cluster-port", bus)
            servers.append(running.enter_context(server))
            first, end = (_SLOTS * n // shards for n in (place, place + 1))
            server.run("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            server.run("CLUSTER", "MEET", "127.0.0.1", servers[0].port, buses[0])
        until(lambda: all("cluster_state:ok" in str(s.run("CLUSTER", "INFO")) for s in servers))
        yield servers


@contextmanager
def behind_sentinel(
    down_after_seconds: float = 1.5,
) -> Iterator[tuple[str, Server, Server, Server]]:
    """The URL, the primary, its replica and the sentinel."""
    with ExitStack() as running:
        primary = running.enter_context(searching("--repl-diskless-sync-delay", "0"))
        replica = running.enter_context(searching("--replicaof", "127.0.0.1", str(primary.port)))
        until(lambda: "online" in str(primary.run("INFO", "replication")))
        settings = Path(running.enter_context(tempfile.TemporaryDirectory())) / "sentinel.conf"
        settings.write_text(
            f"sentinel monitor cache 127.0.0.1 {primary.port} 1\n"
            f"sentinel down-after-milliseconds cache {down_after_seconds * 1000:.0f}\n"
            "sentinel failover-timeout cache 3000\n"
        )
        sentinel = running.enter_context(Server(search_command()[0], str(settings), "--sentinel"))
        until(lambda: "b'ok'" in str(sentinel.run("SENTINEL", "REPLICAS", "cache")))
        yield f"redis+sentinel://127.0.0.1:{sentinel.port}/cache", primary, replica, sentinel


def until(ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not ready():
        if time.monotonic() > deadline:
            raise NoRedis("the servers did not find each other")
        time.sleep(0.05)
