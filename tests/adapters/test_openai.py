import gc

import httpx
import httpx2
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from pydantic import BaseModel, ValidationError

from semcache_core import Policy, scope
from semcache_core.openai import wrap
from stand_ins.wire import Answer
from tests.adapters import doors
from tests.helpers import OTHER, PARAPHRASE, QUESTION

SEARCH = {"name": "search", "parameters": {"type": "object"}}


class Steps(BaseModel):
    menu: list[str]


@pytest.fixture
def client(cache, api):
    return doors.client(cache, api, "")


def said(question):
    return {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": question}]}


def test_a_hit_is_a_native_object_with_a_new_id_and_no_spend(client, api):
    miss, hit = (client.chat.completions.create(**said(q), n=2) for q in (QUESTION, PARAPHRASE))
    ChatCompletion.model_validate(hit.model_dump())
    assert (hit.choices, hit.usage.total_tokens, hit.semcache["outcome"]) == (
        miss.choices,
        0,
        "semantic",
    )
    assert hit.id != miss.id and hit._request_id
    miss, hit = (
        client.responses.create(model="m", input=q, user=u)
        for q, u in [(QUESTION, "ann"), (PARAPHRASE, "bob")]
    )
    assert isinstance(hit, Response) and hit.id != miss.id
    assert (hit.output_text, hit.usage.total_tokens, hit.user) == (miss.output_text, 0, "bob")


def test_parse_and_the_stream_helpers_share_entries(client, api):
    api.respond = lambda body: '{"menu": ["A"]}'
    for question in (QUESTION, PARAPHRASE):
        with client.chat.completions.stream(**said(question), response_format=Steps) as stream:
            results = [stream.get_final_completion().choices[0].message.parsed]
        results.append(
            client.chat.completions.parse(**said(question), response_format=Steps)
            .choices[0]
            .message.parsed
        )
        with client.responses.stream(model="m", input=question, text_format=Steps) as stream:
            results.append(stream.get_final_response().output_parsed)
        results.append(
            client.responses.parse(model="m", input=question, text_format=Steps).output_parsed
        )
        assert results == [Steps(menu=["A"])] * 4
    assert len(api.requests) == 2


async def test_async_parse_and_stream(cache, api):
    api.respond = lambda body: '{"menu": ["A"]}'
    async with doors.client(cache, api, "a") as client:
        for _ in range(2):
            async with client.chat.completions.stream(
                **said(QUESTION), response_format=Steps
            ) as stream:
                assert (await stream.get_final_completion()).choices[0].message.parsed == Steps(
                    menu=["A"]
                )
            assert (
                await client.responses.parse(model="m", input=QUESTION, text_format=Steps)
            ).output_parsed == Steps(menu=["A"])
    assert len(api.requests) == 2 and client.is_closed()


def test_a_reply_that_does_not_fit_its_format_is_not_stored(client, api, cache):
    client.chat.completions.create(**said(QUESTION), response_format={"type": "json_object"})
    api.respond = lambda body: '{"wrong": 1}'
    with pytest.raises(ValidationError):
        client.chat.completions.parse(**said(QUESTION), response_format=Steps)
    assert cache.stats().entries == 0


def test_a_read_only_tool_call_is_restored_whole_from_a_stream(make, api):
    client = doors.client(make(policy=Policy(read_only_tools=["search"])), api, "")
    api.respond = lambda body: Answer(
        None, "tool_calls", [("search", {"q": "a"}), ("search", {"q": "b"})]
    )
    options = said(QUESTION) | {"tools": [{"type": "function", "function": SEARCH}]}
    calls = []
    for _ in range(2):
        with client.chat.completions.stream(**options) as stream:
            calls += stream.get_final_completion().choices[0].message.tool_calls
    calls += client.chat.completions.create(**options).choices[0].message.tool_calls
    assert [call.function.arguments for call in calls] == ['{"q": "a"}', '{"q": "b"}'] * 3
    assert (len({call.id for call in calls}), len(api.requests)) == (6, 1)


def test_a_streamed_hit_reports_usage_on_request(client):
    client.chat.completions.create(**said(QUESTION))
    chunks = client.chat.completions.create(
        **said(QUESTION), stream=True, stream_options={"include_usage": True}
    )
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [0]


def test_a_conversation_can_be_continued_from_a_hit_in_another_process(make, shared_store, api):
    first, second = (doors.client(make(**shared_store), api, "") for _ in range(2))
    with scope(tenant="acme"):
        first.responses.create(model="m", input=QUESTION)
        hit = first.responses.create(model="m", input=PARAPHRASE)
        second.responses.create(model="m", input="Why?", previous_response_id=hit.id)
    assert "previous_response_id" not in api.requests[-1]
    assert [item["content"] for item in api.requests[-1]["input"]] == [
        PARAPHRASE,
        "Answer number 1.",
        "Why?",
    ]
    with scope(tenant="globex"):
        second.responses.create(model="m", input="Why?", previous_response_id=hit.id)
    assert api.requests[-1]["input"] == "Why?"


@pytest.mark.parametrize(
    "options",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"background": True},
        {"tools": [{"type": "web_search"}]},
    ],
)
def test_state_on_the_server_bypasses(client, api, options):
    for _ in range(2):
        client.responses.create(model="m", input=QUESTION, **options)
    assert api.requests == [{"model": "m", "input": QUESTION, **options}] * 2


@pytest.mark.parametrize("library", [httpx2, httpx])
def test_the_users_http_settings_are_kept(cache, api, library):
    hooked = []
    http = library.Client(headers={"X-Team": "a"}, event_hooks={"request": [hooked.append]})
    bare = openai.OpenAI(base_url=api.url, api_key="none", http_client=http, timeout=7)
    client = wrap(bare, cache)
    for stream in (True, False):
        list(
            client.with_options(max_retries=1).chat.completions.create(
                **said(QUESTION), stream=stream
            )
        )
    assert (len(hooked), api.headers[0]["x-team"], hooked[0].extensions["timeout"]["read"]) == (
        2,  # a hook may say who is asking, so it runs before a hit too
        "a",
        7,
    )
    del client
    gc.collect()
    assert (
        bare.chat.completions.create(**said(QUESTION)).choices[0].message.content
        == "Answer number 2."
    )


@pytest.mark.parametrize(
    "options",
    [{"api_key": "other"}, {"organization": "other"}, {"default_headers": {"X-Route": "b"}}],
)
def test_another_account_or_route_separates(client, api, options):
    for variant in (client, client.with_options(**options)):
        for id_ in "ab":
            variant.chat.completions.create(**said(QUESTION), extra_headers={"X-Request-Id": id_})
    assert len(api.requests) == 2


def test_other_endpoints_and_errors_pass_through(client, api, cache):
    for _ in range(2):
        client.embeddings.create(model="m", input=QUESTION)
    assert (len(api.requests), cache.stats().requests) == (2, 0)
    api.respond = lambda body: Answer("No.", status=429)
    with pytest.raises(openai.RateLimitError):
        client.chat.completions.create(**said(OTHER))
    assert cache.stats().entries == 0


def test_raw_and_streaming_responses(client):
    with client.chat.completions.with_streaming_response.create(**said(QUESTION)) as miss:
        assert miss.parse().choices[0].message.content == "Answer number 1."
    assert (
        client.chat.completions.with_raw_response.create(**said(QUESTION)).headers["x-semcache"]
        == "exact"
    )
