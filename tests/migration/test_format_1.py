"""Stores that the last version of format 1 wrote. record_format_1.py says what they hold."""

import itertools
import json
import math
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis

from semcache_core import scope
from semcache_core.records import NAME_IN_USE
from semcache_core.stores import open_store
from semcache_core.stores.redis import shards
from semcache_core.stores.redis.server import connect
from semcache_core.stores.sqlite import database
from tests.helpers import OTHER, PARAPHRASE, QUESTION

HERE = Path(__file__).parent


def replay(client, dump, namespace):
    for line in (HERE / dump).read_text().splitlines():
        command, key, *values = json.loads(line)
        values = [str(value).encode("latin-1") for value in values]
        client.execute_command(command, key.replace("semcache", namespace, 1), *values)


@pytest.fixture(params=["file", "redis", "cluster"])
def old(request):
    place = request.getfixturevalue(f"on_{request.param}")
    if request.param == "file":
        shutil.copyfile(HERE / "format_1.sqlite", place["url"])
    else:
        kind = redis.Redis if request.param == "redis" else redis.RedisCluster
        with kind.from_url(place["url"]) as client:
            replay(client, f"format_1_{request.param}.jsonl", place["namespace"])
    return place


def assert_whole(make, place):
    cache = make(**place)
    stats = cache.stats()
    assert (stats.entries, stats.requests, cache.disabled()) == (5, 5, ["billing"])
    assert cache.lookup(QUESTION).outcome == "bypass"  # its requests carried a tenant
    for tenant in "abcd":
        with scope(tenant=tenant):
            assert cache.lookup(QUESTION).answer == f"Café {tenant}."
            assert cache.lookup(PARAPHRASE).hit == (tenant != "a")
    with scope(tenant="e", plan="pro"):
        assert cache.lookup(OTHER).answer == "Lima"
    assert cache.invalidate(source="doc:b") == cache.invalidate(asked_by="someone at c") == 1


def test_it_opens_whole(make, old, caplog):
    with closing(
        open_store(old["url"], namespace=old.get("namespace"), clock=lambda: 1.8e9)
    ) as store:
        assert store.read([]).flags == {"off:billing", 'public:["plan"]', f"{NAME_IN_USE}tenant"}
        pinned = [r.body for kind in ("entry", "note") for r in store.scan(kind) if r.pinned]
        assert b"Lima" in pinned[0] and pinned[1:] == [b"wrong"]
        assert not (store.hazards() or caplog.text)
    assert_whole(make, old)


def test_several_migrate_it_at_once(make, old):
    with ThreadPoolExecutor(6) as threads:
        stores = list(
            threads.map(lambda _: open_store(old["url"], namespace=old.get("namespace")), range(6))
        )
    for store in stores:
        store.close()
    assert_whole(make, old)


def test_a_process_that_is_killed_while_migrating_loses_nothing(make, old):
    script = f"""
import itertools, os, signal, sys
from semcache_core.stores import open_store
import {(shards if "namespace" in old else database).__name__} as module
upgraded, calls = module.upgraded, itertools.count()
module._MOVED_AT_ONCE = 1
module.upgraded = lambda r: upgraded(r) if next(calls) < 4 else os.kill(os.getpid(), signal.SIGKILL)
open_store(sys.argv[1], namespace={old.get("namespace")!r})
"""
    killed = subprocess.run([sys.executable, "-c", script, old["url"]], timeout=120, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert_whole(make, old)


def test_a_migration_can_stop_after_any_command(server, monkeypatch):
    send, allowed = redis.Connection.send_packed_command, [math.inf]

    def limited(*arguments, **options):
        allowed[0] -= 1
        if allowed[0] < 0:
            raise KeyboardInterrupt
        return send(*arguments, **options)

    monkeypatch.setattr(redis.Connection, "send_packed_command", limited)
    monkeypatch.setattr(shards, "_MOVED_AT_ONCE", 4)
    with redis.Redis.from_url(server.url) as client:
        for commands in itertools.count():
            client.flushall()
            replay(client, "format_1_redis.jsonl", "semcache")
            allowed[0] = commands
            with suppress(KeyboardInterrupt):
                open_store(client)
            finished, allowed[0] = allowed[0] >= 0, math.inf
            store = open_store(client)
            assert (store.count(), len(store.read(["f"]).flags)) == (5, 3)
            assert not client.keys("*:record:*")
            if finished:
                break
    assert commands > 20


def test_a_full_redis_is_migrated(make, server):
    with redis.Redis.from_url(server.url) as client:
        replay(client, "format_1_redis.jsonl", "semcache")
    server.run("CONFIG", "SET", "maxmemory", 1)
    with closing(open_store(server.url)) as store:
        assert store.count() == 5


def test_the_old_version_can_no_longer_read_or_invalidate(make, old):
    """It does both through `removals`."""
    make(**old)
    if "namespace" not in old:
        with closing(sqlite3.connect(old["url"])) as db, pytest.raises(sqlite3.OperationalError):
            db.execute("SELECT * FROM removals")
        return
    with closing(connect(old["url"])) as client:
        logs = list(client.scan_iter(f"{old['namespace']}:*removals"))
        assert logs and {client.type(log) for log in logs} == {b"string"}
        assert {client.get(log.replace(b"removals", b"format")) for log in logs} == {b"2"}


def test_a_match_that_an_old_process_blocks_later_is_taken_in(make, on_redis):
    with redis.Redis.from_url(on_redis["url"]) as client:
        replay(client, "format_1_redis.jsonl", namespace := on_redis["namespace"])
        make(**on_redis)
        key = f"{namespace}:record:{'a' * 32}"
        client.hset(key, mapping={"kind": "note", "body": "wrong", "tags": ""})
        client.expire(key, 600)
    with closing(open_store(on_redis["url"], namespace=namespace)) as store:
        assert store.read(["a" * 32]).bodies == {"a" * 32: b"wrong"}
