"""The cache's promises, on every store, sync and async."""

import asyncio

import pytest

from semcache_core import Intent, Policy, Reply, Request, SetupError, depends_on, scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP, eventually

BILLING = Intent("billing", examples=["How do refunds work?"], ttl=10, topic="money")
WITH_BILLING = Policy(intents=[BILLING, Intent("informational")])
REFUNDS = "How do refunds work?"


@pytest.fixture
def cache(make, any_store):
    return make(**any_store, policy=WITH_BILLING)


def hits(cache, question=QUESTION, **names):
    with scope(**names):
        return cache.lookup(question).hit


def test_each_tier_in_turn(cache, clock, do):
    first = do(cache, "get_or_call", QUESTION, lambda: "In settings.")
    assert (first.outcome, first.answer, first.stored) == ("miss", "In settings.", True)
    clock.now += 5
    table = {
        "Hi, how do i enable  two-step verification": "exact",
        PARAPHRASE: "semantic",
        TRAP: "miss",
        OTHER: "miss",
        "What is my balance?": "bypass",
    }
    results = {question: do(cache, "lookup", question) for question in table}
    assert {question: result.outcome for question, result in results.items()} == table
    hit, trap = results[PARAPHRASE], results[TRAP]
    assert (hit.answer, hit.matched, hit.age) == ("In settings.", QUESTION, 5)
    assert hit.entry_id == first.entry_id and 0 < hit.distance < 0.2
    assert trap.answer is None and "opposite" in trap.reason


@pytest.mark.parametrize("question", [QUESTION, PARAPHRASE])
def test_no_hit_crosses_a_scope(cache, question):
    with scope(tenant="acme"), scope(plan="pro"):
        cache.store(QUESTION, "ours")
    assert hits(cache, question, plan="pro", tenant="acme", asked_by="anyone")
    others = [{"tenant": name, "plan": "pro"} for name in ("Acme", "acme ", "acme,x", "*", 0)]
    others += [{}, {"tenant": "acme"}, {"tenant": "acme", "plan": "pro", "user": "u"}]
    assert not any(hits(cache, question, **names) for names in others)


def test_a_hit_never_extends_the_ttl(cache, clock):
    cache.store(QUESTION, "yes", ttl=60)
    cache.store(REFUNDS, "slowly")
    clock.now += 59
    assert hits(cache) and hits(cache, PARAPHRASE) and not hits(cache, REFUNDS)
    clock.now += 1
    assert not hits(cache) and not hits(cache, PARAPHRASE)


def test_another_version_of_a_source_is_a_miss(cache):
    cache.store(QUESTION, "old", sources={"doc": 1})
    for question in (QUESTION, PARAPHRASE, PARAPHRASE):
        assert cache.lookup(question, sources={"doc": "1"}).hit
        assert "another version" in cache.lookup(question, sources={"doc": 2}).reason
    with depends_on({"doc": 2}):
        assert cache.get_or_call(QUESTION, lambda: "new").stored
        assert cache.lookup(PARAPHRASE).answer == "new"


@pytest.mark.parametrize(
    ("conditions", "removed"),
    [
        ({"source": "doc"}, 1),
        ({"intent": "billing"}, 1),
        ({"topic": "money"}, 1),
        ({"acl": "7"}, 1),
        ({"asked_by": "ann", "source": "doc"}, 1),
        ({"asked_by": "bob", "source": "doc"}, 0),
        ({"source": "DOC"}, 0),
    ],
)
def test_invalidation_by_each_condition(cache, do, conditions, removed):
    with scope(acl=8):
        cache.store(OTHER, "Paris")
    with scope(acl=7, asked_by="ann"), depends_on("doc"):
        cache.store(REFUNDS, "slowly")
    assert do(cache, "invalidate", **conditions) == removed
    assert hits(cache, REFUNDS, acl=7) == (not removed)
    assert hits(cache, OTHER, acl=8)


def test_erasing_a_person_removes_their_wordings_and_keeps_the_entry(cache):
    cache.store(QUESTION, "yes")
    with scope(asked_by="ann"):
        cache.lookup(PARAPHRASE)
    assert "before" in cache.explain(PARAPHRASE).reason
    assert cache.invalidate(asked_by="ann") == 0
    assert cache.explain(PARAPHRASE).reason == "verified as the same question"


def test_sources_named_while_answering_count(cache, do):
    cache.store(OTHER, "Paris", sources=["atlas"])

    def answer():
        with depends_on("manual"):
            pass
        return cache.lookup(OTHER).answer

    for source in ("manual", "atlas"):
        assert do(cache, "get_or_call", QUESTION, answer).stored
        cache.invalidate(source=source)
        assert not hits(cache)


@pytest.mark.parametrize(
    "change", [lambda c: c.invalidate(source="doc"), lambda c: c.clear(), lambda c: c.disable()]
)
def test_a_change_from_elsewhere_during_generation_wins(make, shared_store, do, change):
    ours, theirs = make(**shared_store), make(**shared_store)
    result = do(
        ours, "get_or_call", QUESTION, lambda: (change(theirs), "stale")[1], sources=["doc"]
    )
    theirs.enable()
    assert (result.answer, hits(ours), ours.stats().entries) == ("stale", False, 0)
    eventually(lambda: "invalidated while the answer was made" in str(ours.stats().not_stored))


def test_an_invalidation_between_lookup_and_store_wins(cache):
    cache.lookup(QUESTION)
    cache.invalidate(source="doc")
    assert not cache.store(QUESTION, "stale", sources=["doc"]).stored
    assert cache.store(QUESTION, "fresh", sources=["doc"]).stored


def test_an_invalidation_during_verification_wins(make, shared_store):
    other = make(**shared_store)
    cache = make(**shared_store, verifier=lambda a, b: other.invalidate(source="doc") == 1)
    cache.store(QUESTION, "stale", sources=["doc"])
    assert "removed" in cache.lookup(PARAPHRASE).reason


def test_the_kill_switch_reaches_every_cache_on_the_store(make, shared_store):
    cache, operator = make(**shared_store, policy=WITH_BILLING), make(**shared_store)
    cache.store(QUESTION, "yes")
    cache.store(REFUNDS, "slowly")
    operator.disable(intent="billing")
    assert (cache.lookup(REFUNDS).outcome, hits(cache)) == ("bypass", True)
    operator.disable()
    assert not hits(cache) and not cache.store(OTHER, "Paris").stored
    operator.enable()
    assert hits(cache) and hits(cache, REFUNDS)


def test_published_answers_reach_scopes_that_have_their_names(make, any_store):
    cache = make(**any_store, optional=["plan", "tenant", "locale"])
    with scope(plan="staff"):
        cache.publish(QUESTION, "approved", locale="en", sources=["doc"])
    for question in (QUESTION, PARAPHRASE, PARAPHRASE):
        with scope(tenant="any", locale="en"):
            assert cache.lookup(Request(question, model="any")).answer == "approved"
            assert not cache.lookup(Request(question, output_schema={"type": "object"})).hit
            assert not cache.lookup(
                Request(question, history=[{"role": "user", "content": "hi"}])
            ).hit
        assert not hits(cache, question, locale="de") and not hits(cache, question)
    assert not hits(cache, TRAP, locale="en")
    cache.invalidate(source="doc")
    assert not hits(cache, PARAPHRASE, tenant="any", locale="en")


def test_a_models_answer_never_becomes_public(cache):
    cache.publish(OTHER, "Paris")
    cache.store(QUESTION, "from a model")
    assert hits(cache, OTHER, tenant="acme") and not hits(cache, tenant="acme")
    with pytest.raises(SetupError, match="secret"):
        cache.publish(QUESTION, "Use sk-abcdefgh12345678abcdefgh")


def test_no_result_is_kept_briefly_and_only_on_request(cache, clock):
    assert not cache.store(QUESTION, []).stored
    assert cache.store(QUESTION, Reply([], no_result=True)).stored
    assert cache.lookup(QUESTION).answer == []
    clock.now += 60
    assert not hits(cache)


def test_an_entry_takes_on_the_sources_of_those_it_serves(cache):
    cache.store(QUESTION, "yes", sources=["a"])
    assert not cache.lookup(QUESTION, sources={"b": 2}).hit
    assert cache.lookup(QUESTION, sources=["b"]).hit and hits(cache, PARAPHRASE)
    assert cache.invalidate(source="b") == 1


def test_a_store_keeps_the_sources_of_the_lookup_before_it(cache):
    cache.lookup(QUESTION, sources=["doc"])
    cache.store(QUESTION, "yes")
    assert cache.invalidate(source="doc") == 1


def test_disabling_an_intent_stops_its_published_answers_for_every_wording(make, any_store):
    security = Intent("security", predicate=lambda question: "enable" in question)
    cache = make(**any_store, policy=Policy(intents=[security, Intent("informational")]))
    cache.publish(QUESTION, "approved")
    assert hits(cache, PARAPHRASE)
    cache.disable(intent="security")
    assert not hits(cache, PARAPHRASE)


@pytest.mark.parametrize("name", ["user", "asked_by"])
def test_a_person_is_erased_under_either_name(make, any_store, name):
    cache = make(**any_store, optional=["user"])
    for names in ({"user": "u1"}, {"asked_by": "u1"}, {"user": "u2"}):
        with scope(**names):
            cache.store(QUESTION, "yes")
    assert (cache.invalidate(**{name: "u1"}), cache.stats().entries) == (2, 1)


async def test_callers_who_add_sources_at_once_can_each_invalidate(make, any_store):
    cache = make(**any_store)
    for source in "ab":
        cache.store(QUESTION, "yes")
        hits = await asyncio.gather(*(cache.alookup(QUESTION, sources=[s]) for s in "ab"))
        assert all(hit.hit for hit in hits) and cache.invalidate(source=source) == 1


def test_an_added_source_reaches_enclosing_answers_and_earlier_samples(cache):
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit and cache.samples("match")
    cache.get_or_call(OTHER, lambda: cache.lookup(QUESTION, sources=["doc"]).answer)
    assert cache.invalidate(source="doc") == 2 and not cache.samples("match")


def test_a_tenants_answer_is_not_published_to_all_by_accident(cache):
    with scope(tenant="acme"):
        with pytest.raises(ValueError, match="Pass tenant="):
            cache.publish(QUESTION, "Ask acme's desk.")
        cache.publish(QUESTION, "Ask acme's desk.", tenant="acme")
        assert cache.lookup(QUESTION).hit
    assert not cache.lookup(QUESTION).hit
