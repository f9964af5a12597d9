"""What spares a long request a pass over its text must give what that pass would."""

import hashlib
import json
from contextvars import Context
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import ChatMessage, HumanMessage
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent
from llama_index.core.schema import NodeWithScore, TextNode

from langchain_semcache import SemCache
from llamaindex_semcache import instrumentation
from semcache_core import Request, hints
from semcache_core._runtime import digests
from semcache_core.policy import has_secret
from tests.helpers import PARAPHRASE, QUESTION

# Few letters, so that texts often repeat and overlap.
SHORT = st.text("ab \n", max_size=6)
ODD = st.sampled_from(["", "a", "é", "\ud800", "?", '"\\\x7f'])
LONG = "Open the File menu. " * 2000


@given(st.lists(ODD | st.lists(ODD | st.none(), max_size=2) | st.none(), max_size=3))
def test_a_remembered_digest_is_that_of_the_json(values):
    expected = hashlib.sha256(json.dumps([LONG, *values]).encode()).hexdigest()[:32]
    assert [digests.long_digest(LONG, *values) for _ in range(2)] == [expected] * 2


def test_a_remembered_digest_follows_every_change():
    settings, context = {"key": "a"}, [LONG, "a"]
    for change in (list, lambda: settings.update(key="b"), context.reverse, context.pop):
        change()
        assert digests.long_digest(settings, context) == digests.digest(settings, context)


def test_a_long_text_that_was_clean_vouches_for_no_other_and_for_no_stricter_scan():
    stated, key = f"{LONG}My PIN is 4821. {LONG}", f"{LONG}AKIA{'A' * 16} {LONG}"
    for _ in range(2):
        assert not has_secret(LONG * 2)
        assert not has_secret(stated, keys_only=True)
        assert has_secret(stated)
        assert has_secret(key, keys_only=True)


@given(st.text("ab \n", max_size=30), st.lists(SHORT, max_size=5))
def test_every_filling_is_blanked(text, fillings):
    expected = text
    for filling in sorted(fillings, key=len, reverse=True):
        expected = expected.replace(filling, "\n" * len(filling))
    assert hints._blanked(text, fillings) == expected


def test_each_template_is_read_for_itself(cache):
    for order, shared in [("Answer the question", True), ("Grade the question", False)] * 2:
        asked, reworded = (
            hints.around(Request(f"{LONG}\n\n{order}: {question}"), question, [LONG])
            for question in (QUESTION, PARAPHRASE)
        )
        cache.store(asked, "In the settings.")
        assert cache.lookup(reworded).hit == shared


@pytest.mark.parametrize("quickly_searched", [0, 10**9])
@given(st.lists(SHORT, max_size=5), st.lists(st.text("ab \n", max_size=20), max_size=2))
def test_every_node_in_a_prompt_is_found(quickly_searched, contents, texts):
    def found():
        nodes = [NodeWithScore(node=TextNode(id_=str(i), text=t)) for i, t in enumerate(contents)]
        instrumentation._Retrievals().handle(RetrievalEndEvent(str_or_query_bundle="", nodes=nodes))
        return instrumentation.retrieved_within(texts)

    expected = {}
    for id_, content in enumerate(contents):
        if (opening := " ".join(content.split())) and opening in " ".join(" ".join(texts).split()):
            expected.setdefault(opening, []).append(str(id_))
    with patch.object(instrumentation, "_QUICKLY_SEARCHED", quickly_searched):
        assert Context().run(found) == expected


@pytest.mark.parametrize(
    "turn",
    [
        HumanMessage("Go on.", name="ann"),
        HumanMessage("Go on.", additional_kwargs={"audio": "1"}),
        HumanMessage("Go on.", status="error"),
        HumanMessage("Go on.", tool_call_id="1"),
        HumanMessage("Go on.", role="critic"),
        ChatMessage("Go on.", role="critic"),
    ],
)
def test_a_turn_with_more_than_text_is_not_taken_for_a_plain_one(cache, turn):
    model = FakeListChatModel(responses=["In the settings."], cache=SemCache(cache))
    plain = HumanMessage("Go on.")
    replies = [model.invoke([earlier, QUESTION]) for earlier in (plain, plain, turn)]
    assert [reply.response_metadata["semcache"]["hit"] for reply in replies] == [False, True, False]
