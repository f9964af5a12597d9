import pytest

from semcache_core import Policy, Request, history_as
from tests.helpers import PARAPHRASE, QUESTION


def within(topic, question):
    turns = [
        ("user", f"Tell me about {topic}"),
        ("assistant", f"There is a great deal to say on {topic}."),
    ]
    return Request(question, history=[{"role": role, "content": text} for role, text in turns])


def test_an_answer_stays_under_its_history(cache):
    cache.store(within("plans", QUESTION), "within")
    cache.store(Request(QUESTION), "outside")
    assert cache.lookup(within("plans", PARAPHRASE)).answer == "within"
    assert not cache.lookup(within("prices", QUESTION)).hit


@pytest.mark.parametrize("wording", [QUESTION, PARAPHRASE])
def test_on_request_self_contained_questions_read_entries_without_history(make, wording):
    cache = make(policy=Policy(share_across_conversations=True))
    cache.store(within("plans", QUESTION), "within")
    assert (
        not cache.lookup(Request(wording)).hit and not cache.lookup(within("prices", wording)).hit
    )
    cache.store(Request(QUESTION), "outside")
    assert cache.lookup(within("prices", wording)).answer == "outside"


@pytest.mark.parametrize(
    "follow_up", ["How do I enable it?", "What are the other plans?", "And in France?"]
)
def test_a_follow_up_never_leaves_its_conversation(make, follow_up):
    for screened in (True, False):
        cache = make(policy=Policy(share_across_conversations=True, screened=screened))
        cache.store(Request(follow_up), "outside")
        assert not cache.lookup(within("plans", follow_up)).hit


def test_a_summary_stands_for_the_history_but_not_for_a_follow_up(cache):
    with history_as("plan=pro"):
        for question in (QUESTION, "Tell me more"):
            assert cache.store(within("plans", question), "yes").stored
        assert cache.lookup(within("prices", PARAPHRASE)).hit
        assert not cache.lookup(within("prices", "Tell me more")).hit
    with history_as("plan=free"):
        assert not cache.lookup(within("plans", QUESTION)).hit
