import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from semcache_core import scope
from tests.helpers import QUESTION


async def lead(cache, question=QUESTION, outcome="first"):
    """Start a request and hold it inside the model until `release` is set."""
    entered, release = asyncio.Event(), asyncio.Event()

    async def model():
        entered.set()
        await release.wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    task = asyncio.create_task(cache.aget_or_call(question, model))
    await entered.wait()
    return task, release


async def follow(cache):
    task = asyncio.create_task(cache.aget_or_call(QUESTION, lambda: "second"))
    assert not (await asyncio.wait([task], timeout=0.2))[0]
    return task


def test_threads_share_one_model_call(make, any_store):
    cache, calls, together = make(**any_store), [], threading.Barrier(12)

    def ask(_):
        together.wait()
        return cache.get_or_call(QUESTION, lambda: calls.append(1) or "yes").answer

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == ["yes"] * 12
    assert len(calls) == 1


async def test_tasks_share_one_model_call_within_each_scope(cache):
    calls = []

    async def ask(tenant):
        async def model():
            calls.append(tenant)
            await asyncio.sleep(0.01)
            return tenant

        with scope(tenant=tenant):
            return (await cache.aget_or_call(QUESTION, model)).answer

    assert await asyncio.gather(*map(ask, "ab" * 20)) == list("ab" * 20)
    assert sorted(calls) == ["a", "b"]


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
async def test_a_leader_that_ends_badly_releases_the_others(make, ending):
    cache = make(flight_timeout=600)
    leader, release = await lead(cache, outcome=KeyError())
    follower = await follow(cache)
    release.set() if ending == "fails" else leader.cancel()
    assert (await asyncio.wait_for(follower, 20)).answer == "second"
    with pytest.raises(KeyError if ending == "fails" else asyncio.CancelledError):
        await leader


async def test_a_cancelled_follower_disturbs_nobody(cache):
    leader, release = await lead(cache)
    quitter, follower = await follow(cache), await follow(cache)
    quitter.cancel()
    release.set()
    assert [(await task).answer for task in (leader, follower)] == ["first", "first"]


@pytest.mark.parametrize(("question", "limit"), [(QUESTION, 0.05), ("What is my balance?", 600)])
async def test_waiting_has_a_limit_and_bypasses_never_wait(make, question, limit):
    cache = make(flight_timeout=limit)
    leader, release = await lead(cache, question)
    result = await asyncio.wait_for(cache.aget_or_call(question, lambda: "second"), 20)
    release.set()
    assert (result.answer, (await leader).answer) == ("second", "first")


async def test_nobody_waits_for_a_leader_that_they_block(make):
    cache = make(flight_timeout=3600)
    leader, release = await lead(cache)
    assert cache.get_or_call(QUESTION, lambda: "second").answer == "second"
    release.set()
    await leader
    cache.clear()
    nested = cache.get_or_call(
        QUESTION, lambda: cache.get_or_call(QUESTION, lambda: "inner").answer
    )
    assert nested.answer == "inner"


async def test_the_event_loop_runs_while_an_embedder_works(make):
    loop, ticked = asyncio.get_running_loop(), threading.Event()

    def embedder(text):
        loop.call_soon_threadsafe(ticked.set)
        assert ticked.wait(5)
        return [1.0, 0.0]

    result = await make(embedder=embedder).alookup(QUESTION)
    assert "nothing is stored" in result.reason


async def test_one_scope_object_can_serve_overlapping_tasks(cache):
    acme = scope(tenant="acme")

    async def ask():
        with acme:
            await cache.aget_or_call(QUESTION, lambda: "yes")
        return (await cache.alookup(QUESTION)).hit

    assert await asyncio.gather(ask(), ask()) == [False, False]
