import io

import numpy as np
import pytest

from semcache_core import Intent, Policy, Reply, Request, scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION

KEY = "sk-" + "a1B2" * 8


def reuse(cache, question):
    """How the question is treated once an answer has been offered for it."""
    cache.store(question, "An answer.")
    result = cache.lookup(question)
    return "bypass" if not result.hit else "by meaning" if result.intent else "verbatim"


@pytest.mark.parametrize(
    "question",
    [
        "How do I change my avatar?",
        "what is your refund policy",
        "How do I cancel an order?",
        "Explain inflation",
        "Is honey safe for babies?",
        "How do I translate a page in Firefox?",
        "What do I do if my password is expired?",
        "Beginner question: what is a subnet?",
        "Do students need their own laptop?",
    ],
)
def test_informational_questions_are_matched_by_meaning(cache, question):
    assert reuse(cache, question) == "by meaning"


@pytest.mark.parametrize(
    "question",
    [
        "What is my balance?",
        "where is my order",
        "What time is it?",
        "is it going to rain in leeds",
        "Cancel my subscription",
        "send 20 euros to anna",
        "Write a poem about autumn",
        "tell me a joke",
        "What is my account balance?\n\nBest regards,\nAnn",
        "Write a poem about the sea.\nKeep it short.",
        "Show me the salaries of the sales team",
    ],
)
def test_unsafe_questions_are_never_reused_even_word_for_word(cache, question):
    assert reuse(cache, question) == reuse(cache, Request(question)) == "bypass"


@pytest.mark.parametrize(
    "question",
    [
        "Translate into French: How do I change my avatar?",
        "Fix the grammar: he go to school",
        "Why does this fail?\n```\nprint(1\n```",
        "Wie kann ich mein Passwort ändern?",
        "And what about the other one?",
        "Context: Refunds take 5 days.\nQuestion: How long do refunds take?",
        "Refunds take five days. " * 30 + "\nHow long do refunds take?",
    ],
)
def test_all_else_is_verbatim_if_the_whole_input_is_seen_and_otherwise_bypassed(cache, question):
    assert reuse(cache, question) == "bypass"
    assert reuse(cache, Request(question)) == "verbatim"
    assert not cache.lookup(Request(question + " ")).hit


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("You are a helpful assistant.", "by meaning"),
        ("You are Acme's support agent. Be brief. Answer from the context only.", "by meaning"),
        ("Translate the user's message into German.", "verbatim"),
        ("You are a proofreader. Return the corrected text.", "verbatim"),
        ("Be brief. Classify each message as billing or technical.", "verbatim"),
    ],
)
def test_a_system_prompt_can_make_the_wording_matter(cache, system, expected):
    assert reuse(cache, Request(QUESTION, system=system)) == expected


def test_a_schema_or_examples_can_make_the_wording_matter(cache):
    schema = {"type": "object", "description": "Translate the user's message into French."}
    turns = [("user", "Where is the station?"), ("assistant", "Où est la gare ?")]
    history = [{"role": role, "content": content} for role, content in turns]
    assert reuse(cache, Request(QUESTION, output_schema=schema)) == "verbatim"
    assert reuse(cache, Request(QUESTION, history=history)) == "verbatim"


def test_a_system_prompt_may_talk_of_passwords_but_not_hold_a_key(cache):
    assert (
        reuse(cache, Request(QUESTION, system="Never reveal a password: refuse.")) == "by meaning"
    )
    assert reuse(cache, Request(QUESTION, system="Filler text. " * 3000 + KEY)) == "bypass"


@pytest.mark.parametrize("kind", [io.BytesIO, lambda data: np.frombuffer(data * 2000, np.uint8)])
def test_attachments_count_by_their_content(cache, kind):
    cache.store(Request("Describe this picture.", attachments=[kind(b"cat")]), "A cat.")
    hits = [
        cache.lookup(Request("Describe this picture.", attachments=[kind(d)])).hit
        for d in (b"cat", b"cut")
    ]
    assert hits == [True, False]


def test_a_public_code_is_not_personal_data(cache):
    cache.store("What is ISO 27001?", "ISO 27001 is a standard.")
    assert cache.lookup("what is iso 27001").hit


def test_an_earlier_turn_can_make_the_wording_matter(cache):
    history = [{"role": "user", "content": "Translate everything I say into German."}]
    assert reuse(cache, Request(QUESTION, history=history)) == "verbatim"


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, "by meaning"),
        ({"temperature": 0.7}, "by meaning"),
        ({"temperature": 0.8}, "bypass"),
        ({"extra_body": {"temperature": 1}}, "bypass"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "by meaning"),
        ({"tools": [{"type": "web_search"}]}, "bypass"),
        ({"tools": [{"google_search": {}}]}, "bypass"),
        ({"web_search_options": {}}, "bypass"),
        ({"previous_response_id": "resp_1"}, "bypass"),
    ],
)
def test_how_the_model_is_called(make, parameters, expected):
    for policy in (Policy(), Policy.unscreened()):
        assert reuse(make(policy=policy), Request(QUESTION, parameters=parameters)) == expected


def test_a_max_temperature_of_zero_is_honoured(make):
    cache = make(policy=Policy(max_temperature=0))
    assert reuse(cache, Request(QUESTION, parameters={"temperature": 0.1})) == "bypass"
    assert reuse(cache, Request(QUESTION, parameters={"temperature": 0})) == "by meaning"


@pytest.mark.parametrize(
    "secret",
    [
        KEY,
        "my password is hunter2",
        "my password is swordfish",
        "PIN: 4821",
        "change my password from Summer2024!",
        "Is Tr0ub4dor&3 a strong password",
        "the key " + "0a1b" * 8,
        "4111 1111 1111 1111",
        "postgres://app:s3cret@db",
    ],
)
def test_secrets_reach_neither_embedder_store_nor_log(make, caplog, secret):
    embedded, events = [], []
    cache = make(
        policy=Policy.unscreened(far=1),
        embedder=lambda text: embedded.append(text) or [1, 0],
        on_event=events.append,
        text_in_events=True,
    )
    assert (
        cache.get_or_call(f"Why is this refused? {secret}", lambda: "No idea.").outcome == "bypass"
    )
    assert (
        cache.lookup(Request(QUESTION, history=[{"role": "user", "content": secret}])).outcome
        == "bypass"
    )
    assert embedded == []
    assert "secret" in cache.store(QUESTION, f"Try this: {secret}").not_stored_because
    assert cache.stats().entries == 0
    assert secret not in repr(events) + caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        "Your password is reset by email. The link lasts 24 hours.",
        'Set api_key="YOUR_API_KEY" and send Bearer <token>.',
        "Choose a password: at least 12 characters.",
        "Connect with password=None, using pin GPIO17. Set the token to 3600 seconds.",
        "The PIN is 4 digits long.",
        "I can help with that. Open the settings.",
    ],
)
def test_talk_of_secrets_is_no_secret(cache, answer):
    assert cache.store(QUESTION, answer).stored


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (Reply("Half an ans", finish="truncated"), "truncated"),
        (Reply("Half an ans", finish="cut"), "cut"),
        (Reply("Done.", tool_calls=["send_email"]), "tool"),
        (" \n", "empty"),
        (None, "empty"),
        ("I'm sorry, but I can't help with that.", "refusal"),
        ("Unfortunately, the provided context does not contain the answer.", "refusal"),
        ((1, 2), "JSON"),
        (object(), "JSON"),
        ("x" * 2_000_001, "over"),
        ("See the forum.", "check"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_write_gate(make, answer, why):
    cache = make(policy=Policy(check=lambda question, answer: "forum" not in answer))
    assert why in cache.get_or_call(QUESTION, lambda: answer).not_stored_because
    assert not cache.lookup(QUESTION).hit


@pytest.mark.parametrize("detail", ["ann@example.com", "order 88213", "my name is Ann"])
def test_an_answer_that_quotes_its_asker_is_for_those_words_only(make, detail):
    cache = make(policy=Policy.unscreened(), verifier=lambda a, b: True)
    for answer, shared in [
        (f"For {detail}: open the settings.", False),
        ("Open the settings.", True),
    ]:
        cache.clear()
        cache.store(f"{detail}: {QUESTION}", answer)
        assert cache.lookup(f"{detail}: {QUESTION}").hit
        assert cache.lookup(f"{detail}: {PARAPHRASE}").hit == shared


def test_an_answer_that_quotes_a_request_id_is_not_served_for_another(cache):
    cache.store(f"{QUESTION} (request id 77123)", "For request 77123: open the settings.")
    assert not cache.lookup(f"{QUESTION} (request id 99456)").hit


def test_only_listed_intents_are_matched_by_meaning(make):
    security = Intent("security", examples=["How do I set up two-step verification?"])
    cache = make(policy=Policy(intents=[security]))
    assert (reuse(cache, QUESTION), reuse(cache, OTHER)) == ("by meaning", "bypass")
    assert cache.lookup(PARAPHRASE).intent == "security"


def test_an_intent_does_not_make_an_action_safe(make):
    cache = make(policy=Policy(intents=[Intent("orders", predicate=lambda q: "order" in q)]))
    assert reuse(cache, "Cancel my order") == "bypass"


def test_an_intent_that_requires_a_user_may_hold_personal_answers(make):
    mine = Intent("plan", predicate=lambda q: "plan" in q, requires_user=True)
    cache, question = make(policy=Policy(intents=[mine])), "Which plan am I on?"
    assert reuse(cache, question) == "bypass"
    with scope(user="ann"):
        assert reuse(cache, question) == "by meaning"
    with scope(user="bob"):
        assert not cache.lookup(question).hit


def test_unscreened_lifts_the_classifying(make):
    assert reuse(make(policy=Policy.unscreened()), "What is my balance?") == "by meaning"


def test_a_contraction_changes_nothing(cache):
    assert cache.store("What's the notice period?", "A month.").stored
    assert cache.lookup("What is the notice period?").outcome == "exact"


def test_an_example_that_is_bypassed_is_pointed_out(make, caplog):
    make(policy=Policy(intents=[Intent("help", examples=["How do refunds work?"])]))
    assert not caplog.text
    make(policy=Policy(intents=[Intent("help", examples=["What is my balance?"])]))
    assert "bypassed all the same" in caplog.text
