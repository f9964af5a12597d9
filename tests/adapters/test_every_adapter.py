"""One table of scenarios through every adapter, sync and async, plain and streamed."""

import threading
from contextlib import nullcontext
from functools import partial
from itertools import islice

import pytest
from llama_index.core.llms import ChatMessage

from llamaindex_semcache import CachedLLM
from semcache_core import asking, control, scope
from stand_ins.wire import Answer
from tests.adapters.doors import (
    DOORS,
    client,
    langchain_global,
    langchain_model,
    langchain_wrapped,
    llama,
    llama_llm,
    openai_chat,
    openai_responses,
    read,
)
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
    assert read(door, cache, api, False, stream, PARAPHRASE) == "Open the"
    with control(published=True):
        assert read(door, cache, api, False, stream, PARAPHRASE) == "Approved."


@pytest.mark.parametrize("door", DOORS)
def test_a_broken_store_costs_no_answer(cache, api, door, asynchronous):
    cache.close()
    texts = [read(door, cache, api, asynchronous, stream, QUESTION) for stream in (False, True)]
    assert texts == ["Answer number 1.", "Answer number 2."]


@pytest.mark.parametrize("chunks_read", [0, 1])
@pytest.mark.parametrize("door", [llama_llm, openai_chat, openai_responses, langchain_model])
def test_nobody_waits_for_a_stream_that_its_reader_has_left_open(make, api, door, chunks_read):
    cache = make(flight_timeout=3600)
    with asking(QUESTION) if door is openai_chat else nullcontext():
        stream, _ = door(cache, api, "", True, "gpt-4o-mini", "See the manual.", QUESTION)
        kept = list(islice(stream, chunks_read))
    texts = []
    other = threading.Thread(
        target=lambda: texts.append(read(door, cache, api, False, False, QUESTION)), daemon=True
    )
    other.start()
    other.join(60)
    assert (len(kept), texts) == (chunks_read, [f"Answer number {len(api.requests)}."])


@pytest.mark.parametrize("door", [llama_llm, openai_chat])
@pytest.mark.parametrize(
    ("header", "answers"),
    [
        ("no-cache", [2, 2]),
        ("No-Store", [2, 1]),
        ("private, max-age=60", [1, 1]),
        ('max-age="5"', [2, 2]),
        ("max-age=0", [2, 2]),
        ("max-age=soon", [2, 2]),
    ],
)
def test_a_cache_control_header_steers_one_call(cache, api, clock, door, header, answers):
    def ask(**options):
        message = {"role": "user", "content": QUESTION}
        if door is llama_llm:
            llm = CachedLLM(llama(api), cache)
            return llm.chat([ChatMessage(**message)], **options).message.content
        create = client(cache, api, "").chat.completions.create
        return create(model="m", messages=[message], **options).choices[0].message.content

    ask()
    clock.now += 10
    texts = [ask(extra_headers={"Cache-Control": header}), ask()]
    assert texts == [f"Answer number {number}." for number in answers]
