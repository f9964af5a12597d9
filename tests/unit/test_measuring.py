import dataclasses

import pytest

from semcache_core import Reply, Request
from tests.helpers import PARAPHRASE, QUESTION, TRAP


def test_one_frozen_event_for_each_request_with_no_text(make, do):
    events = []
    cache = make(on_event=events.append, prices={"m": (1, 10)})
    reply = Reply("In settings.", input_tokens=1000, output_tokens=100)
    for question in (QUESTION, QUESTION, PARAPHRASE, TRAP, "What is my balance?"):
        do(cache, "get_or_call", Request(question, model="m"), lambda: reply)
    assert [e.outcome for e in events] == ["miss", "exact", "semantic", "miss", "bypass"]
    assert len({event.scope for event in events[:4]}) == 1
    hit = events[2]
    assert (hit.entry_id, hit.input_tokens_saved, hit.cost_saved) == (
        events[0].entry_id,
        1000,
        0.002,
    )
    assert len(hit.distances) == 1 and hit.seconds > 0
    assert not any(word in repr(events) for word in ("two-factor", "settings", "balance"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        hit.outcome = "miss"
    stats = cache.stats()
    assert (stats.requests, stats.hit_rate, stats.tokens_saved, stats.entries) == (5, 0.4, 2200, 2)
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
    explanation = str(cache.explain("How can I turn off two-factor authentication?"))
    assert explanation.startswith("semantic") and f"{TRAP!r}: verified" in explanation
    assert cache.explain(PARAPHRASE).reason == cache.explain(PARAPHRASE).reason
    assert (cache.stats().requests, cache.stats().hit_rate) == (0, None)


def test_says_once_why_nearly_everything_is_bypassed(make, caplog):
    cache = make(require=["tenant"])
    for _ in range(100):
        cache.lookup(QUESTION)
    assert caplog.text.count("the scope lacks tenant") == 1
