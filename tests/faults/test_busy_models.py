"""An answer that was paid for is stored, however busy the models or the store are."""

import contextvars
import threading

import pytest

from semcache_core import Policy, depends_on
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.stores import open_store
from tests.helpers import OTHER


@pytest.fixture
def busy_embedder():
    """Occupies every worker of the default embedder until the event is set."""
    free = threading.Event()
    for _ in range(32):
        default_embedder(None).pool.submit(free.wait)
    yield free
    free.set()


def test_an_answer_waits_for_busy_models_and_its_caller_does_not(make, request):
    cache = make(timeout=1)
    cache.store(OTHER, "Lima.")
    free = request.getfixturevalue("busy_embedder")
    question, answer = "How do I descale a moka pot?", {"text": "Soak it in vinegar."}

    def ask():
        with depends_on("doc:moka"):
            return answer

    assert "embedder" in cache.get_or_call(question, ask).reason
    assert cache.lookup(OTHER).hit
    answer["text"] = "Changed by its caller."
    free.set()
    cache.flush()
    assert cache.lookup("How can I descale a moka pot?").answer == {"text": "Soak it in vinegar."}
    assert cache.invalidate(source="doc:moka") == 1


def test_an_invalidation_beats_an_answer_that_is_waiting(make, request):
    cache = make(timeout=1)
    free = request.getfixturevalue("busy_embedder")
    cache.get_or_call("How do I season a wok?", lambda: "With oil.", sources=["doc:wok"])
    cache.invalidate(source="doc:wok")
    free.set()
    cache.flush()
    assert cache.stats().entries == 0


def busy_for_one_read(make):
    """A cache, and the event that lets the store go on."""
    store, free = open_store(":memory:"), threading.Event()
    store.concurrency, store.read_within, read = 2, lambda keys, seconds: None, store.read
    cache = make(url=store, policy=Policy.exact(), timeout=2)
    cache.publish("How do I clean a wok?", "With water.")

    def slow(keys):
        store.read = read
        other = threading.Thread(target=contextvars.Context().run, args=[cache.lookup, OTHER])
        other.start()  # the store does serve others meanwhile
        free.wait()
        return read(keys)

    store.read = slow
    return cache, free


@pytest.mark.parametrize("invalidated", [False, True])
def test_an_answer_is_stored_though_the_store_was_too_busy_to_be_read(make, invalidated):
    cache, free = busy_for_one_read(make)

    def ask():
        free.set()
        if invalidated:
            cache.invalidate(source="doc:wok")
        return "With oil."

    assert "timed out" in cache.get_or_call("How do I season a wok?", ask, sources="doc:wok").reason
    cache.flush()
    assert cache.lookup("How do I season a wok?").hit != invalidated


def test_such_an_answer_does_not_outrank_a_published_one(make):
    cache, free = busy_for_one_read(make)
    result = cache.get_or_call("How do I clean a wok?", lambda: free.set() or "With soap.")
    assert result.answer == "With soap."
    cache.flush()
    assert cache.lookup("How do I clean a wok?").answer == "With water."
