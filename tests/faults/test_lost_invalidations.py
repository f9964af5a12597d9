"""Restarts, failovers, evictions and searches that could bring back an invalidated answer."""

import time
from contextlib import ExitStack, closing

import pytest
import redis

from semcache_core import Policy, StoreError, scope
from semcache_core._runtime.digests import digest
from semcache_core._runtime.vectors import unit
from semcache_core.stores import Record, Write, open_store
from stand_ins.redis_fleets import behind_sentinel
from stand_ins.redis_server import searching
from tests.faults.test_redis_faults import frozen
from tests.helpers import OTHER, PARAPHRASE, QUESTION, eventually

A, B = digest("a"), digest("b")


def restart(server):
    server.kill()
    server.start()


def put(store, name, *tags, kind="entry", seconds=600, size=1, **fields):
    record = Record(
        digest(name), kind, b"x" * size, frozenset(tags), time.time() + seconds, **fields
    )
    return store.write([Write(record)])[0]


def has(store, name):
    return bool(store.read([digest(name)]).bodies)


@pytest.fixture
def opened():
    with ExitStack() as stores:
        yield lambda url: stores.enter_context(closing(open_store(url)))


def test_a_new_process_sets_an_old_snapshot_aside_until_it_is_restored(make, server, caplog):
    with make(url=server.url) as cache:
        cache.publish(OTHER, "Lima")
        cache.store(QUESTION, "withdrawn", sources=["doc"])
        server.run("SAVE")
        cache.invalidate(source="doc")
    restart(server)
    cache, other = make(url=server.url), make(url=server.url)
    assert not any(c.lookup(q).hit for c in (cache, other) for q in (QUESTION, PARAPHRASE, OTHER))
    assert caplog.text.count("set aside (2 of them)") == 1 and cache.stats().entries == 0
    cache.invalidate(source="doc")
    assert cache.restore() == 1
    assert (other.lookup(OTHER).answer, other.lookup(QUESTION).hit) == ("Lima", False)


@pytest.mark.parametrize("scripts_see_the_restart", [True, False])
def test_idle_processes_set_records_aside_only_once(server, opened, scripts_see_the_restart):
    """Redis Enterprise keeps INFO from scripts. There, a process misses a removal that it saw."""
    url = server.url if scripts_see_the_restart else WithoutInfoInScripts.from_url(server.url)
    first, *idle = (opened(url) for _ in range(3))
    put(first, "old", A)
    server.run("SAVE")
    first.remove([A])
    assert not any(has(store, "old") for store in idle)
    restart(server)
    assert not has(first, "old") and put(first, "new")
    assert all(has(store, "new") and not has(store, "old") for store in idle)
    assert "(1 of them)" in first.hazards()[0]


class WithoutInfoInScripts(redis.Redis):
    def execute_command(self, command, *arguments, **options):
        if command == "EVAL" and isinstance(arguments[0], bytes):
            arguments = arguments[0].replace(b"'INFO'", b"'FORBIDDEN'"), *arguments[1:]
        return super().execute_command(command, *arguments, **options)


def test_a_new_process_notices_a_restart_that_scripts_cannot(server, opened):
    put(opened(WithoutInfoInScripts.from_url(server.url)), "old")
    server.run("SAVE")
    restart(server)
    assert not has(opened(WithoutInfoInScripts.from_url(server.url)), "old")


def test_an_answer_in_flight_is_refused_after_a_restart(server, opened):
    store = opened(server.url)
    token = store.read([A]).invalidation_token
    server.run("SAVE")
    store.remove([B])
    restart(server)
    record = Record(A, "entry", b"stale", frozenset([B]), time.time() + 600)
    assert opened(server.url).write([Write(record, token)]) == [False]


def test_records_set_aside_hide_no_live_ones_and_blocks_stay(server, opened):
    store = opened(server.url)
    for number in range(20):
        put(store, number, partition=A, vector=unit([1, number / 100]))
    put(store, "block", kind="note", pinned=True)
    server.run("SAVE")
    restart(server)
    put(store, "new", size=2, partition=A, vector=unit([0, 1]))
    eventually(lambda: [found.body for found in store.nearest([A], unit([1, 0]), 2)] == [b"xx"])
    assert has(store, "block")
    assert [len(list(store.scan("entry", set_aside=too))) for too in (False, True)] == [1, 21]


@pytest.mark.parametrize(("fsync", "kept"), [("always", True), ("everysec", True), ("no", False)])
def test_a_restart_from_a_synced_append_only_file_sets_nothing_aside(
    redis_url, opened, fsync, kept
):
    with searching("--appendonly", "yes", "--appendfsync", fsync) as server:
        store = opened(server.url)
        put(store, "kept"), put(store, "removed", A)
        store.remove([A])
        restart(server)
        eventually(lambda: not server.run("INFO", "persistence")["loading"])
        assert [has(opened(server.url), name) for name in ("kept", "removed")] == [kept, False]


def test_a_replica_that_missed_an_invalidation_does_not_serve_it(server, opened):
    server.run("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    with searching("--replicaof", "127.0.0.1", str(server.port), "--appendonly", "yes") as replica:
        put(store := opened(server.url), "old", A)
        eventually(lambda: replica.run("KEYS", "*:records:*"))
        replica.run("REPLICAOF", "NO", "ONE")
        eventually(lambda: not server.run("INFO", "replication")["connected_slaves"])
        store.remove([A])
        assert not has(opened(replica.url), "old")


def test_a_failover_keeps_invalidations_and_restore_brings_back_the_rest(make, redis_url):
    with behind_sentinel() as (url, primary, replica, _):
        cache = make(url=url, timeout=1)
        cache.store(QUESTION, "kept")
        cache.store(OTHER, "old", sources=["doc"])
        with frozen(replica), pytest.raises(StoreError, match="replica"):
            cache.invalidate(source="doc")
        cache.invalidate(source="doc")
        primary.kill()
        eventually(lambda: "nothing is stored" in cache.lookup(QUESTION).reason)
        assert cache.restore() == 1
        eventually(lambda: cache.lookup(PARAPHRASE).answer == "kept")
        assert not cache.lookup(OTHER).hit


@pytest.mark.parametrize("noticed_first", [True, False])
def test_a_lost_kill_switch_is_set_again_but_not_after_enable(make, server, noticed_first):
    first, *idle = (make(url=server.url, policy=Policy.exact()) for _ in range(3))
    make(url=server.url, policy=Policy.exact()).disable()
    assert {cache.lookup(QUESTION).outcome for cache in (first, *idle)} == {"bypass"}
    restart(server)
    newcomer = make(url=server.url, policy=Policy.exact())
    if noticed_first:
        assert first.lookup(QUESTION).outcome == "bypass" and newcomer.disabled() == ["*"]
    newcomer.enable()
    assert {cache.lookup(QUESTION).outcome for cache in (*idle, newcomer)} == {"miss"}


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-random", "volatile-ttl"])
def test_eviction_spares_pinned_records_and_hides_none_from_a_removal(valkey, opened, policy):
    store = opened(valkey.url)
    put(store, "published", pinned=True), put(store, "block", kind="note", pinned=True)
    room = valkey.run("INFO", "memory")["used_memory"] + 1_000_000
    valkey.run("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", room)
    for number in range(600):
        put(store, number, A, size=10_000)
    assert has(store, "published") and has(store, "block")
    assert 0 < sum(has(store, number) for number in range(600)) < 150
    store.remove([A])
    assert not any(has(store, number) for number in range(600))
    store.purge()
    assert len(valkey.run("KEYS", "*:records:*")) == 2


def test_traffic_takes_evicted_and_expired_records_out_of_the_index(valkey, opened):
    store = opened(valkey.url)
    for number in range(32):
        put(store, number, A, seconds=600 if number % 2 else 0.01, pinned=number % 4 == 0)
    valkey.run("DEL", *valkey.run("KEYS", "*:records:*"))
    for _ in range(16):
        store.add_counts({"requests": 1})
    assert not valkey.run("KEYS", "*:index")


class SearchOfAFullRedis8(redis.Redis):
    def execute_command(self, command, *arguments, **options):
        return (
            [0]
            if command == "FT.SEARCH"
            else super().execute_command(command, *arguments, **options)
        )


def test_invalidation_needs_no_search(make, server):
    cache = make(url=server.url)
    cache.store(QUESTION, "old", sources=["doc"])
    server.run("CONFIG", "SET", "maxmemory", 1)
    operator = make(url=SearchOfAFullRedis8.from_url(server.url, protocol=2))
    assert len(operator.entries()) == operator.invalidate(source="doc") == 1
    assert not (cache.lookup(QUESTION).hit or server.run("KEYS", "*:records:*"))


class SearchOfValkey(redis.Redis):
    """Refuses what some version of valkey-search refuses, or answers otherwise than Redis."""

    def execute_command(self, command, *arguments, **options):
        assert command not in ("FT.INFO", "MODULE LIST")
        assert not {"SORTBY", "EPSILON"} & set(map(str, arguments))
        if command == "FT.CREATE":
            assert "VECTOR" in arguments
            assert ("{" in arguments[0]) == ("{" in arguments[arguments.index("PREFIX") + 2])
        return super().execute_command(command, *arguments, **options)


def test_only_what_valkeys_search_offers_is_asked_of_it(make, server):
    cache = make(url=SearchOfValkey.from_url(server.url, protocol=2))
    cache.store(QUESTION, "yes", sources=["doc"])
    assert cache.lookup(PARAPHRASE).hit and cache.invalidate(source="doc") == 1


def test_an_exact_cache_needs_no_search(make, valkey, caplog):
    cache = make(url=valkey.url, policy=Policy.exact())
    with scope(tenant="a"):
        assert [cache.get_or_call(QUESTION, lambda: "yes").hit for _ in range(2)] == [False, True]
    assert cache.invalidate(tenant="a") == 1 and not caplog.text


def test_an_erasure_leaves_the_append_only_file_and_the_snapshot(redis_url, opened):
    def on_disk():
        return any(b"x" * 18 in f.read_bytes() for f in server.folder.rglob("*") if f.is_file())

    with searching("--appendonly", "yes", "--rdbcompression", "no") as server:
        put(store := opened(server.url), "private", A, size=18)
        server.run("SAVE")
        store.remove([A])
        assert on_disk()
        store.purge()
        eventually(lambda: not on_disk())  # Redis unlinks the old file in the background
        server.run("ACL", "SETUSER", "default", "-bgrewriteaof")
        with pytest.raises(RuntimeError, match="not its files"):
            store.purge()
