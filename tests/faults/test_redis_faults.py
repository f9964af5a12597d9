"""Real servers that are absent, killed, frozen, full or forgetful."""

import signal
from contextlib import contextmanager

import pytest

from semcache_core import StoreError, scope
from stand_ins.redis_fleets import behind_sentinel, redis_cluster
from tests.helpers import OTHER, PARAPHRASE, QUESTION, eventually, recovers


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    yield
    server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("fault", [killed, frozen])
@pytest.mark.parametrize("from_start", [True, False])
def test_requests_reach_the_model_and_stop_waiting_until_redis_is_back(
    make, server, do, fault, from_start
):
    cache = None if from_start else make(url=server.url, timeout=0.5)
    with fault(server):
        cache = cache or make(url=server.url, timeout=0.5)
        results = [do(cache, "get_or_call", QUESTION, lambda: "fresh") for _ in range(5)]
    assert {(r.outcome, r.answer, r.stored) for r in results} == {("miss", "fresh", False)}
    assert ("timed out" if fault is frozen else "store failed") in results[0].reason
    assert "left alone" in results[3].reason
    recovers(cache)


@pytest.mark.parametrize("fault", [killed, frozen])
def test_changes_that_did_not_reach_the_store_raise(make, server, fault):
    cache = make(url=server.url)
    with fault(server):
        for change in (cache.disable, lambda: cache.invalidate(source="doc")):
            with pytest.raises(StoreError):
                change()
        assert cache.stats().entries is None


def test_a_full_redis_still_serves_invalidates_and_disables(make, server):
    cache = make(url=server.url)
    cache.store(QUESTION, "old", sources=["doc"])
    server.run("CONFIG", "SET", "maxmemory", 1)
    assert cache.get_or_call(OTHER, lambda: "Lima").answer == "Lima"
    assert (cache.lookup(OTHER).hit, cache.lookup(PARAPHRASE).answer) == (False, "old")
    assert cache.invalidate(source="doc") == 1
    cache.disable()
    assert cache.lookup(QUESTION).outcome == "bypass"
    cache.enable()
    server.run("CONFIG", "SET", "maxmemory", 0)
    recovers(cache)


def test_eviction_of_any_key_revives_nothing(make, server):
    cache = make(url=server.url)

    def overtaken():
        cache.invalidate(source="doc")
        server.run("CONFIG", "SET", "maxmemory-policy", "allkeys-random", "maxmemory", 1)
        eventually(lambda: server.run("DBSIZE") == 0)
        server.run("CONFIG", "SET", "maxmemory", 0)
        cache.lookup(OTHER)
        return "stale"

    cache.get_or_call(QUESTION, overtaken, sources=["doc"])
    assert not cache.lookup(QUESTION).hit
    recovers(cache)


def test_the_kill_switch_outlives_an_empty_restart(make, server):
    cache = make(url=server.url)
    make(url=server.url).disable()
    cache.lookup(QUESTION)
    with killed(server):
        pass
    newcomer = make(url=server.url)
    assert [c.lookup(QUESTION).outcome for c in (cache, newcomer)] == ["bypass"] * 2


@pytest.mark.parametrize("invalidated", [True, False])
def test_a_snapshot_is_served_from_unless_it_lacks_an_invalidation(make, server, invalidated):
    cache = make(url=server.url)
    cache.store(QUESTION, "old", sources=["doc"])
    server.run("SAVE")
    if invalidated:
        cache.invalidate(source="doc")
    with killed(server):
        pass
    assert [c.lookup(QUESTION).hit for c in (cache, make(url=server.url))] == [not invalidated] * 2


def test_a_failover_keeps_entries_and_invalidations(make, redis_url):
    with behind_sentinel() as (url, primary, replica):
        cache = make(url=url, timeout=1)
        cache.store(QUESTION, "kept")
        cache.store(OTHER, "old", sources=["doc"])
        with frozen(replica), pytest.raises(StoreError, match="replica"):
            cache.invalidate(source="doc")
        cache.invalidate(source="doc")
        primary.kill()
        assert cache.get_or_call(OTHER, lambda: "fresh").answer == "fresh"
        eventually(lambda: cache.lookup(PARAPHRASE).answer == "kept")
        assert cache.lookup(OTHER).answer != "old" and cache.invalidate(intent="informational")


def test_a_cluster_that_lost_a_server_serves_and_invalidates_on_the_others(make, redis_url):
    with redis_cluster() as servers:
        cache = make(url=servers[0].url, timeout=0.5)
        for tenant in range(40):
            with scope(tenant=tenant):
                cache.store(QUESTION, "old", sources=["doc"])
        lost = len(servers[1].run("KEYS", "*:records:*"))
        with killed(servers[1]):
            hits = 0
            for tenant in [*range(40)] * 3:
                with scope(tenant=tenant):
                    hits += cache.lookup(QUESTION).hit
            assert 0 < hits == 3 * (40 - lost)
            with pytest.raises(StoreError):
                cache.invalidate(source="doc")
            assert [s.run("KEYS", "*:records:*") for s in servers[::2]] == [[], []]
        for tenant in range(8):
            with scope(tenant=tenant):
                recovers(cache)
