import random

import numpy as np
import pytest

from semcache_core import Costs, LLMJudge, Policy, Reply, SemanticCache, scope
from semcache_core.stats.costs import payoff
from semcache_core.stats.stats import figures_of
from stand_ins.wire import Answer
from tests.adapters.doors import DOORS, langchain_global, read
from tests.helpers import OTHER, PARAPHRASE, QUESTION


def equal(question, cached, fresh):
    return cached == fresh


def test_a_stores_first_twenty_hits_are_spared_and_then_any_process_audits(on_file, monkeypatch):
    monkeypatch.setattr("semcache_core.request.audit._random", lambda: 0.019)

    def worker():
        with SemanticCache(on_file["url"], timeout=30) as cache:
            cache.store(QUESTION, "Yes.")
            return [cache.get_or_call(PARAPHRASE, lambda: "Yes.").hit for _ in range(10)]

    assert [worker() for _ in range(3)] == [[True] * 10, [True] * 10, [False] * 10]


def test_hits_are_sampled_at_random_so_periodic_traffic_cannot_hide(make):
    cache = make(audit_rate=0.25)
    cache.store(QUESTION, "Yes.")
    audited = [n for n in range(400) if not cache.get_or_call(PARAPHRASE, lambda: "Yes.").hit]
    assert 55 < len(audited) < 145 and {n % 4 for n in audited} == {0, 1, 2, 3}


def test_nothing_measured_is_never_shown_as_zero(cache):
    cache.store(QUESTION, "Yes.")
    cache.get_or_call(PARAPHRASE, lambda: 1 / 0)
    stats = cache.stats()
    assert stats.false_hit_rate is None and stats.json()["false_hit_rate"] is None
    assert "not measured yet" in str(stats).split("false-hit rate")[1].splitlines()[0]


def test_a_wrong_match_is_never_served_again(make, shared_store):
    cache, other = make(**shared_store, audit_rate=1, judge=equal), make(**shared_store)
    cache.store(QUESTION, "Old.", sources=["doc"])
    assert cache.get_or_call(PARAPHRASE, lambda: "New.").answer == "New."
    cache.flush()
    assert other.stats().false_hit_rate.value == 1
    assert other.report().worst[0].kind == "found wrong"
    assert "found wrong" in other.lookup(PARAPHRASE).reason and other.lookup(QUESTION).hit
    other.invalidate(source="doc")
    assert other.store(PARAPHRASE, "Open Security.").stored
    assert not other.lookup(QUESTION).hit


async def test_an_async_hit_is_audited(make):
    cache = make(audit_rate=1)

    async def model():
        return "Yes."

    await cache.aget_or_call(QUESTION, model)
    assert "an audit" in (await cache.aget_or_call(PARAPHRASE, model)).reason
    await cache.aflush()
    assert cache.stats().audits["right"] == 1


@pytest.mark.parametrize(
    ("judge", "model"),
    [
        (lambda *texts: None, lambda: "Yes."),
        (lambda *texts: 1 / 0, lambda: "Yes."),
        (LLMJudge(lambda prompt: "Unsure."), lambda: "Yes."),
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


@pytest.mark.parametrize("false_alarms", [0, 0.03, 0.2])
@pytest.mark.parametrize("truth", [0, 0.02, 0.1])
def test_the_interval_covers_a_known_share_whatever_the_judges_error(truth, false_alarms):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        wrong = rng.binomial(400, truth * 0.9 + (1 - truth) * false_alarms)
        alarms = rng.binomial(300, false_alarms)
        counts = {"semantic": 400, "judged_locally": 400, "audit_wrong": wrong}
        counts |= {
            "audit_right": 400 - wrong,
            "control_wrong": alarms,
            "control_right": 300 - alarms,
        }
        measured = figures_of(counts).false_hit_rate
        covered += measured.low <= truth <= measured.high < truth + 0.25
    assert covered >= 186


@pytest.mark.parametrize(
    ("fresh", "blocked"),
    [
        ("No, it takes a phone call to turn on.", True),
        ("Ask an administrator to enable it for your team, under Organisation.", False),
    ],
)
def test_only_strong_evidence_blocks_a_match(make, fresh, blocked):
    cache = make(audit_rate=1)
    cache.store(QUESTION, "Yes, open Security and press Turn on, then scan the code.")
    cache.get_or_call(PARAPHRASE, lambda: fresh)
    cache.flush()
    assert (cache.stats().audits["wrong"], cache.lookup(PARAPHRASE).hit) == (1, not blocked)


def test_second_draws_measure_the_judges_false_alarms_and_correct_the_rate(make):
    rng = random.Random(0)
    cache = make(
        embedder=lambda text: [1.0, 0.0],
        verifier=lambda a, b: True,
        policy=Policy.unscreened(far=1),
        audit_rate=1,
        judge=lambda *texts: rng.random() > 0.2,
    )
    cache.store("what is oak", "right")
    for number in range(150):
        word = "".join(rng.choices("abcdefgh", k=9))
        cache.get_or_call(f"what is {word}", lambda: "right")
        assert cache.get_or_call("what is oak", lambda: "right").hit or number >= 20
        cache.flush()
    stats = cache.stats()
    assert stats.audits["wrong"] > 15 and 0.1 < stats.exact_disagreement.value < 0.3
    assert stats.false_hit_rate.low == 0 < stats.false_hit_rate.high < 0.12


def test_an_entry_for_exact_matches_only_is_never_judged(make):
    judged = []
    cache = make(policy=Policy.exact(), shadow=True, judge=lambda *texts: judged.append(texts))
    for _ in range(2):
        cache.get_or_call(QUESTION, lambda: "Yes.")
    cache.flush()
    assert (cache.stats().match_rate, judged) == (0.5, [])


def test_the_first_judges_counts_are_kept_but_give_way_to_new_audits():
    old = {"semantic": 100, "wrong": 17, "right": 3, "exact_wrong": 80, "exact_right": 20}
    new = figures_of(old | {"audit_right": 45, "audit_wrong": 5})
    assert (figures_of(old).false_hit_rate.value, new.false_hit_rate.value) == (0.85, 0.1)
    assert new.audits["wrong"] == 22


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


def test_one_tenants_report_leaves_a_published_answer_to_the_others(cache):
    cache.publish(QUESTION, "Approved.")
    with scope(tenant="acme"):
        cache.report_bad_hit(cache.lookup(QUESTION))
        assert not cache.lookup(QUESTION).hit
    with scope(tenant="globex"):
        assert cache.lookup(QUESTION).hit


def test_shadow_mode_counts_a_wrong_match_each_time(make):
    cache = make(shadow=True, judge=equal)
    cache.store(QUESTION, "One.")
    for _ in range(3):
        cache.get_or_call(PARAPHRASE, lambda: "Two.")
        cache.flush()
    assert cache.stats().audits["wrong"] == 3
