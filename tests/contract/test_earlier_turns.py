"""An earlier turn that the cache served or stored counts as that entry."""

import pytest

from semcache_core import Policy, Reply, Request, history_as, scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION

FOLLOW_UP = "And how long does that take?"


class Chat:
    def __init__(self, cache, **settings):
        self.cache, self.settings, self.history = cache, settings, []

    def say(self, text, answer="Open the security page."):
        request = Request(text, model="m", history=list(self.history), **self.settings)
        result = self.cache.get_or_call(request, lambda: answer)
        self.history += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": result.answer},
        ]
        return result


def opened(cache, *turns):
    chat = Chat(cache)
    for number, text in enumerate(turns):
        chat.say(text, f"Hello there{'!' * (number + len(text))}")
    return chat


@pytest.mark.parametrize("greetings", [[], ["hi"], ["Good morning!", "thanks"]])
@pytest.mark.parametrize("opening", [QUESTION, QUESTION.lower(), PARAPHRASE])
def test_a_reworded_or_greeted_opening_finds_the_originals_follow_ups(
    make, any_store, greetings, opening
):
    cache = make(**any_store)
    first, second = Chat(cache), opened(cache, *greetings)
    first.say(QUESTION), first.say(FOLLOW_UP, "A minute."), first.say("Why?", "For safety.")
    answers = [second.say(text, "The model's.").answer for text in (opening, FOLLOW_UP, "Why?")]
    assert answers == ["Open the security page.", "A minute.", "For safety."]


def test_what_is_stored_after_a_greeting_or_a_paraphrase_serves_the_others(cache):
    greeted, reworded, plain = opened(cache, "hello"), Chat(cache), Chat(cache)
    assert greeted.say(QUESTION).stored and reworded.say(PARAPHRASE).hit
    assert reworded.say(FOLLOW_UP, "A minute.").stored
    assert plain.say(QUESTION).hit and plain.say(FOLLOW_UP).hit and greeted.say(FOLLOW_UP).hit


@pytest.mark.parametrize("opening", ["Hi, I'm on the free plan.", OTHER, "Answer in French."])
def test_a_turn_that_says_anything_else_is_history(cache, opening):
    Chat(cache).say(QUESTION)
    assert not opened(cache, opening).say(QUESTION).hit


def test_a_greeting_is_history_to_a_question_that_leans_on_its_reply(cache):
    first, second = Chat(cache), Chat(cache)
    first.say("hi", "Hello! Our new card is out."), first.say("How much is it?", "Ten euros.")
    second.say("hello", "Hello! Our new loan is out.")
    assert not second.say("How much is it?").hit


def test_a_follow_up_is_not_served_in_another_conversation_or_scope(cache):
    with scope(tenant="north"):
        first, other = Chat(cache), Chat(cache)
        first.say(QUESTION), first.say(FOLLOW_UP, "A minute.")
        other.say("How do I order a new card?")
        assert not other.say(FOLLOW_UP).hit
    with scope(tenant="south"):
        stranger = Chat(cache)
        assert not stranger.say(PARAPHRASE).hit and not stranger.say(FOLLOW_UP).hit


def test_an_answer_that_takes_up_a_dropped_greeting_stays_with_it(cache):
    chat = Chat(cache)
    chat.say("hi", "Hello, Marisol!")
    history = list(chat.history)
    assert chat.say(QUESTION, "Open the security page, Marisol.").stored
    assert cache.lookup(Request(QUESTION, model="m", history=history)).hit
    assert not Chat(cache).say(QUESTION).hit


@pytest.mark.parametrize("greeted_first", [True, False])
def test_a_follow_up_that_takes_up_a_replaced_turn_reaches_nobody_else(make, greeted_first):
    cache = make(verifier=lambda stored, asked: True)
    signed, plain = Chat(cache), Chat(cache)
    openings = [(signed, f"{QUESTION} thanks, marisol"), (plain, PARAPHRASE)]
    results = [chat.say(text) for chat, text in openings[:: 1 if greeted_first else -1]]
    assert results[1].hit
    signed.say(FOLLOW_UP, "About a minute, Marisol.")
    assert not plain.say(FOLLOW_UP).hit


def test_erasing_the_first_asker_removes_their_wording_from_others_turns(make, on_file):
    cache = make(**on_file)
    with scope(asked_by="ann"):
        Chat(cache).say(QUESTION)
    assert Chat(cache).say(PARAPHRASE).hit
    cache.invalidate(asked_by="ann")
    cache.close()
    assert QUESTION.encode() not in on_file["url"].read_bytes()


def agent(cache, question, found, tool="search"):
    """Says what each of the two model calls came to."""
    tools = {"tools": [{"type": "function", "function": {"name": tool}}]}
    call = Reply({"tool": tool, "query": "two-step verification"}, texts=[""], tool_calls=[tool])
    chosen = cache.get_or_call(Request(question, model="m", parameters=tools), lambda: call)
    history = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "calls": [[1, tool, chosen.answer["query"]]]},
        {"role": "tool", "content": found, "answers": 1},
    ]
    step = Request(question, model="m", parameters=tools, history=history, continuation=True)
    return chosen.hit, cache.get_or_call(step, lambda: f"The manual says: {found}").hit


def test_a_paraphrase_replays_a_read_only_tool_and_hits_while_its_result_stands(make):
    cache = make(policy=Policy(read_only_tools=["search"]))
    assert agent(cache, QUESTION, "Use the security page.") == (False, False)
    assert agent(cache, PARAPHRASE, "Use the security page.") == (True, True)
    assert agent(cache, PARAPHRASE, "Use the app.") == (True, False)
    assert agent(cache, QUESTION, "Use the app.") == (True, True)


def test_any_other_tool_is_chosen_afresh(make):
    cache = make(policy=Policy(read_only_tools=["search"]))
    agent(cache, QUESTION, "Done.", tool="change_settings")
    assert not agent(cache, QUESTION, "Done.", tool="change_settings")[0]


def test_a_reported_match_no_longer_counts_as_the_other_question(make):
    cache = make(policy=Policy(read_only_tools=["search"]))
    agent(cache, QUESTION, "Use the security page.")
    tools = {"tools": [{"type": "function", "function": {"name": "search"}}]}
    cache.report_bad_hit(cache.lookup(Request(PARAPHRASE, model="m", parameters=tools)))
    assert agent(cache, PARAPHRASE, "Use the security page.") == (False, False)


@pytest.mark.parametrize("role", ["assistant", "tool"])
def test_a_summary_does_not_share_an_answer_that_takes_up_the_turns_it_stands_for(cache, role):
    theirs = [
        {"role": "user", "content": "hello"},
        {"role": role, "content": "Priya, order 88123456"},
    ]
    with history_as("topic=security"):
        cache.store(
            Request(QUESTION, history=theirs), "For order 88123456, open the security page."
        )
        assert not cache.lookup(Request(PARAPHRASE, history=theirs[:1])).hit
