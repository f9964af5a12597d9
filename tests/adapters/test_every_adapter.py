"""One table of scenarios through every adapter, sync and async, plain and streamed."""

import threading
from functools import partial

import pytest

from semcache_core import scope
from stand_ins.wire import Answer
from tests.adapters.doors import DOORS, langchain_global, langchain_wrapped, read
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP

STREAMING_DOORS = [door for door in DOORS if door is not langchain_global]


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def asynchronous(request):
    return request.param


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("door", DOORS)
def test_all_adapters_decide_alike(make, api, door, asynchronous, stream):
    events = []
    cache = make(on_event=events.append, flight_timeout=3600)
    cut = Answer("Open the", finish=None)
    acting = Answer(None, "tool_calls", [("send_email", {"to": "ann"})])
    table = [
        # scenario, question, differences, the provider's answer, outcome
        ("first", QUESTION, {}, "First.", "miss"),
        ("repeat", QUESTION, {}, None, "exact"),
        ("repeat, the other way", QUESTION, {"stream": not stream}, None, "exact"),
        ("paraphrase", PARAPHRASE, {}, None, "semantic"),
        ("trap", TRAP, {}, "Trap.", "miss"),
        ("other tenant", QUESTION, {"tenant": "globex"}, "Theirs.", "miss"),
        ("other model", QUESTION, {"model": "gpt-4o"}, "Larger.", "miss"),
        ("edited document", PARAPHRASE, {"document": "See the new manual."}, "New.", "miss"),
        ("cut stream", OTHER, {"stream": True}, cut, "miss"),
        ("tool call", OTHER, {}, acting, "miss"),
        ("neither was stored", OTHER, {}, "Paris.", "miss"),
        ("personal", "What is my balance?", {}, "Ten.", "bypass"),
    ]
    for scenario, question, differences, answer, outcome in table:
        api.respond, calls = lambda body, answer=answer: answer, len(api.requests)
        options = {"stream": stream, **differences}
        with scope(tenant=options.pop("tenant", "acme")):
            text = read(door, cache, api, asynchronous, question=question, **options)
        assert (scenario, [event.outcome for event in events]) == (scenario, [outcome])
        assert len(api.requests) - calls == (answer is not None)
        assert isinstance(answer, Answer) or text == (answer or "First.")
        events.clear()


@pytest.mark.parametrize("door", STREAMING_DOORS)
def test_a_streamed_miss_arrives_before_it_has_ended(cache, api, door, asynchronous):
    arrived, waited = threading.Event(), []
    api.respond = lambda body: Answer(
        "A long answer indeed.", midway=lambda: waited.append(arrived.wait(10))
    )
    assert (
        read(door, cache, api, asynchronous, True, QUESTION, on_text=arrived.set)
        == "A long answer indeed."
    )
    assert waited == [True]


# A chain that is abandoned still reads its model's stream to the end.
@pytest.mark.parametrize("door", [d for d in STREAMING_DOORS if d is not langchain_wrapped])
def test_an_abandoned_stream_stores_nothing(make, api, door, asynchronous):
    ask = partial(read, door, make(flight_timeout=5), api, asynchronous, True, QUESTION)
    left = threading.Event()
    api.respond = lambda body: Answer("A long answer indeed.", midway=lambda: left.wait(1))
    assert ask(on_text=lambda: True) == "A l"
    left.set()
    api.respond = lambda body: "Fresh."
    assert ask() == "Fresh."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("door", DOORS)
def test_a_truncated_answer_is_not_stored_and_a_published_one_is_served(cache, api, door, stream):
    api.respond = lambda body: Answer("Open the", "length")
    read(door, cache, api, False, stream, QUESTION)
    assert cache.stats().not_stored == {"the answer was truncated": 1}
    cache.publish(QUESTION, "Approved.")
    assert read(door, cache, api, False, stream, PARAPHRASE) == "Approved."


@pytest.mark.parametrize("door", DOORS)
def test_a_broken_store_costs_no_answer(cache, api, door, asynchronous):
    cache.close()
    texts = [read(door, cache, api, asynchronous, stream, QUESTION) for stream in (False, True)]
    assert texts == ["Answer number 1.", "Answer number 2."]
