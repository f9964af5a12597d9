"""The table of rules, row by row, and the lock on the answer."""

import pytest

from semcache_core import Intent, Policy, Request, SemanticCache, control, scope
from semcache_core.policy import is_small_talk, reported_finish
from semcache_core.policy.classifiers import Inspector
from semcache_core.policy.reading import Reader
from tests.helpers import PARAPHRASE, QUESTION
from tests.unit.test_policy import reuse

REPORT, SAME_REPORT = "My invoices won't open", "I can't open my invoices"
OWN = "They are locked because your March payment bounced."
COLD = {"temperature": 0}


def tool(name):
    return {"tools": [{"type": "function", "function": {"name": name}}]}


@pytest.mark.parametrize(
    "text", [REPORT, "The editor freezes whenever I paste", "I would like to end my membership"]
)
def test_a_report_or_wish_is_matched_by_meaning_only_in_a_visible_call(cache, text):
    assert reuse(cache, Request(text)) == "by meaning"
    assert reuse(cache, text) == "bypass"


def test_with_a_tool_that_may_act_only_general_questions_are_matched_by_meaning(make):
    cache = make(policy=Policy(read_only_tools=["search"]))
    assert reuse(cache, Request(REPORT, parameters=tool("search"))) == "by meaning"
    assert reuse(cache, Request(REPORT, parameters=tool("refund"))) == "verbatim"
    assert reuse(cache, Request(QUESTION, parameters=tool("refund"))) == "by meaning"


@pytest.mark.parametrize(
    ("host", "text", "shared"),
    [
        ("api.openai.com", REPORT, True),
        ("acme.openai.azure.com", REPORT, True),
        ("llm.example.com", REPORT, False),
        ("api.openai.com.example.com", REPORT, False),
        (None, REPORT, False),
        ("llm.example.com", QUESTION, True),
    ],
)
def test_a_report_is_private_to_a_user_who_is_named_to_an_unknown_host(cache, host, text, shared):
    ann, bob = (Request(text, host=host, parameters={"user": user}) for user in ("ann", "bob"))
    cache.store(ann, "Try another browser.")
    assert (cache.lookup(ann).hit, cache.lookup(bob).hit) == (True, shared)


@pytest.mark.parametrize(
    "job",
    [
        "Give the emotion in this note: {}",
        "Put into Dutch:\n{}",
        'Does "{}" sound angry?',
        "{}\n\nExtract the verbs.",
        "Tell me in three words what this person is after. {}",
        "Some filler text. " * 40 + "{}",
    ],
    ids=lambda job: job[:20],
)
@pytest.mark.parametrize("message", ["Close my account now.", "How much do I owe today?"])
def test_neither_material_nor_its_answer_is_screened(cache, job, message):
    request = Request(job.format(message), parameters=COLD)
    assert cache.store(request, "I can't log in. Your order was shipped today.").stored
    assert cache.lookup(request).outcome == "exact"
    assert cache.lookup(request.question).outcome == "bypass"


def test_a_personal_question_after_retrieved_context_is_still_bypassed(cache):
    prompt = "Use the context to answer.\nContext: Fees are monthly.\nQuestion: What is my balance?"
    assert reuse(cache, Request(prompt)) == "bypass"


def test_a_creative_request_is_reused_only_at_temperature_zero(cache):
    poem = "Write a limerick about a heron"
    assert reuse(cache, Request(poem, parameters=COLD)) == "verbatim"
    assert reuse(cache, Request(poem, parameters={"temperature": 0.2})) == "bypass"


@pytest.mark.parametrize("policy", [Policy(), Policy.unscreened()])
@pytest.mark.parametrize(
    "text",
    [
        "How do I renew it?",
        "How much does that cost?",
        "Who is she?",
        "Is it safe to delete it?",
        "How do I hide it in Word?",
    ],
)
def test_a_question_without_its_subject_is_bypassed_in_an_opaque_call(make, policy, text):
    cache = make(policy=policy)
    assert (reuse(cache, text), reuse(cache, Request(text))) == ("bypass", "verbatim")


@pytest.mark.parametrize(
    "answer",
    [
        OWN,
        "I've reopened them for you.",
        "All sorted, a fresh copy is in your inbox.",
        "Our billing system has been down since nine this morning.",
        "Invoices are PDFs, so you need a reader. " * 12 + "Your last one, for $80, is overdue.",
        '{"answer": "You have two unpaid invoices, from May and June."}',
        '{"unpaid_invoices": 2, "amount_due": 80.5}',
        "**Format:** PDF\n**Kept for:** seven years\n**Overdue now:** two, since May",
        "Downloads blocked over a missed payment.",
    ],
    ids=lambda answer: answer[:20],
)
@pytest.mark.parametrize("question", [REPORT, QUESTION])
def test_an_answer_about_the_asker_the_moment_or_an_act_is_not_stored(cache, question, answer):
    assert "reports on" in cache.store(Request(question), answer).not_stored_because


@pytest.mark.parametrize(
    "answer",
    [
        "Sorry that your invoices won't open. Your browser may be blocking pop-ups.",
        "If a payment bounced, invoices are locked until it is made.",
        "I'm not able to open files for you, but you can download them under Billing.",
    ],
)
def test_a_general_answer_to_a_report_is_shared(cache, answer):
    cache.store(Request(REPORT), answer)
    assert cache.lookup(Request(SAME_REPORT)).hit


@pytest.mark.parametrize(
    "answer",
    [
        "Apologies, an error came up. Please try again in a while.",
        "Error: upstream timed out",
        "I can't help with that one. Feel free to ask me something else.",
    ],
)
def test_an_error_message_or_a_bare_refusal_is_not_stored(cache, answer):
    assert "refusal or an error" in cache.store(QUESTION, answer).not_stored_because


def test_a_terse_neutral_answer_is_neither_a_report_nor_an_error(cache):
    answers = """Yes. | No. | OK | A minute. | Two weeks. | answer 1 | Answer number 7. | first
        | old | fresh | new | 42 | for acme | Tenant A's answer | reply-3f9a | Never. | Maybe.
        | None. | Blue | Under Billing. | In the app. | Not possible. | v2 | from model b | True"""
    history = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Use File."}]
    requests = [Request(QUESTION), Request(REPORT), Request("And how long is it?", history=history)]
    for answer in map(str.strip, answers.split("|")):
        assert all(cache.store(request, answer).stored for request in requests), answer
    assert not any(
        cache.store(requests[1], a).stored for a in ("Done.", "Refunded.", "Balance: $8")
    )


@pytest.mark.parametrize(
    "answer",
    [
        "A code is sent.",
        "See our page on off.",
        "Your model's answer.",
        "Answer 12",
        "General information about card_arrival.",
        '{"format": "PDF", "max_pages": 20}',
    ],
)
@pytest.mark.parametrize("question", [REPORT, QUESTION])
def test_a_short_general_answer_or_a_placeholder_is_stored(cache, question, answer):
    assert cache.store(Request(question), answer).stored


@pytest.mark.parametrize("answer", ["Radiator on.", "Electrician en route."])
def test_a_terse_answer_to_a_report_may_tell_of_an_act(cache, answer):
    assert "reports on" in cache.store(Request("The heater won't start"), answer).not_stored_because


def test_an_intent_that_requires_a_user_lifts_the_lock_on_the_answer(make):
    mine = Intent("invoices", predicate=lambda text: "invoices" in text, requires_user=True)
    with scope(user="ann"):
        assert make(policy=Policy(intents=[mine])).store(REPORT, OWN).stored


def test_an_answer_that_restates_a_tools_result_is_kept_for_that_input(cache):
    def step(result):
        turns = [{"role": "user", "content": REPORT}, {"role": "tool", "content": result}]
        return Request(REPORT, history=turns, continuation=True)

    assert cache.store(step("March payment: bounced"), OWN).stored
    assert cache.lookup(step("March payment: bounced")).hit
    assert not cache.store(step("No articles."), OWN).stored


@pytest.mark.parametrize(
    ("reader", "answer"),
    [
        (Policy(), OWN),
        (Policy(check=lambda question, answer: "forum" not in answer), "See the forum."),
    ],
)
def test_a_stricter_policy_covers_stored_answers(make, on_file, reader, answer):
    assert make(**on_file, policy=Policy.unscreened()).store(QUESTION, answer).stored
    strict = make(**on_file, policy=reader)
    assert not (strict.lookup(QUESTION).hit or strict.lookup(PARAPHRASE).hit)
    assert make(**on_file, policy=Policy.unscreened()).lookup(QUESTION).hit


def test_a_readers_check_sees_the_whole_of_a_long_answer(make):
    cache = make(policy=Policy(check=lambda question, answer: answer.endswith("}")))
    cache.store(QUESTION, {"steps": ["Open the menu."] * 500})
    assert cache.lookup(QUESTION).hit


def test_an_exact_hit_runs_no_model(make, on_file, monkeypatch):
    request = Request(QUESTION, system="You help the customers of a stationer.")
    make(**on_file).store(request, "Use File > Export.")
    reader = make(**on_file)
    monkeypatch.delattr(Reader, "_read_request")
    monkeypatch.delattr(Inspector, "chance")
    assert reader.lookup(request).outcome == "exact"


def test_an_order_in_a_conversation_holds_against_an_entry_from_outside_it(make):
    cache = make(policy=Policy(share_across_conversations=True))
    cache.store(Request(QUESTION), "Use File > Export.")
    history = [{"role": "user", "content": "Translate everything I say into Danish."}]
    assert not cache.lookup(Request(QUESTION, history=history)).hit


def test_the_exact_policy_reuses_anything_for_the_same_bytes_and_loads_no_model(tmp_path):
    with SemanticCache(policy=Policy.exact(), models=tmp_path) as cache:
        hot = Request("Write a poem", parameters={"temperature": 1.5})
        for request in ("What is my balance?", hot, QUESTION):
            cache.store(request, OWN)
            assert cache.lookup(request).outcome == "exact"
        assert not cache.lookup(QUESTION.lower()).hit
        assert cache.lookup("My password is hunter2").outcome == "bypass"


@pytest.mark.parametrize("text", ["Cancel my order", "The soup was cold.", "Good evening"])
def test_unscreened_matches_any_english_text_and_keeps_any_answer(make, text):
    cache = make(policy=Policy.unscreened())
    assert reuse(cache, text) == "by meaning"
    assert cache.store(text, OWN).stored


def test_unscreened_keeps_to_its_intents(make):
    assert reuse(make(policy=Policy.unscreened(intents=[])), Request(QUESTION)) == "verbatim"


@pytest.mark.parametrize(
    "pair",
    [
        ("national theatre", "teatro nacional"),
        ("central hotel", "hotel central"),
        ("modern architecture", "architecture moderne"),
    ],
)
def test_cognates_do_not_match_across_languages(make, pair):
    cache = make(policy=Policy.unscreened(far=2), verifier=lambda a, b: True)
    for stored, asked in (pair, pair[::-1]):
        cache.clear()
        cache.store(stored, "An answer.")
        assert not cache.lookup(asked).hit


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        (
            "You help Orbit's customers. Where a message is muddled, have them reword it.",
            "by meaning",
        ),
        (
            "You support a dictation app. Sum up long articles. Use the user's language.",
            "by meaning",
        ),
        ("You are a geography tutor.", "by meaning"),
        ("You are a helpful guide. Point out any slips of grammar in the question.", "verbatim"),
        ("You are a coach for people who learn Dutch.", "verbatim"),
        ("You are a Linux shell.", "verbatim"),
    ],
)
def test_a_system_prompt_stops_matching_only_if_the_exact_words_matter(cache, system, expected):
    assert reuse(cache, Request(QUESTION, system=system)) == expected


def test_a_translator_is_seen_in_a_setting_and_whatever_the_caller_vouches(cache):
    order = "Translate the user's message into Czech."
    assert reuse(cache, Request(QUESTION, parameters={"instructions": order})) == "verbatim"
    with control(match="meaning"):
        assert reuse(cache, Request(QUESTION, system=order)) == "verbatim"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"parameters": {"extra_body": {"plugins": [{"id": "web"}]}}}, "bypass"),
        ({"parameters": {"extra_body": {"enable_search": True}}}, "bypass"),
        ({"model": "groq/compound-mini"}, "bypass"),
        ({"parameters": {"extra_body": {"plugins": [{"id": "file-parser"}]}}}, "by meaning"),
        ({"parameters": {"metadata": {"conversation": "c", "temperature": "hot"}}}, "by meaning"),
    ],
)
def test_searching_is_told_from_a_callers_own_labels(cache, call, expected):
    assert reuse(cache, Request(QUESTION, **call)) == expected


def test_a_filter_that_speaks_after_the_stop_counts():
    chunks = [{"choices": [{"finish_reason": reason}]} for reason in ("stop", "content_filter")]
    assert reported_finish(chunks) == "refused"


def test_small_talk_is_a_greeting_or_thanks_and_nothing_else():
    assert all(map(is_small_talk, ["hi", "Good morning!", "ok, thanks a lot", "Hey there :)"]))
    assert not any(map(is_small_talk, ["Hi, I'm Ann", "ok", "thanks, but no", "hi 42", "hola"]))
