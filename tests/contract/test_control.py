"""control(), and the published answers and blocked matches that only an operator removes."""

import copy
import pickle

import pytest

from semcache_core import Intent, Policy, Request, control, scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION, python

SUPPORT = "You are the support assistant of a web shop."
TOOL = {"type": "function", "function": {"name": "search"}}


@pytest.fixture
def cache(make, any_store):
    return make(**any_store)


@pytest.mark.parametrize("asked", [QUESTION, PARAPHRASE])
def test_refresh_replaces_the_entry_that_would_have_been_served(cache, do, asked):
    cache.store(QUESTION, "The old way.")
    assert cache.lookup(PARAPHRASE).hit
    with control(refresh=True):
        fresh = do(cache, "get_or_call", asked, lambda: "The new way.")
    assert (fresh.outcome, fresh.stored) == ("miss", True)
    assert {cache.lookup(q).answer for q in (QUESTION, PARAPHRASE)} == {"The new way."}
    assert cache.stats().entries == 1


def test_a_refresh_that_fails_keeps_the_old_answer(cache):
    cache.store(QUESTION, "The old way.")
    with control(refresh=True):
        assert not cache.get_or_call(PARAPHRASE, lambda: "").stored
    assert cache.lookup(QUESTION).answer == "The old way."


def test_refresh_works_as_a_lookup_and_a_store(cache):
    cache.store(QUESTION, "The old way.")
    with control(refresh=True):
        assert not cache.lookup(PARAPHRASE).hit and cache.store(PARAPHRASE, "The new way.").stored
    assert cache.lookup(QUESTION).answer == "The new way."


def test_skip_neither_reads_nor_writes(cache):
    cache.store(QUESTION, "Yes.")
    with control(skip=True):
        assert cache.lookup(QUESTION).outcome == "bypass"
        assert not cache.get_or_call(OTHER, lambda: "Lima.").stored
        with control(skip=False):
            assert cache.lookup(QUESTION).hit
    assert cache.stats().entries == 1


def test_ttl_and_max_age(cache, clock):
    with control(ttl=60):
        cache.store(QUESTION, "Yes.")
    clock.now += 20
    for question in (QUESTION, PARAPHRASE, PARAPHRASE):
        with control(max_age=10):
            assert "older" in cache.lookup(question).reason
        assert cache.lookup(Request(question, control={"max_age": 30})).hit
    clock.now += 40
    assert not cache.lookup(QUESTION).hit


def test_match_exact_serves_only_the_same_bytes(cache):
    cache.store(QUESTION, "Yes.")
    assert cache.lookup(PARAPHRASE).hit
    with control(match="exact"):
        hits = [cache.lookup(q).hit for q in (QUESTION, QUESTION.lower(), PARAPHRASE)]
    assert hits == [True, False, False]


def test_match_meaning_lifts_the_policy_and_nothing_else(cache):
    stored, asked = "How much is my monthly bill?", "How much does my monthly bill cost?"
    assert cache.lookup(stored).outcome == "bypass"
    with control(match="meaning", published=True):
        cache.store(stored, "Every plan is ten euros a month.")
        assert cache.lookup(asked).outcome == "semantic"
        assert cache.lookup("Is sk-abcdefgh12345678abcdefgh a good key?").outcome == "bypass"
        cache.disable()
        assert cache.lookup(stored).outcome == "bypass"


def test_bad_options_raise_in_a_block_and_bypass_with_a_call(make):
    for options in ({"ttl": 0}, {"match": "fuzzy"}, {"refresh": "yes"}, {"max_age": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            control(**options)
    assert make().lookup(Request(QUESTION, control={"refersh": True})).outcome == "bypass"


@pytest.mark.parametrize("question", [QUESTION, PARAPHRASE])
@pytest.mark.parametrize(
    "around",
    [
        {"system": SUPPORT},
        {"context": ["Grade this question: ", ""]},
        {"parameters": {"tools": [TOOL]}},
    ],
)
def test_a_call_with_more_than_the_question_must_ask_for_published_answers(
    make, caplog, question, around
):
    cache = make()
    cache.publish(QUESTION, "Approved.")
    request = Request(question, model="any", **around)
    assert [cache.lookup(request).hit for _ in range(3)] == [False] * 3
    assert caplog.text.count("control(published=True)") == 1
    with control(published=True):
        assert cache.lookup(request).answer == "Approved."
    assert not cache.lookup(request).hit and not cache.stats().alerts


@pytest.mark.parametrize(
    "unsuited",
    [
        {
            "history": [
                {"role": "user", "content": OTHER},
                {"role": "assistant", "content": "Lima."},
            ]
        },
        {"output_schema": {"type": "object"}},
        {"parameters": {"tools": [TOOL], "tool_choice": "required"}},
    ],
)
def test_no_option_serves_a_published_answer_where_text_would_not_do(make, unsuited):
    cache = make()
    cache.publish(QUESTION, "Approved.")
    with control(published=True):
        assert not cache.lookup(Request(QUESTION, **unsuited)).hit


@pytest.mark.parametrize(
    "question",
    ["Is the sauna open now?", "Where is my parcel?", "Write me a limerick", "¿Hay wifi?"],
)
def test_a_published_question_answers_itself(cache, question):
    cache.publish(question, "Your receptionist can tell you today's details.")
    assert cache.get_or_call(question, lambda: "The model's.").published
    assert cache.lookup(Request(question, model="any")).published


def test_a_published_answer_outlives_eviction_and_a_callers_refresh(make):
    cache = make(max_entries=5)
    cache.publish(QUESTION, "Approved.")
    with control(refresh=True):
        assert cache.get_or_call(QUESTION, lambda: "The model's.").answer == "The model's."
    for number in range(30):
        cache.store(Request(OTHER, model=str(number)), "Lima.")
    assert cache.lookup(QUESTION).answer == "Approved."


@pytest.mark.parametrize(("published", "asked"), [("42", 42), (42, "42"), (42, 42)])
def test_a_published_number_is_the_same_tenant_as_its_text(make, published, asked):
    cache = make()
    cache.publish(QUESTION, "Approved.", tenant=published)
    with scope(tenant=asked):
        assert cache.lookup(QUESTION).hit
    with scope(tenant=43):
        assert not cache.lookup(QUESTION).hit


def test_a_blocked_match_outlives_eviction(make, clock):
    cache = make(max_entries=5)
    cache.store(QUESTION, "Yes.")
    cache.report_bad_hit(cache.lookup(PARAPHRASE))
    for number in range(30):
        cache.store(Request(OTHER, model=str(number)), "Lima.")
        clock.now += 1
        assert cache.lookup(QUESTION).hit
    assert cache.lookup(PARAPHRASE).reason == "this match was found wrong before"


def test_a_copy_is_the_same_cache_and_a_pickle_reopens_it_elsewhere(make, on_file, tmp_path):
    cache = make(**on_file)
    cache.store(QUESTION, "Yes.")
    assert copy.deepcopy(cache) is copy.copy(cache) is pickle.loads(pickle.dumps(cache)) is cache
    strict = make(**on_file, policy=Policy(check=lambda question, answer: False))
    (tmp_path / "caches").write_bytes(pickle.dumps([cache, strict]))
    program = f"""
import pickle
for cache in pickle.load(open({str(tmp_path / "caches")!r}, "rb")):
    print(cache.lookup({QUESTION!r}).outcome)"""
    assert python("-c", program).split() == ["exact", "bypass"]


def test_a_copy_that_cannot_be_reopened_leaves_the_shared_store_alone(make, on_file, tmp_path):
    cache = make(**on_file, on_event=lambda event: None)
    (tmp_path / "cache").write_bytes(pickle.dumps(cache))
    program = f"import pickle; pickle.load(open({str(tmp_path / 'cache')!r}, 'rb'))"
    python("-c", program, SEMCACHE_URL=str(on_file["url"]))
    assert cache.disabled() == []


def test_a_store_alone_or_after_the_block_completes_a_refresh(make):
    cache = make()
    cache.store(QUESTION, "The old way.")
    with control(refresh=True):
        cache.store(PARAPHRASE, "The new way.")
        cache.lookup(QUESTION)
    assert cache.explain(QUESTION).answer == "The new way."
    assert cache.store(QUESTION, "The newest way.").stored
    assert (cache.lookup(PARAPHRASE).answer, cache.stats().entries) == ("The newest way.", 1)


def test_a_paused_generators_options_do_not_reach_its_reader(make):
    cache, prompted = make(), Request(QUESTION, system=SUPPORT)
    cache.publish(QUESTION, "Approved.")

    def answers():
        with control(published=True):
            yield cache.lookup(prompted)

    assert [(own.hit, cache.lookup(prompted).hit) for own in answers()] == [(True, False)]


def test_a_reported_published_answer_serves_again_once_it_is_corrected(cache):
    cache.publish(QUESTION, "The old way.")
    cache.report_bad_hit(cache.lookup(QUESTION))
    assert not cache.lookup(QUESTION).hit
    cache.publish(QUESTION, "The new way.")
    assert cache.lookup(QUESTION).answer == "The new way."


def test_an_answer_for_one_tenant_overtakes_a_remembered_general_one(cache):
    cache.publish(QUESTION, "For everyone.")
    with scope(tenant="north"):
        assert cache.lookup(PARAPHRASE).answer == "For everyone."
        cache.publish(QUESTION, "For the north.", tenant="north")
        assert cache.lookup(PARAPHRASE).answer == "For the north."


def test_a_published_question_answers_itself_under_an_intent_that_requires_a_user(make):
    mine = Intent("mine", examples=[QUESTION], requires_user=True)
    cache = make(policy=Policy(intents=[mine]))
    cache.publish(QUESTION, "Approved.")
    with scope(user="ann"):
        assert [cache.lookup(q).hit for q in (QUESTION, PARAPHRASE)] == [True, False]
