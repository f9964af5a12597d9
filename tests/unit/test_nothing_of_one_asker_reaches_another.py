from itertools import product

import pytest

from semcache_core import Policy, Reply, Request
from semcache_core.policy import takes_up

ASKED = "How can I download an invoice?"
NAMES = [
    *("Ottilie", "Will", "Hope", "Mark", "Jo", "José", "Nguyễn", "O'Brien", "Mary-Kate"),
    *("Siddharth", "Summer", "Zoë", "Kwame", "Дарья", "May", "Ed"),
]
PLACES = [
    "how do i download an invoice? thanks, {}",
    "how do i download an invoice thx {}",
    "{} here, how do I download an invoice?",
    "Hi, it's {}. How do I download an invoice?",
    "im {} how do i download an invoice",
    "How do I download an invoice? -{}",
    "How do I download an invoice?\n\nKind regards,\n{}",
    "[{}] How do I download an invoice?",
    "How do I download an invoice for {}?",
    "This is {} from accounts; how do I download an invoice?",
]
TYPED = [str, str.lower, str.upper]
REPLIES = [
    "Hi {}! Open Billing and choose Download.",
    "{}, open Billing and choose Download.",
    "Open Billing and choose Download, {}.",
    "Good question, {}. It is under Billing.",
    "Dear {},\n\nInvoices are under Billing.",
    "Invoices are under Billing. I hope that helps {} out.",
    "Sure thing **{}**, look under Billing.",
]


@pytest.fixture
def lax(make):
    """Its matcher takes any two questions for the same, so only the policy can stop a hit."""
    return make(
        policy=Policy.unscreened(far=2), embedder=lambda text: [1, 0], verifier=lambda a, b: True
    )


def test_no_name_reaches_another_asker_however_it_is_typed_or_placed(lax):
    cases, leaks, shared = list(product(NAMES, PLACES, TYPED)), [], 0
    for number, (name, place, typed) in enumerate(cases):
        question = place.format(typed(name))
        answer = REPLIES[number % len(REPLIES)].format(name)
        lax.clear()
        assert lax.store(Request(question), answer).stored
        assert lax.lookup(Request(question)).hit
        if lax.lookup(Request(ASKED)).hit:
            leaks.append((question, answer))
        lax.clear()
        lax.store(Request(question), "Open Billing and choose Download.")
        shared += lax.lookup(Request(ASKED)).hit
    assert not leaks
    assert shared > 200  # so in that many cases it was the answer alone that stopped the hit


@pytest.mark.parametrize(
    ("stored", "answer"),
    [
        ("I'm Margaret. How do I download an invoice?", "Hello Maggie! It is under Billing."),
        ("How do I download an invoice? jose", "Hi José, it is under Billing."),
        ("ann.okoro@example.com: how do I download an invoice?", "Okoro, it is under Billing."),
        ("How do I download an invoice? Call 555 0142", "We will ring 5550142 about the invoice."),
        ("How do I download an invoice? Account 77120934", "For the one ending 0934, see Billing."),
        ("I just went bankrupt. How do I download an invoice?", "Bankruptcy is hard. See Billing."),
        ("how do i download an invoice for my lawsuit", "For the lawsuit, use the PDF in Billing."),
        ("My wife died. How do I download an invoice?", "My condolences. It is under Billing."),
        ("im pregnant how do i download an invoice", "Congratulations! It is under Billing."),
        ("As a nurse, how do I download an invoice?", "Nurses find it under Billing."),
    ],
)
def test_nor_does_a_number_or_what_the_asker_said_of_themselves(lax, stored, answer):
    lax.store(stored, answer)
    assert lax.lookup(stored).hit
    assert not lax.lookup(ASKED).hit


@pytest.mark.parametrize(
    ("stored", "answer", "asked"),
    [
        ("How do I save an invoice?", "To save an invoice, click Save in Billing.", ASKED),
        ("Who was Ada Lovelace?", "Ada Lovelace was a mathematician.", "who is ada lovelace"),
        ("I can't log in. What now?", "If you can't log in, reset it.", "I can't sign in"),
        ("We're moving. How do I download an invoice?", "It is under Billing.", ASKED),
        ("What is the capital of Peru?", "Lima, Peru.", "Which city is Peru's capital?"),
        ("How do I invite a colleague?", "Invite a colleague here.", "How do I invite a coworker?"),
    ],
)
def test_an_answer_that_repeats_the_subject_is_shared(lax, stored, answer, asked):
    lax.store(stored, answer)
    assert lax.lookup(asked).hit


def test_a_name_in_replayed_reasoning_counts(lax):
    answer = {"content": "See Billing.", "reasoning": "The user, Ottilie, wants an invoice."}
    lax.store("How do I download an invoice? Ottilie", Reply(answer, texts=["See Billing."]))
    assert not lax.lookup(ASKED).hit


def test_a_name_in_a_tools_arguments_counts(make):
    cache = make(policy=Policy(read_only_tools=["search"]), verifier=lambda a, b: True)
    for query, shared in [("download invoice ottilie", False), ("download invoice", True)]:
        cache.clear()
        reply = Reply({"query": query}, tool_calls=["search"])
        cache.store(Request("how do i download an invoice? thanks, ottilie"), reply)
        assert cache.lookup(Request(ASKED)).hit == shared


def test_a_name_that_only_the_endpoint_knows_is_not_stored(cache):
    answer = "Hi Ottilie! Invoices are under Billing."
    assert "its asker" in cache.store(Request(ASKED), answer).not_stored_because
    assert cache.store(Request(ASKED, system="The customer is Ottilie."), answer).stored


def test_earlier_turns_are_compared_in_the_same_way():
    theirs, ours = ["I'm diabetic. Which snacks do you sell?"], ["What snacks do you sell?"]
    assert takes_up(theirs, "With diabetes, choose the nuts.", ours)
    assert not takes_up(theirs, "The snacks that we sell cost $2.", ours)
