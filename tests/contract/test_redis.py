from urllib.parse import quote

import pytest
import redis

from semcache_core import SemanticCache, SetupError, StoreError
from stand_ins.redis_server import NoRedis, conda_forge_server, started
from tests.helpers import OTHER, PARAPHRASE, QUESTION, Relay, unavailable


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url, protocol=2) as client:
        yield client


@pytest.fixture
def records(client, on_redis):
    return lambda: list(client.scan_iter(f"{on_redis['namespace']}:record:*"))


@pytest.fixture
def plain_server():
    try:
        return conda_forge_server()
    except NoRedis as error:
        unavailable(error)


@pytest.fixture
def relay(redis_url):
    relay = Relay(redis_url)
    yield relay
    relay.close()


def test_a_redis_without_search_says_what_to_run(plain_server):
    with started(plain_server) as url, pytest.raises(SetupError, match="Redis 8 or Redis Stack"):
        SemanticCache(url)


def test_a_wrong_password_is_a_setup_error_that_does_not_show_it(plain_server):
    with started(plain_server, "--requirepass", "ri,ght") as url:
        with pytest.raises(SetupError, match="login") as error:
            SemanticCache(url.replace("//", "//:hunter2@"))
        assert "hunter2" not in str(error.value)
        with pytest.raises(SetupError, match="no vector search"):  # past the login
            SemanticCache(url.replace("//", f"//:{quote('ri,ght')}@"))


def test_another_database_is_refused(relay):
    with pytest.raises(SetupError, match="database 0"):
        SemanticCache(f"{relay.url}/3")


def test_a_later_format_is_refused(client, on_redis):
    client.set(f"{on_redis['namespace']}:format", 99)
    with pytest.raises(SetupError, match="format 99"):
        SemanticCache(**on_redis)


def test_records_expire_in_redis_and_leave_it_when_invalidated(make, on_redis, client, records):
    cache = make(**on_redis)
    cache.store(QUESTION, "yes", sources=["doc"], ttl=100)
    assert cache.lookup(PARAPHRASE).hit
    assert [0 < client.ttl(key) <= 100 for key in records()] == [
        True
    ] * 3  # with a wording, a sample
    cache.invalidate(source="doc")
    assert records() == []


def test_clearing_leaves_other_keys_and_namespaces(make, on_redis, client):
    ours = make(**on_redis)
    theirs = make(**on_redis | {"namespace": on_redis["namespace"] + "2"})
    foreign = f"{on_redis['namespace']}:foreign"
    client.hset(foreign, "kind", "entry")
    theirs.store(QUESTION, "theirs")
    assert not ours.lookup(QUESTION).hit
    assert ours.clear() == 0
    assert client.exists(foreign) and theirs.clear() == 1


@pytest.mark.parametrize("body", [b"\xff\x00", b"{}", b""])
def test_a_corrupt_entry_is_a_miss_and_is_replaced(make, on_redis, client, records, body):
    cache = make(**on_redis)
    cache.store(QUESTION, "old")
    client.hset(records()[0], "body", body)
    assert not cache.lookup(PARAPHRASE).hit
    assert cache.get_or_call(QUESTION, lambda: "new").stored
    assert cache.lookup(PARAPHRASE).answer == "new"


def test_lost_indexes_are_rebuilt_before_an_invalidation_returns(make, on_redis, client):
    cache = make(**on_redis)
    cache.store(QUESTION, "old", sources=["doc"])
    for name in ("tags", "vector_384"):
        client.execute_command("FT.DROPINDEX", f"{on_redis['namespace']}:{name}")
    assert cache.invalidate(source="doc") == 1
    assert cache.get_or_call(QUESTION, lambda: "new").stored


def test_an_answer_in_flight_is_dropped_if_the_removal_log_is_lost(make, on_redis, client):
    cache = make(**on_redis)

    def answer():
        cache.invalidate(source="doc")
        client.delete(f"{on_redis['namespace']}:removals")
        cache.lookup(OTHER)
        return "stale"

    assert not cache.get_or_call(QUESTION, answer, sources=["doc"]).stored


@pytest.mark.parametrize("state", ["down", "frozen"])
@pytest.mark.parametrize("from_start", [True, False])
def test_a_failing_redis_is_a_miss_until_it_is_back(make, on_redis, relay, do, state, from_start):
    relay.state = state if from_start else "up"
    cache = make(**on_redis | {"url": relay.url}, timeout=0.5)
    relay.state = state
    result = do(cache, "get_or_call", QUESTION, lambda: "fresh")
    assert (result.outcome, result.answer, result.stored) == ("miss", "fresh", False)
    assert ("timed out" if state == "frozen" else "store failed") in result.reason
    relay.state = "up"
    assert any(do(cache, "get_or_call", QUESTION, lambda: "fresh").hit for _ in range(5))


def test_changes_that_did_not_reach_the_store_raise(make, on_redis, relay):
    cache = make(**on_redis | {"url": relay.url})
    relay.state = "down"
    for change in (cache.disable, cache.clear, lambda: cache.invalidate(source="doc")):
        with pytest.raises(StoreError):
            change()
    assert cache.stats().entries is None
