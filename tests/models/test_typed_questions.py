"""The default matcher on questions as people type them."""

import pytest

from semcache_core import Policy


@pytest.fixture
def served(make):
    def served(stored, asked):
        cache = make(policy=Policy.unscreened())
        assert cache.store(stored, "See the manual.").stored
        return cache.lookup(asked).hit

    return served


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("How do I print an invoice?", "how do i prnit an invoce"),
        ("How do I chnage my pasword?", "How can I change my password?"),
        ("How do I buy a gift card?", "how can i purhcase a gift card"),
        ("How do I update git submodules?", "how do i update git submodulse"),
        ("How do I print an invoice?", "How do I print an invoice ?!"),
        (
            "How do I print an invoice?",
            "We're moving desks this morning. How do I print an invoice?",
        ),
        ("How do I make rice fluffy?", "My colleague was wondering. How do I get fluffy rice?"),
        ("How do I print an invoice?", "My name is Ida Berg. How can I print an invoice?"),
        ("How do I change my username?", "I don't like my username. How do I change it?"),
        ("Is the gym open at 7am?", "Is the gym open at seven in the morning?"),
        ("which volcano has the greatest height", "what is the tallest volcano"),
    ],
)
def test_a_question_is_recognised_however_it_is_typed(served, stored, asked):
    assert served(stored, asked)


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("what is the age of the tallest tree", "which tree has the greatest age"),
        ("what is the revenue of the largest shop", "what shop has the largest revenue"),
        ("what are the big ports of spain", "how many ports are there in spain"),
        ("How long does it take to appeal a fine?", "How long do I have to appeal a fine?"),
        ("what time zone is mexico in", "what time zone is new mexico in"),
        ("how do i charge a kindle", "how do i charge a kobo"),
        ("How do I print an invoice?", "I only have a guest login. How do I print an invoice?"),
        ("How do I sign in?", "I don't have my security key. How do I sign in?"),
        ("My name is Ida Berg. What are my initials?", "My name is Tom Fry. What are my initials?"),
        ("Is the museum open?", "I was thinking of Sunday. Is the museum open?"),
        ("What goes on the agenda?", "We're planning a board meeting. What goes on the agenda?"),
        ("How do I export contacts?", "Outlook is annoying. How do I export contacts?"),
        ("How do I hide the sidebar?", "How do I hide the sidebar? Or rather the opposite."),
        ("how do i deploy a next app", "how do i deploy a nuxt app"),
        ("What is an alkane?", "What is an alkyne?"),
        ("uses of cefotaxime", "uses of cefotetan"),
        ("national museum", "museo nacional"),
        ("digital signature", "signature digitale"),
    ],
)
def test_nearly_the_same_words_may_ask_another_thing(served, stored, asked):
    assert not served(stored, asked)
