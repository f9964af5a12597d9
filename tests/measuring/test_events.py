import dataclasses
from pathlib import Path

import llama_index.core
import pytest

from semcache_core import Reply, Request, Usage, scope
from tests.helpers import PARAPHRASE, QUESTION, TRAP, python


def test_one_frozen_event_for_each_request_with_no_text(make, do):
    events = []
    cache = make(on_event=events.append, prices={"m": (1, 10)})
    reply = Reply("In settings.", usage=Usage(1000, 100))
    for question in (QUESTION, QUESTION, PARAPHRASE, TRAP, "What is my balance?"):
        do(cache, "get_or_call", Request(question, model="m"), lambda: reply)
    assert [e.outcome for e in events] == ["miss", "exact", "semantic", "miss", "bypass"]
    assert len({event.scope for event in events[:4]}) == 1
    hit = events[2]
    assert (hit.entry_id, hit.tokens_saved, hit.cost_saved) == (
        events[0].entry_id,
        1100,
        0.002,
    )
    assert len(hit.distances) == 1 and hit.seconds > 0
    assert not any(word in repr(events) for word in ("two-step", "settings", "balance"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        hit.outcome = "miss"
    stats = cache.stats()
    assert (stats.requests, stats.hit_rate, stats.saved["exact"].tokens, stats.entries) == (
        5,
        0.4,
        1100,
        2,
    )
    assert stats.reasons["the questions differ in opposite words"] == 1


def test_text_is_in_events_on_request(make):
    events = []
    make(on_event=events.append, text_in_events=True).lookup(QUESTION)
    assert events[0].question == QUESTION


def test_a_failing_hook_does_not_reach_the_caller(make):
    assert make(on_event=lambda event: 1 / 0).get_or_call(QUESTION, lambda: "yes").stored


def test_explain_gives_verdicts_and_leaves_no_trace(cache):
    cache.store(QUESTION, "on")
    cache.store(TRAP, "off")
    explanation = str(cache.explain("How can I turn off two-step verification?"))
    assert explanation.startswith("semantic") and f"{TRAP!r}: verified" in explanation
    assert cache.explain(PARAPHRASE).reason == cache.explain(PARAPHRASE).reason
    assert (cache.stats().requests, cache.stats().hit_rate) == (0, None)


def test_says_once_why_nearly_everything_is_bypassed(make, caplog):
    cache = make(require=["tenant"])
    for _ in range(100):
        cache.lookup(QUESTION)
    assert caplog.text.count("the scope lacks tenant") == 1


def test_says_once_that_the_system_prompt_keeps_changing(make, caplog):
    cache = make(optional=["tenant"])
    for number in range(40):
        with scope(tenant=number):
            cache.lookup(Request(QUESTION, system=f"You work for company {number}."))
        cache.lookup(Request(QUESTION, system=f"Be brief, version {number % 3}."))
    assert not caplog.text
    for second in range(40):
        cache.lookup(Request(QUESTION, system=f"It is 12:00:{second}."))
    assert caplog.text.count("changes on nearly every call") == 1


COUNTING = f"""
import tiktoken.load
from semcache_core import Request, SemanticCache
tiktoken.load.read_file = lambda url: exit("a download")
cache = SemanticCache(timeout=30)
for model in ("gpt-4o", "gpt-4o", "claude", "claude"):
    cache.get_or_call(Request({QUESTION!r}, model=model), lambda: "Type <|endoftext|>")
print(*sorted(cache.stats().saved["exact"].counted_by))
"""


def test_tokens_are_counted_by_tiktoken_only_if_it_need_not_download(tmp_path):
    shipped = Path(llama_index.core.__file__).parent / "_static/tiktoken_cache"
    assert python("-c", COUNTING, TIKTOKEN_CACHE_DIR=str(shipped)).split() == [
        "estimate",
        "tiktoken",
    ]
    for file in shipped.glob("[0-9a-f]*"):
        (tmp_path / file.name).write_text("damaged")
    assert python("-c", COUNTING, TIKTOKEN_CACHE_DIR=str(tmp_path)).split() == ["estimate"]


def test_writing_a_prefix_counts_against_what_reading_it_saves(make):
    cache = make(prices={"m": (4e6, 0, 1e6, 5e6)})
    usage = Usage(100, 1, cached=10, cache_write=50)
    cache.get_or_call(Request(QUESTION, model="m"), lambda: Reply("Yes.", usage=usage))
    assert cache.stats().saved["prefix"].cost == 10 * 3 - 50 * 1
