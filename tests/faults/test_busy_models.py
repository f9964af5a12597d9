"""An answer that was paid for is stored, however busy the models are."""

import threading

import pytest

from semcache_core import depends_on
from semcache_core.matching.models.defaults import default_embedder
from tests.helpers import OTHER


@pytest.fixture
def busy_embedder():
    """Occupies every worker of the default embedder until the event is set."""
    free = threading.Event()
    for _ in range(16):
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
