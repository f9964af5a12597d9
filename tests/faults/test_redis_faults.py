"""Real servers that are absent, killed, frozen, full or forgetful."""

import signal
from contextlib import contextmanager

import pytest

from semcache_core import StoreError, scope
from stand_ins.redis_fleets import redis_cluster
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
        results = [do(cache, "get_or_call", QUESTION, lambda: "fresh") for _ in range(8)]
    assert {(r.outcome, r.answer, r.stored) for r in results} == {("miss", "fresh", False)}
    assert ("timed out" if fault is frozen else "store failed") in results[0].reason
    assert any("left alone" in result.reason for result in results)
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


def test_a_cluster_that_lost_a_server_serves_and_invalidates_on_the_others(make, redis_url):
    with redis_cluster() as servers:
        cache = make(url=servers[0].url, timeout=5)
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
