import asyncio
import random
import threading

import pytest

from semcache_core import Costs, LLMJudge, Policy, Reply, SemanticCache, scope
from semcache_core.stats.costs import payoff
from semcache_core.stats.judges import Judge
from semcache_core.stats.stats import figures_of
from stand_ins.wire import Answer
from tests.adapters.doors import DOORS, langchain_global, read
from tests.helpers import OTHER, PARAPHRASE, QUESTION


def equal(question, cached, fresh):
    return cached == fresh


def test_every_fiftieth_semantic_hit_is_audited_and_never_the_first():
    with SemanticCache(timeout=30) as cache:
        cache.store(QUESTION, "Yes.")
        audited = []
        for number in range(1, 101):
            for question in (QUESTION, PARAPHRASE):
                assert cache.get_or_call(question, lambda n=number: audited.append(n) or "Yes.").hit
        cache.flush()
        assert (sorted(audited), cache.stats().audits["right"]) == ([50, 100], 2)


def test_nothing_measured_is_never_shown_as_zero(cache):
    cache.store(QUESTION, "Yes.")
    cache.get_or_call(PARAPHRASE, lambda: 1 / 0)
    stats = cache.stats()
    assert stats.false_hit_rate is None and stats.json()["false_hit_rate"] is None
    assert "not measured yet" in str(stats).split("false-hit rate")[1].splitlines()[0]


def test_the_caller_does_not_wait_and_a_wrong_match_is_never_served_again(make, shared_store):
    cache, other = make(**shared_store, audit_rate=1, judge=equal), make(**shared_store)
    returned = threading.Event()
    cache.store(QUESTION, "Old.", sources=["doc"])
    assert cache.get_or_call(PARAPHRASE, lambda: returned.wait(10) and "New.").answer == "Old."
    returned.set()
    cache.flush()
    assert other.stats().false_hit_rate.value == 1
    assert other.report().worst[0].kind == "found wrong"
    assert "found wrong" in other.lookup(PARAPHRASE).reason and other.lookup(QUESTION).hit
    other.invalidate(source="doc")
    other.store(PARAPHRASE, "A new entry, the other way round.")
    assert not other.lookup(QUESTION).hit


async def test_an_async_audit_runs_on_the_callers_loop(make):
    cache, loop = make(audit_rate=1), asyncio.get_running_loop()

    async def model():
        return "Yes." if asyncio.get_running_loop() is loop else None

    await cache.aget_or_call(QUESTION, model)
    assert (await cache.aget_or_call(PARAPHRASE, model)).hit
    await cache.aflush()
    assert cache.stats().audits["right"] == 1


@pytest.mark.parametrize(
    ("judge", "model"),
    [
        (lambda *texts: None, lambda: "Yes."),
        (lambda *texts: 1 / 0, lambda: "Yes."),
        (LLMJudge(lambda prompt: "Unsure."), lambda: "Yes."),
        (equal, lambda: 1 / 0),
        (equal, lambda: Reply("Ye", finish="truncated")),
    ],
)
def test_cannot_tell_is_a_result_of_its_own(make, judge, model):
    cache = make(audit_rate=1, judge=judge)
    cache.store(QUESTION, "Yes.")
    cache.get_or_call(PARAPHRASE, model)
    cache.flush()
    assert (cache.stats().audits["cannot_tell"], cache.stats().false_hit_rate) == (1, None)
    assert cache.lookup(PARAPHRASE).hit


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("door", DOORS)
def test_every_adapter_audits(make, api, door, stream, asynchronous):
    cache = make(audit_rate=1, judge=equal)
    texts = [
        read(door, cache, api, asynchronous, stream, q, after=cache.aflush)
        for q in (QUESTION, PARAPHRASE)
    ]
    # The global cache cannot call the model itself, so it lets the request through.
    assert texts == ["Answer number 1.", f"Answer number {2 if door is langchain_global else 1}."]
    assert (len(api.requests), cache.stats().audits["wrong"], cache.stats().requests) == (2, 1, 2)
    assert read(door, cache, api, asynchronous, stream, PARAPHRASE) == "Answer number 3."


@pytest.mark.parametrize("door", DOORS)
def test_shadow_mode_serves_fresh_answers_and_compares(make, api, door):
    cache = make(shadow=True, judge=equal)
    for text, question in [("One.", QUESTION), ("Two.", QUESTION), ("One.", PARAPHRASE)]:
        api.respond = lambda body, text=text: Answer(text)
        assert read(door, cache, api, False, False, question, after=cache.aflush) == text
    stats = cache.stats()
    assert (stats.hit_rate, stats.match_rate, len(api.requests)) == (0, 2 / 3, 3)
    assert (stats.false_hit_rate.value, stats.exact_disagreement.value) == (0, 1)


def test_shadow_mode_covers_a_lookup_and_its_store(make):
    cache = make(shadow=True, judge=equal)
    cache.store(QUESTION, "One.")
    assert cache.lookup(PARAPHRASE).answer is None
    cache.store(PARAPHRASE, "Two.")
    cache.flush()
    assert cache.stats().audits["wrong"] == 1


def test_a_stable_share_of_users_is_served_and_each_arm_has_its_outcomes(make):
    def served(cache):
        cache.store(QUESTION, "Yes.")
        users = set()
        for user in range(400):
            with scope(asked_by=user):
                result = cache.get_or_call(QUESTION, lambda: "Yes.")
                cache.report_outcome("resolved", result.hit and user % 2 == 0)
            assert result.hit == (result.arm == "cached")
            users |= {user} if result.hit else set()
        return users

    cache = make(shadow=True, serve_percent=25)
    quarter = served(cache)
    assert 70 < len(quarter) < 130 and quarter < served(make(shadow=True, serve_percent=50))
    cached, control = (cache.stats().arms[arm] for arm in ("cached", "control"))
    assert (cached.requests, cached.hit_rate, control.hit_rate) == (len(quarter), 1, 0)
    assert cached.outcomes["resolved"].low > control.outcomes["resolved"].high == 0
    assert not cache.get_or_call(QUESTION, lambda: "Yes.").hit  # nobody in scope


def test_figures_are_for_the_fleet_and_sliced(make, shared_store, clock):
    first, second = (make(**shared_store, audit_rate=1, judge=equal) for _ in range(2))
    for cache, tenant, fresh in [(first, "acme", "Yes."), (second, "globex", "No.")]:
        with scope(tenant=tenant, locale=f"en-{tenant}"):
            cache.store(QUESTION, "Yes.")
            clock.now += 120
            for question in (QUESTION, PARAPHRASE):
                cache.get_or_call(question, lambda fresh=fresh: fresh)
        cache.flush()
    stats = first.stats()
    assert (stats.requests, stats.false_hit_rate.value) == (4, 0.25)
    assert {name: f.false_hit_rate.value for name, f in stats.by["tenant"].items()} == {
        "acme": 0,
        "globex": 0.5,
    }
    assert [list(stats.by[d]) for d in ("intent", "language", "age")] == [
        ["informational"],
        ["en-acme", "en-globex"],
        ["1 to 10 min"],
    ]
    first.reset_stats()
    assert second.stats().requests == 0


def test_a_reported_hit_is_counted_and_not_served_again(cache):
    cache.store(QUESTION, "Yes.")
    for question in (PARAPHRASE, QUESTION):
        cache.report_bad_hit(cache.lookup(question))
        assert not cache.lookup(question).hit
    assert cache.stats().reported == 2


def test_only_a_prompt_rewording_by_the_same_person_is_a_signal(cache, clock):
    cache.store(QUESTION, "Yes.", ttl=9000)
    for then, who, wait in [
        (QUESTION, "ann", 1),
        (OTHER, "ann", 1),
        (PARAPHRASE, "bob", 1),
        (PARAPHRASE, "ann", 500),
        (PARAPHRASE, "ann", 1),
    ]:
        assert cache.stats().rephrased == 0
        clock.now += 1000
        with scope(asked_by="ann"):
            cache.lookup(QUESTION)
        clock.now += wait
        with scope(asked_by=who):
            cache.lookup(then)
    assert cache.stats().rephrased == 1


def test_the_interval_covers_a_known_share_of_wrong_hits_in_about_95_runs_of_100(make):
    covered = 0
    options = {
        "embedder": lambda text: [1.0, 0.0],
        "verifier": lambda a, b: True,
        "policy": Policy.unscreened(far=1),
    }
    cache = make(**options, audit_rate=0.5, judge=equal)
    for seed in range(100):
        rng = random.Random(seed)
        cache.clear()
        cache.reset_stats()
        cache.store("what is it", "right")
        for _ in range(80):
            answer = "wrong" if rng.random() < 0.15 else "right"
            word = "".join(rng.choices("abcdefgh", k=9))
            assert cache.get_or_call(f"what is {word}", lambda answer=answer: answer).hit
        cache.flush()
        measured = cache.stats().false_hit_rate
        covered += measured.low <= 0.15 <= measured.high
    assert 90 <= covered <= 99


def test_the_default_judge():
    judge = Judge(None, None)
    cached = "Open Settings and choose Security. Press Turn on, then scan the code with your app."
    reworded = "In Settings, go to Security and press Turn on. Then scan the code using your app."
    other = "Refunds go back to the card that you paid with. They take about a week to appear."
    assert [judge("", cached, fresh) for fresh in (cached, reworded, other)] == [
        "right",
        "right",
        "wrong",
    ]
    assert judge("", "It takes 5 days.", "It takes 9 days.") == "wrong"


@pytest.mark.parametrize(
    ("wrong", "right", "verdict"),
    [
        (0, 200, "pays"),
        (60, 140, "does not pay"),
        (1, 9, "too little data"),
        (0, 0, "too little data"),
    ],
)
def test_the_cost_model(wrong, right, verdict):
    costs = Costs(generation=10, wrong_answer=100, lookup=1, audit_rate=0.1)
    result = payoff(
        costs, figures_of({"semantic": 5000, "miss": 5000, "wrong": wrong, "right": right})
    )
    assert (result.verdict, result.break_even) == (verdict, pytest.approx(0.07))
    if right:
        with_cache = 1 + 0.5 * wrong / (wrong + right) * 100 + 0.5 * 10 + 0.5 * 0.1 * 10
        assert result.net_saving == pytest.approx(10 - with_cache)
    else:
        assert result.net_saving is None


def test_an_audit_asks_the_question_of_its_own_turn_of_a_loop(make):
    cache, ended, calls = make(audit_rate=1, judge=equal), threading.Event(), 0
    cache.store(QUESTION, "Yes.")

    def model():
        nonlocal calls
        calls += ended.wait(10)
        return answer

    answer = "Yes."
    cache.get_or_call(PARAPHRASE, model)
    answer = "The next question's answer."
    ended.set()
    cache.flush()
    assert (cache.stats().audits["right"], calls) == (1, 1)


def test_one_tenants_report_leaves_a_published_answer_to_the_others(cache):
    cache.publish(QUESTION, "Approved.")
    with scope(tenant="acme"):
        cache.report_bad_hit(cache.lookup(QUESTION))
        assert not cache.lookup(QUESTION).hit
    assert cache.lookup(QUESTION).hit


def test_shadow_mode_counts_a_wrong_match_each_time(make):
    cache = make(shadow=True, judge=equal)
    cache.store(QUESTION, "One.")
    for _ in range(3):
        cache.get_or_call(PARAPHRASE, lambda: "Two.")
        cache.flush()
    assert cache.stats().audits["wrong"] == 3
