import re
import time
from urllib.parse import quote

import pytest
import redis
import redis.asyncio
import trustme

from semcache_core import SemanticCache, SetupError, scope
from stand_ins.redis_server import NoRedis, Server, conda_forge_server, free_port, searching
from tests.helpers import OTHER, PARAPHRASE, QUESTION, eventually, unavailable


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url, protocol=2) as client:
        yield client


@pytest.fixture
def records(client, on_redis):
    return lambda: list(client.scan_iter(f"{on_redis['namespace']}:records:*"))


@pytest.fixture
def plain_server():
    try:
        return conda_forge_server()
    except NoRedis as error:
        unavailable(error)


def test_a_redis_without_search_says_what_to_run(plain_server):
    with Server(plain_server) as server, pytest.raises(SetupError, match="Redis 8 or Redis Stack"):
        SemanticCache(server.url)


def test_a_wrong_password_is_a_setup_error_that_does_not_show_it(plain_server):
    with Server(plain_server, "--requirepass", "ri,ght") as server:
        url = server.url
        with pytest.raises(SetupError, match="login") as error:
            SemanticCache(url.replace("//", "//:hunter2@"))
        assert "hunter2" not in str(error.value)
        with pytest.raises(SetupError, match="no vector search"):  # past the login
            SemanticCache(url.replace("//", f"//:{quote('ri,ght')}@"))


def test_a_later_format_is_refused(client, on_redis):
    client.set(f"{on_redis['namespace']}:format", 99)
    with pytest.raises(SetupError, match="format 99"):
        SemanticCache(**on_redis)


def test_records_expire_in_redis_and_leave_it_when_invalidated(make, on_redis, client, records):
    cache = make(**on_redis)
    cache.store(QUESTION, "yes", sources=["doc"], ttl=100)
    assert cache.lookup(PARAPHRASE).hit
    cache.flush()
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


def test_a_lost_vector_index_is_rebuilt(make, on_redis, client):
    cache = make(**on_redis)
    cache.store(QUESTION, "old")
    client.execute_command("FT.DROPINDEX", f"{on_redis['namespace']}:vectors_384")
    eventually(lambda: cache.lookup(PARAPHRASE).hit)


def test_an_answer_in_flight_is_dropped_if_the_removal_log_is_lost(make, on_redis, client):
    cache = make(**on_redis)

    def answer():
        cache.invalidate(source="doc")
        client.delete(*client.keys(f"{on_redis['namespace']}:*:log"))
        cache.lookup(OTHER)
        return "stale"

    cache.get_or_call(QUESTION, answer, sources=["doc"])
    assert not cache.lookup(QUESTION).hit


def test_another_database_is_refused(server):
    with pytest.raises(SetupError, match="database 0"):
        SemanticCache(f"{server.url}/3")


def works(cache):
    cache.get_or_call(QUESTION, lambda: "oui, à l'écran", sources=["doc"])
    assert cache.lookup(PARAPHRASE).answer == "oui, à l'écran"
    cache.disable(intent="informational")
    assert (cache.disabled(), cache.stats().entries, len(cache.entries())) == (
        ["informational"],
        1,
        1,
    )
    cache.enable()
    assert cache.invalidate(source="doc") == 1 and not cache.lookup(QUESTION).hit
    assert cache.stats().requests == 3


@pytest.mark.parametrize("written", [quote, str])
def test_a_password_with_odd_characters(make, redis_url, written):
    password = "p@ss,w/r#d?: é&cluster=true"
    with searching("--requirepass", password) as server:
        works(make(url=server.url.replace("//", f"//default:{written(password)}@")))


def test_tls(make, redis_url, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    own = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    own.write_to_path(pem := str(tmp_path / "server.pem"))
    tls = "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"
    with searching("--tls-port", str(port), *tls):
        works(make(url=f"rediss://127.0.0.1:{port}?ssl_ca_certs={trusted}"))
        assert not make(url=f"rediss://127.0.0.1:{port}").store(QUESTION, "untrusted").stored


@pytest.mark.parametrize("settings", [{}, {"protocol": 2}, {"protocol": 3}])
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_the_applications_own_client(make, request, kind, settings, decode):
    place = request.getfixturevalue(f"on_{kind}")
    connect = (redis.Redis if kind == "redis" else redis.RedisCluster).from_url
    with connect(place["url"], decode_responses=decode, **settings) as own:
        works(cache := make(**place | {"url": own}))
        cache.close()
        assert own.ping()


def test_an_async_client_is_refused():
    with pytest.raises(SetupError, match="synchronous"):
        SemanticCache(redis.asyncio.Redis(host="127.0.0.1", port=free_port()))


def test_a_cluster_spreads_tenants_and_shares_what_is_published(make, on_cluster, cluster):
    cache = make(**on_cluster)
    works(cache)
    cache.publish(OTHER, "Lima")
    for tenant in range(40):
        with scope(tenant=tenant):
            cache.get_or_call(QUESTION, lambda tenant=tenant: f"For {tenant}.")
            assert cache.lookup(PARAPHRASE).answer == f"For {tenant}."
            assert cache.lookup(PARAPHRASE).reason == "a wording verified before"
            assert cache.lookup("What is Peru's capital?").answer == "Lima"
    cache.flush()
    records = f"{on_cluster['namespace']}:records:*"
    assert all(server.run("KEYS", records) for server in cluster)
    assert cache.clear() == 41 and not any(server.run("KEYS", records) for server in cluster)


def test_nothing_is_left_of_expired_entries(make, server):
    cache = make(url=server.url, ttl=5, clock=time.time)
    cache.get_or_call(QUESTION, lambda: "yes", sources=["doc"])
    assert cache.get_or_call(PARAPHRASE, lambda: "yes").hit
    cache.flush()
    assert server.run("KEYS", "*:index")
    lasting = re.compile(rb".*:(format|state|log|counts.*)")
    eventually(lambda: all(map(lasting.fullmatch, server.run("KEYS", "*"))))
