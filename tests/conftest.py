import asyncio
import contextvars
import os
from uuid import uuid4

import pytest
import redis
from hypothesis import settings
from langchain_core.globals import set_llm_cache

from semcache_core import SemanticCache
from stand_ins.openai_server import OpenAIServer
from stand_ins.redis_fleets import behind_sentinel, redis_cluster
from stand_ins.redis_server import NoRedis, Server, conda_forge_server, redis_with_search, searching
from tests.helpers import Clock, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    for name in list(os.environ):
        if name in ("SEMCACHE_URL", "SEMCACHE_MODELS") or name.startswith(
            ("OPENAI_", "LANGSMITH_")
        ):
            monkeypatch.delenv(name)
    yield
    set_llm_cache(None)


@pytest.fixture(scope="session")
def redis_url():
    try:
        with redis_with_search() as url:
            yield url
    except NoRedis as error:
        unavailable(error)


@pytest.fixture
def on_redis(redis_url):
    """The arguments for a namespace of this test's own."""
    namespace = f"test-{uuid4().hex}"
    yield {"url": redis_url, "namespace": namespace}
    with redis.Redis.from_url(redis_url, protocol=2) as client:
        for index in client.execute_command("FT._LIST"):
            if index.startswith(namespace.encode()):
                client.execute_command("FT.DROPINDEX", index)
        for key in client.scan_iter(f"{namespace}:*"):
            client.delete(key)


@pytest.fixture(scope="session")
def cluster(redis_url):
    with redis_cluster() as servers:
        yield servers


@pytest.fixture(scope="session")
def sentinel_url(redis_url):
    with behind_sentinel(down_after_seconds=3600) as (url, *_):
        yield url


@pytest.fixture
def on_cluster(cluster):
    return {"url": cluster[0].url, "namespace": f"test-{uuid4().hex}"}


@pytest.fixture
def on_sentinel(sentinel_url):
    return {"url": sentinel_url, "namespace": f"test-{uuid4().hex}"}


@pytest.fixture
def server(redis_url):
    """A Redis of this test's own, to break."""
    with searching() as server:
        yield server


@pytest.fixture
def valkey():
    """A server without search."""
    try:
        with Server(conda_forge_server("valkey-server"), "--save", "") as server:
            yield server
    except NoRedis as error:
        unavailable(error)


@pytest.fixture
def on_file(tmp_path):
    return {"url": tmp_path / "answers.db"}


@pytest.fixture
def on_memory():
    return {"url": ":memory:"}


@pytest.fixture(params=["memory", "file", "redis"])
def any_store(request):
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture(params=["file", "redis"])
def shared_store(request):
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def make(clock):
    """Makes caches that a slow machine cannot time out, and closes them."""
    made = []

    def make(**options):
        made.append(SemanticCache(**{"clock": clock, "timeout": 30, "audit_rate": 0, **options}))
        return made[-1]

    yield make
    for cache in made:
        cache.close()


@pytest.fixture
def cache(make):
    return make()


@pytest.fixture(params=["sync", "async"])
def do(request):
    """Calls `method` or its async twin, so that one test covers both paths."""
    with asyncio.Runner() as runner:

        def do(target, method, *args, **kwargs):
            if request.param == "sync":
                return getattr(target, method)(*args, **kwargs)
            twin = getattr(target, f"a{method}")
            return runner.run(twin(*args, **kwargs), context=contextvars.copy_context())

        yield do


@pytest.fixture
def api():
    with OpenAIServer() as server:
        yield server
