"""Real processes on one store. They are forked after use, as gunicorn's workers are."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.soak import soak
from semcache_core import scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
forks = multiprocessing.get_context("fork")


@pytest.fixture
def cache(make, shared_store):
    cache = make(**shared_store, flight_timeout=600)
    cache.get_or_call(OTHER, lambda: "Lima")
    return cache


@pytest.fixture
def child():
    children = []

    def child(job):
        children.append(forks.Process(target=job, daemon=True))
        children[-1].start()
        return children[-1]

    yield child
    for process in children:
        process.kill()
        process.join()


def test_a_child_reads_its_parents_writes_and_its_own_outlive_it(cache, child):
    child(lambda: cache.get_or_call(QUESTION, lambda: cache.lookup(OTHER).answer)).join()
    assert cache.lookup(PARAPHRASE).answer == "Lima"


def test_a_child_inherits_a_cache_in_memory(make, child):
    cache, answers = make(), forks.Queue()
    cache.get_or_call(QUESTION, lambda: "yes")
    child(lambda: answers.put(cache.lookup(PARAPHRASE).answer))
    assert answers.get(timeout=60) == "yes"


def test_writes_are_flushed_at_exit(make, on_file):
    script = """
import sys
from semcache_core import Policy, SemanticCache
cache = SemanticCache(sys.argv[1], timeout=30, policy=Policy.unscreened())
for n in range(200):
    cache.get_or_call(f"What is error {n}?", lambda: "done")
"""
    python("-c", script, on_file["url"])
    assert make(**on_file, clock=time.time).stats().entries == 200


def test_a_daemon_thread_that_goes_on_writing_does_not_keep_the_process_alive():
    script = """
import itertools, threading, time
from semcache_core import Policy, SemanticCache
cache = SemanticCache(timeout=30, policy=Policy.exact())
def ask():
    for n in itertools.count():
        cache.get_or_call(f"What is error {n}?", lambda: time.sleep(0.03) or "done")
threading.Thread(target=ask, daemon=True).start()
time.sleep(0.5)
print("ended")
"""
    assert python("-c", script).strip() == "ended"


@pytest.mark.parametrize("seconds", [0.3, 4], ids=["quick", "longer than a claim lasts"])
def test_processes_share_one_model_call(cache, child, seconds):
    together, answers = forks.Barrier(4), forks.Queue()

    def ask():
        together.wait()
        answers.put(cache.get_or_call(QUESTION, lambda: time.sleep(seconds) or os.getpid()).answer)

    for _ in range(4):
        child(ask)
    assert len({answers.get(timeout=60) for _ in range(4)}) == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["fails", "dies"])
def test_a_leader_in_another_process_releases_the_others(cache, child, ending):
    entered = forks.Event()
    leader = child(lambda: cache.get_or_call(QUESTION, lambda: entered.set() or time.sleep(600)))
    entered.wait()
    with ThreadPoolExecutor() as pool:
        follower = pool.submit(cache.get_or_call, QUESTION, lambda: "second")
        with pytest.raises(TimeoutError):
            follower.result(0.5)
        os.kill(leader.pid, ending)
        assert follower.result(20).answer == "second"


@pytest.mark.parametrize("change", ["invalidate", "disable"])
def test_another_process_overtakes_an_answer_in_flight(cache, child, change):
    job = cache.disable if change == "disable" else lambda: cache.invalidate(source="doc")
    cache.get_or_call(QUESTION, lambda: child(job).join() or "stale", sources=["doc"])
    cache.enable()
    assert not cache.lookup(QUESTION).hit


def test_event_loops_in_several_threads_share_one_model_call(cache):
    calls, together = [], threading.Barrier(4)

    async def model():
        calls.append(await asyncio.sleep(0.1))
        return "yes"

    async def main():
        with scope(tenant="acme"):
            return await asyncio.gather(*(cache.aget_or_call(QUESTION, model) for _ in range(5)))

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: (together.wait(), asyncio.run(main()))[1], range(4))
    assert ({result.answer for each in results for result in each}, len(calls)) == ({"yes"}, 1)


@pytest.mark.timeout(900)  # it starts nine processes, each with the models
def test_a_short_soak(redis_url):
    seen = soak(requests=4000, tenants=4, invalidating=0.02)
    assert seen["hits"] > 300 and seen["invalidations"] > 10
    assert [seen[fault] for fault in ("across scopes", "stale", "wrong", "exceptions")] == [0] * 4
