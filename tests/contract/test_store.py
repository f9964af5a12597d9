"""Our own stores, through the suite that we ship."""

from contextlib import closing

import numpy as np
import pytest
import redis

from semcache_core._runtime.vectors import unit
from semcache_core.stores import Record, Write, open_store
from semcache_core.stores.testing import ExactStoreSuite, StoreSuite
from stand_ins.redis_fleets import redis_cluster


@pytest.fixture(scope="module")
def lone_node(redis_url):
    with redis_cluster(1) as (server,), redis.Redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def on_proxy(lone_node, on_redis):
    """A plain client to a server that enforces slots, as a managed service's proxy does."""
    return on_redis | {"url": lone_node}


@pytest.fixture
def on_fan_out(lone_node, on_redis):
    """A cluster in which each search sees every record, as Redis 8's does."""
    return on_redis | {"url": f"redis://127.0.0.1:{lone_node.get_connection_kwargs()['port']}"}


class TestOurStores(StoreSuite):
    @pytest.fixture(params=["memory", "file", "redis", "sentinel", "cluster", "proxy", "fan_out"])
    def store(self, request):
        place = request.getfixturevalue(f"on_{request.param}")
        with closing(open_store(place["url"], namespace=place.get("namespace"))) as store:
            yield store


class TestValkeyWithoutSearch(ExactStoreSuite):
    @pytest.fixture
    def store(self, valkey):
        with closing(open_store(valkey.url)) as store:
            yield store


def test_the_nearest_is_found_among_many():
    """Past a size, the embedded store scans a shortlist."""
    rng, store = np.random.default_rng(0), open_store(":memory:")
    vectors = rng.normal(0.5, size=(15_000, 256))  # off centre, as some embedders' are
    store.write(
        [
            Write(
                Record(str(n), "entry", b"%d" % n, frozenset("b" if n else ""), 2e9, "a", unit(v))
            )
            for n, v in enumerate(vectors)
        ]
    )
    for n in range(0, 15_000, 150):
        assert store.nearest(["a"], unit(vectors[n] + rng.normal(size=256)), 5)[0].body == b"%d" % n
    store.remove(["b"])
    assert [found.body for found in store.nearest(["a"], unit(vectors[7]), 5)] == [b"0"]
