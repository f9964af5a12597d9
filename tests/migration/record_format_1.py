"""Fills a file, a Redis and a cluster with the last version of format 1, and dumps them here.

    mkdir /tmp/old && git archive c678225 | tar -x -C /tmp/old
    PYTHONPATH=/tmp/old/core:/tmp/old/examples python tests/migration/record_format_1.py

A dump of Redis is the commands that rebuild it, with bytes as Latin-1.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from semcache_core import SemanticCache, scope
from semcache_core.stores.contract import FORMAT
from stand_ins.redis_fleets import redis_cluster
from stand_ins.redis_server import searching

HERE = Path(__file__).parent
NOW, MONTH = 1_800_000_000.0, 30 * 86400


def fill(url):
    with SemanticCache(url, clock=lambda: NOW, ttl=MONTH, timeout=60, audit_rate=0) as cache:
        cache.publish("What is the capital of Peru?", "Lima", plan="pro")
        for tenant in "abcd":
            with scope(tenant=tenant, asked_by=f"someone at {tenant}"):
                question = "How do I enable two-step verification?"
                cache.get_or_call(
                    question, lambda t=tenant: f"Café {t}.", sources=[f"doc:{tenant}"]
                )
        with scope(tenant="a"):
            cache.report_bad_hit(cache.lookup("How can I turn on two-step verification?"))
        cache.disable(intent="billing")


def commands(server):
    for key in sorted(server.run("KEYS", "*")):
        match server.run("TYPE", key):
            case b"string":
                yield ["SET", key, server.run("GET", key)]
            case b"list":
                yield ["RPUSH", key, *server.run("LRANGE", key, 0, -1)]
            case b"set":
                yield ["SADD", key, *server.run("SMEMBERS", key)]
            case b"hash":
                yield ["HSET", key, *sum(server.run("HGETALL", key).items(), ())]
        if (life := server.run("PTTL", key)) > 0:
            yield ["PEXPIRE", key, life]


def dump(name, servers):
    fill(servers[0].url)
    lines = [
        json.dumps(command, default=lambda part: part.decode("latin-1"))
        for server in servers
        for command in commands(server)
    ]
    (HERE / name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    assert FORMAT == 1
    (file := HERE / "format_1.sqlite").unlink(missing_ok=True)
    fill(file)
    with closing(sqlite3.connect(file)) as db:
        db.execute("VACUUM")
    with searching() as server:
        dump("format_1_redis.jsonl", [server])
    with redis_cluster() as servers:
        dump("format_1_cluster.jsonl", servers)
