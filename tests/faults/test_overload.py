"""Slow and failing parts, too much traffic, and inputs past their limits."""

import asyncio
import re
import threading
import time
from uuid import uuid4

import pytest
from openai import OpenAI

from semcache_core import Embedder, Policy, Request, depends_on, scope
from semcache_core._runtime import workers
from semcache_core.stores.sqlite.store import SQLiteStore
from stand_ins.redis_server import free_port
from tests.helpers import PARAPHRASE, QUESTION, eventually, recovers


def test_a_remote_embedder_that_is_down(make):
    client = OpenAI(base_url=f"http://127.0.0.1:{free_port()}", api_key="none", max_retries=0)
    cache = make(embedder=Embedder(client))
    results = [cache.get_or_call(f"{QUESTION} {n}", lambda: "fresh") for n in "abcde"]
    assert {result.answer for result in results} == {"fresh"}
    assert "embedder failed" in results[0].reason and "left alone" in results[4].reason
    assert cache.lookup(f"{QUESTION} a").outcome == "exact"


def test_calls_that_hang_for_good_do_not_keep_an_embedder_from_recovering(make, monkeypatch):
    monkeypatch.setattr(workers, "_REST_SECONDS", 0)
    hanging, end = [True], threading.Event()
    cache = make(embedder=lambda text: (hanging and end.wait()) or [1.0, 0.0], timeout=0.1)
    assert all(re.search("timed out|no time", cache.lookup(QUESTION).reason) for _ in range(20))
    hanging.clear()
    recovers(cache)
    end.set()


@pytest.fixture
def gated_embedder():
    """It takes 50 ms, and does not start while its gate is cleared."""
    gate = threading.Event()
    gate.set()
    yield lambda text: (gate.wait() and time.sleep(0.05)) or [1.0, 0.0], gate
    gate.set()


async def test_overload_is_shed_and_not_queued(make, on_file, gated_embedder):
    embedder, gate = gated_embedder
    cache = make(**on_file, embedder=embedder, policy=Policy.unscreened(), timeout=1)
    for n in range(30):  # which shows how long it takes
        await cache.alookup(f"What is error {n}?")
    gate.clear()
    results = await asyncio.gather(*(cache.alookup(f"{QUESTION} {n}") for n in range(1000)))
    assert sum(result.reason == "the embedder is overloaded" for result in results) > 500
    gate.set()
    eventually(lambda: "nothing is stored" in cache.lookup(QUESTION).reason)


async def test_a_stalled_event_loop_is_not_held_against_a_resource(make, on_file, gated_embedder):
    embedder, gate = gated_embedder
    cache = make(**on_file, embedder=embedder, policy=Policy.unscreened(), timeout=0.5)
    gate.clear()
    lookups = asyncio.gather(*(cache.alookup(f"{QUESTION} {n}") for n in range(5)))
    asyncio.get_running_loop().call_soon(time.sleep, 1.1)
    assert {result.reason for result in await lookups} == {"the embedder timed out"}
    gate.set()
    assert "left alone" not in (await cache.alookup(QUESTION)).reason


@pytest.fixture
def held_writes(monkeypatch):
    """The store's writes wait for `go`, and the size of each batch is noted."""
    go, batches, write = threading.Event(), [], SQLiteStore.write

    def held(store, writes):
        go.wait()
        batches.append(len(writes))
        return write(store, writes)

    monkeypatch.setattr(SQLiteStore, "write", held)
    monkeypatch.setattr("semcache_core.stores.client._STUCK_SECONDS", 60)
    yield go, batches
    go.set()


def test_writes_are_batched_off_the_response_path_and_their_queue_is_bounded(make, held_writes):
    (go, batches), cache = held_writes, make(policy=Policy.unscreened())
    results = [
        cache.get_or_call(Request(f"Step {n}", continuation=True), lambda: "done")
        for n in range(2300)
    ]
    go.set()
    assert "too many writes" in results[-1].not_stored_because
    assert cache.lookup(Request("Step 1999", continuation=True)).hit
    assert sum(batches) >= 2000 and len(batches) < 20


def test_another_cache_of_this_process_reads_a_write_under_way(make, on_file, held_writes):
    writer, reader = make(**on_file), make(**on_file)
    writer.get_or_call(QUESTION, lambda: "yes")
    threading.Timer(0.3, held_writes[0].set).start()
    assert reader.lookup(PARAPHRASE).answer == "yes"


@pytest.mark.parametrize(
    ("question", "names", "sources", "reason"),
    [
        ("why " * 1_000_001, {}, [], "over 4,000,000 characters"),
        (QUESTION, {"groups": list(range(2001))}, [], "over 2,000 values"),
        (QUESTION, {"tenant": "x" * 100_001}, [], "over 100,000 characters"),
        (QUESTION, {}, map(str, range(2001)), "over 2,000 sources"),
    ],
    ids=["question", "scope values", "scope length", "sources"],
)
def test_a_request_past_a_limit_is_bypassed(cache, question, names, sources, reason):
    with scope(**names), depends_on(sources):
        result = cache.get_or_call(Request(question), lambda: "fresh")
    assert (result.outcome, result.answer) == ("bypass", "fresh") and reason in result.reason


def test_input_up_to_the_limits_is_cached(make, any_store):
    cache, answer = make(**any_store), "Press the button. " * 100_000
    with scope(groups=list(range(2000))), depends_on(map(str, range(2000))):
        assert "over 2,000,000" in cache.store(QUESTION, answer * 2).not_stored_because
        cache.get_or_call(QUESTION, lambda: answer)
        assert cache.lookup(PARAPHRASE).answer == answer
    assert cache.invalidate(source="1999", groups=1999) == 1


async def test_a_burst_while_an_embedder_hangs_leaves_no_backlog(make):
    hanging, end = [], threading.Event()

    def embedder(text):
        end.wait(None if hanging else 0.08)
        return [1.0, 0.0]

    cache = make(embedder=embedder, policy=Policy.unscreened(), timeout=0.25)
    for hangs in ([], [], [], [True]):
        hanging[:] = hangs
        await asyncio.gather(*(cache.alookup(f"What is {uuid4()}?") for _ in range(150)))
    hanging.clear()
    eventually(lambda: "nothing is stored" in cache.lookup(QUESTION).reason, 10)
    end.set()
