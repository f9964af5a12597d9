"""The parts that all adapters share."""

import shutil
from pathlib import Path

import pytest

from semcache_core import Reply, Request, Usage
from semcache_core.adapters import Exchange, call, run, usage_in
from semcache_core.types import find_details
from tests.adapters import released_calls
from tests.helpers import PARAPHRASE, QUESTION


class Toy(Exchange):
    def __init__(self, cache, question):
        super().__init__(cache)
        self.question = question

    def describe(self):
        return Request(self.question, model="toy")

    def mark(self, answer, details):
        answer["semcache"] = details


def test_every_reply_has_its_details_and_none_has_anothers_wording(cache):
    miss, hit, bypass = (
        run(Toy(cache, question).answer(call(lambda: {"text": "In settings."})))
        for question in (QUESTION, PARAPHRASE, "What is my balance?")
    )
    details = [find_details(reply) for reply in (miss, hit, bypass)]
    assert [d["outcome"] for d in details] == ["miss", "semantic", "bypass"]
    assert details[0]["entry_id"] == details[1]["entry_id"] != details[2]["entry_id"]
    assert all(d["reason"] for d in details) and QUESTION not in repr(hit)
    assert find_details(details[1]) is details[1] and find_details("In settings.") is None


@pytest.mark.parametrize(
    "raw",
    [
        {  # OpenAI
            "prompt_tokens": 100,
            "completion_tokens": 7,
            "prompt_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 30},
        },
        {  # Anthropic
            "input_tokens": 50,
            "output_tokens": 7,
            "cache_read_input_tokens": 20,
            "cache_creation_input_tokens": 30,
            "cache_creation": {"ephemeral_5m_input_tokens": 30},
        },
        {  # Bedrock
            "inputTokens": 50,
            "outputTokens": 7,
            "cacheReadInputTokens": 20,
            "cacheWriteInputTokens": 30,
        },
        *(  # LangChain
            {"input_tokens": 100, "output_tokens": 7, "input_token_details": details}
            for details in [
                {"cache_read": 20, "cache_creation": 30},
                {"flex_cache_read": 20, "flex_cache_creation": 30, "flex": 80},
                {
                    "cache_read": 20,
                    "cache_creation": 0,
                    "ephemeral_5m_input_tokens": 12,
                    "ephemeral_1h_input_tokens": 18,
                },
            ]
        ),
    ],
)
def test_tokens_are_counted_alike_in_every_dialect(raw):
    assert usage_in(raw) == Usage(100, 7, cached=20, cache_write=30)


def test_entries_that_the_first_release_stored_still_hit(tmp_path):
    path = shutil.copy(Path(released_calls.__file__).with_name("released.sqlite"), tmp_path)
    assert list(released_calls.texts(path, QUESTION, "New.")) == ["From the release."] * 8


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"text": "In settings.", "finish": "stop"}, None),
        ({"text": "In", "finish": "length"}, "the answer was truncated"),
        ({"text": "In settings."}, "the adapter could not read the answer"),
    ],
)
def test_the_details_say_why_an_answer_was_not_stored(cache, answer, reason):
    exchange = Toy(cache, QUESTION)
    exchange.to_reply = lambda answer: (Reply(answer["text"]), [answer["finish"]])
    assert run(exchange.answer(call(lambda: answer)))["semcache"]["not_stored_because"] == reason
