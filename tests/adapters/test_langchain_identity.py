"""Each setting of each integration, in turn: what changes the request changes the key."""

import base64
import functools
import json
import os
import sys
import time
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from itertools import count

import anthropic
import boto3
import botocore.session
import httpx2
import openai
import pytest
from botocore.config import Config
from botocore.credentials import DeferredRefreshableCredentials
from google.oauth2.credentials import Credentials
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrock, ChatBedrockConverse
from langchain_core.globals import set_llm_cache
from langchain_google_genai import ChatGoogleGenerativeAI, GoogleGenerativeAI
from langchain_ollama import ChatOllama, OllamaLLM
from langchain_openai import AzureChatOpenAI, AzureOpenAI, ChatOpenAI, OpenAI

from langchain_semcache import SemCache, cached
from langchain_semcache.identity import identified
from semcache_core import Request
from semcache_core._runtime.digests import digest
from semcache_core.adapters import run
from stand_ins.providers import ProviderServer
from tests.helpers import PARAPHRASE, QUESTION, python

HEADERS = [{"X-Route": "b"}, {"Cookie": "session=b"}, {"Accept-Language": "de"}]
TRACE = {"traceparent": "00-1-2-01", "X-Request-Id": "7", "Cache-Control": "private"}
SCHEMA = {"title": "Out", "type": "object", "properties": {"a": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}
CLAUDE = "anthropic.claude-3-haiku-20240307-v1:0"
SAFETY = {"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"}


@pytest.fixture(scope="module")
def one_server():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def provider(one_server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    one_server.requests, one_server.reply_headers = [], {}
    one_server.respond = lambda _: f"Answer number {len(one_server.requests)}."
    return one_server


def each(name, *values):
    return [{name: value} for value in values]


def singly(**settings):
    return [{name: value} for name, value in settings.items()]


def http_clients(name="http_client"):
    def sign(request):
        request.headers["X-Team"] = "b"

    options = singly(cookies={"session": "b"}, params={"team": "b"}, headers={"X-Team": "c"})
    options += [*each("auth", ("a", "1"), ("b", "1")), {"event_hooks": {"request": [sign]}}]
    return each(name, *(httpx2.Client(verify=False, **chosen) for chosen in options))


def boto(url, key):
    keys = {"aws_access_key_id": key, "aws_secret_access_key": "none"}
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)


@functools.cache
def integrations(url):
    """For each class: its plain arguments, changes to those, and arguments of one call."""
    sampling = singly(temperature=0.1, top_p=0.5, max_tokens=7, stop=["X"])
    completions = [
        *singly(temperature=0.1, top_p=0.5, max_tokens=7, seed=3, logit_bias={"1": 1}),
        *singly(presence_penalty=0.5, frequency_penalty=0.5, default_query={"team": "b"}),
        *singly(api_key="other", organization="b", extra_body={"top_k": 2}),
        *each("default_headers", *HEADERS),
    ]
    chats = [
        *completions,
        *http_clients(),
        *singly(n=2, logprobs=True, stop=["X"], reasoning_effort="low", verbosity="low"),
        *singly(service_tier="flex", use_responses_api=True, reasoning={"effort": "low"}),
        *singly(model_kwargs={"modalities": ["text"]}, model="gpt-4o", truncation="auto"),
    ]
    extras = [*each("extra_headers", *HEADERS), *singly(extra_query={"a": 1}, extra_body={"a": 1})]
    calls = [*sampling, *extras, *singly(tools=[TOOL], model="other")]
    azure = [
        *singly(azure_deployment="other", api_version="2", azure_endpoint=f"{url}/other"),
        *each("azure_ad_token", "a", "b"),
        *each("azure_ad_token_provider", *(lambda token=token: token for token in "cd")),
    ]
    aws = {"region_name": "us-east-1", "endpoint_url": url, "model": CLAUDE}
    aws |= {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    bedrock = [
        *sampling,
        *singly(model=CLAUDE.replace("haiku", "sonnet"), endpoint_url=f"{url}/other"),
        *singly(aws_access_key_id="other", aws_session_token="b", service_tier="flex"),
        *each("client", boto(url, "a"), boto(url, "b"), boto(f"{url}/other", "b")),
    ]
    clashing = [{"temperature": t, "model_kwargs": {"temperature": 0.2}} for t in (0.3, 0.4)]
    guardrail = {"guardrailIdentifier": "g", "guardrailVersion": "1"}
    google = [
        *singly(temperature=0.1, top_p=0.5, top_k=2, max_output_tokens=7, thinking_budget=9),
        *singly(model="gemini-2.5-pro", api_key="other", base_url=f"{url}/other", seed=3, n=2),
        *singly(safety_settings=SAFETY, api_version="v1", include_thoughts=True),
        *each("additional_headers", *HEADERS),
        *each("client_args", {"cookies": {"session": "b"}}, {"params": {"team": "b"}}),
    ]
    vertex = {"api_key": None, "project": "a", "location": "us-central1"}
    ollama = [
        *singly(model="other", base_url=f"{url}/other", reasoning=True, format="json", seed=3),
        *singly(mirostat=1, mirostat_eta=0.2, mirostat_tau=4.0, num_ctx=99, num_gpu=1, top_k=2),
        *singly(num_thread=1, num_predict=7, repeat_last_n=3, repeat_penalty=1.5, tfs_z=2.0),
        *singly(temperature=0.1, top_p=0.5, stop=["X"], base_url=url.replace("//", "//a:b@")),
        *each("client_kwargs", *each("headers", *HEADERS), {"auth": ("c", "d")}),
        {"sync_client_kwargs": {"headers": {"Authorization": "Bearer b"}}},
    ]
    on_openai = {"base_url": url, "api_key": "none"}
    on_azure = {"azure_endpoint": url, "azure_deployment": "a", "api_version": "1", "api_key": "a"}
    on_google = {"model": "gemini-2.5-flash", "api_key": "none", "base_url": url}
    on_ollama = {"model": "llama", "base_url": url}
    ollama_calls = singly(stop=["X"], options={"top_k": 2}, format="json", reasoning=True)
    return {
        ChatOpenAI: (
            on_openai | {"model": "gpt-4o-mini"},
            [
                *chats,
                {"base_url": f"{url}/other"},
                *each("api_key", *(lambda key=key: key for key in "cd")),
                *each(
                    "client",
                    *(
                        openai.OpenAI(**on_openai, **options).chat.completions
                        for options in singly(project="b", default_headers={"X-Team": "d"})
                    ),
                ),
            ],
            calls,
        ),
        OpenAI: (on_openai, [*completions, {"model": "other"}], [*sampling, *extras]),
        AzureChatOpenAI: (on_azure | {"model": "gpt-4o-mini"}, [*chats, *azure], calls),
        AzureOpenAI: (on_azure, [*completions, *azure], [*sampling, *extras]),
        ChatAnthropic: (
            on_openai | {"model": "claude-haiku-4-5", "max_tokens": 2000},
            [
                *sampling,
                *http_clients(),
                *singly(model="other", api_key="other", base_url=f"{url}/other", top_k=2),
                *singly(betas=["b"], thinking={"type": "enabled", "budget_tokens": 1024}),
                *singly(inference_geo="us", model_kwargs={"service_tier": "standard_only"}),
                *each("default_headers", *HEADERS),
                *({"api_key": "", "anthropic_auth_token": token} for token in "ab"),
                *each("client", *(anthropic.Anthropic(base_url=url, api_key=k) for k in "cd")),
            ],
            [*sampling, *extras, {"betas": ["c"]}],
        ),
        ChatGoogleGenerativeAI: (
            on_google,
            [
                *google,
                *singly(stop=["X"], response_mime_type="application/json", cached_content="c"),
                *singly(presence_penalty=0.5, response_modalities=["TEXT"]),
                *(vertex | {"credentials": Credentials(token)} for token in "ab"),
                vertex | {"credentials": Credentials("a"), "project": "b"},
            ],
            singly(stop=["X"], tools=[TOOL], generation_config={"top_k": 3}, cached_content="d"),
        ),
        GoogleGenerativeAI: (on_google, google[:8], singly(stop=["X"])),
        ChatBedrockConverse: (
            aws,
            [
                *bedrock,
                *singly(guardrail_config=guardrail, additional_model_request_fields={"top_k": 2}),
                *singly(system=["Be brief."], performance_config={"latency": "optimized"}),
                *singly(request_metadata={"a": "b"}),
                *each("default_headers", *HEADERS),
            ],
            [*sampling, {"tools": [TOOL]}],
        ),
        ChatBedrock: (
            aws,
            [*bedrock, *singly(guardrails=guardrail, model_kwargs={"top_k": 2}), *clashing],
            sampling,
        ),
        ChatOllama: (on_ollama, [*ollama, {"logprobs": True}], [*ollama_calls, {"tools": [TOOL]}]),
        OllamaLLM: (on_ollama, ollama, ollama_calls),
    }


KINDS = [
    *(ChatOpenAI, OpenAI, AzureChatOpenAI, AzureOpenAI, ChatAnthropic, ChatGoogleGenerativeAI),
    *(GoogleGenerativeAI, ChatBedrockConverse, ChatBedrock, ChatOllama, OllamaLLM),
]


def text_of(reply):
    return reply if isinstance(reply, str) else reply.text


def variants(kind, url, step=1):
    plain, changes, calls = integrations(url)[kind]
    yield "plain", kind(**plain)
    yield from ((change, kind(**plain | change)) for change in changes[::-step])
    model = kind(**plain)
    yield from ((arguments, model.bind(**arguments)) for arguments in calls[::step])


def plain(kind, provider, **changes):
    return kind(**integrations(provider.url)[kind][0] | changes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_that_changes_the_request_changes_the_key(
    kind, provider, cache, distinct_requests
):
    models = list(variants(kind, provider.url))
    own_answers = [text_of(model.invoke(QUESTION)) for _, model in models]
    assert len(distinct_requests) > 0.7 * len(models)  # some are ignored, or repeat another
    set_llm_cache(SemCache(cache))
    for (change, model), own_answer in zip(models * 2, own_answers * 2, strict=True):
        assert text_of(model.invoke(QUESTION)) == own_answer, change
    assert cache.stats().exact >= len(models) and not cache.stats().bypasses


def ask_some_variants(url, path):
    cache = SemCache(path, timeout=30, audit_rate=0)
    set_llm_cache(cache)
    with cache.core:
        return [text_of(m.invoke(QUESTION)) for kind in KINDS for _, m in variants(kind, url, 9)]


def test_equal_objects_share_entries_across_processes(provider, tmp_path):
    arguments = provider.url, str(tmp_path / "answers.db")
    here = ask_some_variants(*arguments)
    script = "from tests.adapters.test_langchain_identity import ask_some_variants as ask\n"
    script += f"print(ask{arguments})"
    assert python("-c", script, PYTHONPATH=os.pathsep.join(sys.path)).strip() == str(here)


@pytest.mark.parametrize("kind", KINDS)
async def test_sync_async_and_streamed_calls_share_entries(kind, provider, core):
    model = plain(kind, provider)
    texts = [text_of(await model.ainvoke(QUESTION)), text_of(model.invoke(PARAPHRASE))]
    if "Chat" in kind.__name__ and kind is not ChatBedrock:  # the stand-in lacks its stream
        core.clear()
        for _ in range(2):
            texts.append("".join(chunk.text for chunk in cached(model, core).stream(QUESTION)))
        texts.append(model.invoke(QUESTION).text)
    assert texts == [f"Answer number {n}." for n in (1, 1, 2, 2, 2)][: len(texts)]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (ChatOpenAI, {"default_headers": TRACE, "store": True, "max_retries": 9}),
        (AzureChatOpenAI, {"default_headers": TRACE, "timeout": 9}),
        (ChatAnthropic, {"default_headers": TRACE, "max_retries": 9}),
        (ChatGoogleGenerativeAI, {"additional_headers": TRACE, "timeout": 19, "max_retries": 1}),
        (ChatBedrockConverse, {"default_headers": TRACE, "config": Config(read_timeout=9)}),
        (ChatOllama, {"client_kwargs": {"headers": TRACE, "timeout": 9}, "keep_alive": 9}),
    ],
)
def test_tracing_and_transport_do_not_change_the_key(kind, change, provider, core):
    plain(kind, provider).invoke(QUESTION)
    assert plain(kind, provider, **change).invoke(QUESTION).text == "Answer number 1."


def test_a_cookie_that_the_server_set_does_not_change_the_key(provider, core):
    provider.reply_headers = {"Set-Cookie": "route=7; Path=/; HttpOnly"}
    model = plain(ChatOpenAI, provider, http_client=(client := httpx2.Client()))
    assert [model.invoke(QUESTION).text for _ in range(2)] == ["Answer number 1."] * 2
    client.cookies.set("session", "b", domain="127.0.0.1")
    assert model.invoke(QUESTION).text == "Answer number 2."


def test_each_client_counts_only_for_the_calls_that_it_sends(provider, core, do):
    clients = {"http_client": httpx2.Client(headers={"X-Team": "a"})}
    clients["http_async_client"] = httpx2.AsyncClient(headers={"X-Team": "b"})
    model = plain(ChatOpenAI, provider, **clients)
    model.invoke(QUESTION)
    do(model, "invoke", QUESTION)
    assert len(provider.requests) == len({sent.headers["x-team"] for sent in provider.requests})
    assert core.stats().entries == len(provider.requests)


@pytest.mark.parametrize(
    ("kind", "unset", "variable"),
    [
        (ChatOpenAI, {}, "OPENAI_PROJECT_ID"),
        (ChatAnthropic, {"api_key": ""}, "ANTHROPIC_AUTH_TOKEN"),
        (ChatOllama, {}, "OLLAMA_API_KEY"),
    ],
)
def test_what_a_client_takes_from_the_environment_counts(
    kind, unset, variable, provider, core, monkeypatch
):
    texts = []
    for value in "aba":
        monkeypatch.setenv(variable, value)
        texts.append(plain(kind, provider, **unset).invoke(QUESTION).text)
    assert texts == [f"Answer number {n}." for n in (1, 2, 1)]


def jwt(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"


@pytest.mark.parametrize(
    ("kind", "argument"), [(AzureChatOpenAI, "azure_ad_token_provider"), (ChatOpenAI, "api_key")]
)
def test_a_provided_token_counts_by_issuer_and_subject_else_by_value(
    kind, argument, provider, core, do
):
    serial, current = count(), []

    def token():
        who = current[-1]
        return who if isinstance(who, str) else jwt(**who, exp=next(serial))

    model = plain(kind, provider, **{argument: token})
    ann, bob = {"iss": "a", "sub": "ann"}, {"iss": "a", "sub": "bob"}
    texts = []
    for who in (ann, ann, bob, ann | {"iss": "b"}, ann | {"tid": "b"}, "key-1", "key-2", "key-1"):
        current.append(who)
        texts.append(do(model, "invoke", QUESTION).text)
    assert texts == [f"Answer number {n}." for n in (1, 1, 2, 3, 4, 5, 6, 5)]


async def test_an_async_token_provider_is_awaited(provider, core):
    user = ContextVar("user")

    async def token():
        return jwt(iss="a", sub=user.get(), exp=time.time())

    model = plain(AzureChatOpenAI, provider, azure_ad_async_token_provider=token)
    texts = []
    for name in "aba":
        user.set(name)
        texts.append((await model.ainvoke(QUESTION)).text)
    assert texts == [f"Answer number {n}." for n in (1, 2, 1)]


def test_rotating_aws_credentials_count_by_role_and_are_not_fetched_for_a_hit(provider, core):
    fetched = []

    class Role:
        def __init__(self, arn):
            self._role_arn = arn

        def fetch(self):
            fetched.append(self._role_arn)
            expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
            keys = dict.fromkeys(["access_key", "secret_key", "token"], f"key{len(fetched)}")
            return keys | {"expiry_time": expiry}

    def ask(arn):
        session = botocore.session.get_session()
        session._credentials = DeferredRefreshableCredentials(Role(arn).fetch, "assume-role")
        client = session.create_client("bedrock-runtime", "us-east-1", endpoint_url=provider.url)
        return plain(ChatBedrockConverse, provider, client=client).invoke(QUESTION).text

    assert [ask(arn) for arn in "aba"] == [f"Answer number {n}." for n in (1, 2, 1)]
    assert fetched == ["a", "b"]


def test_an_argument_of_none_unsets_the_models_own_value(provider, core):
    model = plain(ChatOpenAI, provider, seed=3)
    assert model.invoke(QUESTION).text != model.invoke(QUESTION, seed=None).text


def test_bedrock_api_keys_count(provider, monkeypatch):
    def endpoint(key):  # the client refuses to send one to a server without TLS
        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", key)
        client = boto3.Session().client("bedrock-runtime", "us-east-1", endpoint_url=provider.url)
        model = plain(ChatBedrockConverse, provider, client=client, bedrock_api_key=None)
        return digest(run(identified(Request(""), model, {})))

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "none")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "none")
    assert endpoint("a") == endpoint("a") != endpoint("b")


@pytest.mark.parametrize(
    ("kind", "options", "released"),
    [
        (ChatOpenAI, {"model": "gpt-4o-mini"}, "21157034"),
        (
            ChatOpenAI,
            {"model": "a", "temperature": 0, "default_headers": {"X-Team": "a"}},
            "62cd6274",
        ),
        (OpenAI, {}, "91960adf"),
        (ChatAnthropic, {"model": "claude-haiku-4-5"}, "2644eeb7"),
    ],
)
def test_common_models_keep_the_keys_of_the_first_release(kind, options, released):
    model = kind(api_key="none", base_url="http://127.0.0.1:1/v1", **options)
    request = run(identified(Request(QUESTION), model, {"stop": None}))
    settings = {name: value for name, value in request.parameters.items() if value is not None}
    assert digest(request.endpoint, settings).startswith(released)


def test_a_temperature_that_the_integration_chose_does_not_ask_for_variety(provider, core):
    for model in ("o1", "gpt-4o"):
        temperature = {} if model == "o1" else {"temperature": 1}
        plain(ChatOpenAI, provider, model=model, **temperature).invoke(QUESTION)
    assert (core.stats().entries, core.stats().bypasses) == (1, 1)
