"""Each setting of each integration, in turn: what changes the request changes the key."""

import os
import sys
from itertools import islice

import boto3
import httpx2
import ollama
import openai
import pytest
from google.genai.types import GenerateContentConfig, GoogleSearch, Tool
from google.oauth2.credentials import Credentials
from llama_index.core.llms import ChatMessage, CompletionResponse, CustomLLM, LLMMetadata
from llama_index.llms.anthropic import Anthropic
from llama_index.llms.azure_openai import AzureOpenAI
from llama_index.llms.bedrock_converse import BedrockConverse
from llama_index.llms.google_genai import GoogleGenAI
from llama_index.llms.ollama import Ollama
from llama_index.llms.openai import OpenAI, OpenAIResponses
from pydantic import PrivateAttr

from llamaindex_semcache import CachedLLM
from semcache_core import SemanticCache
from stand_ins.providers import ProviderServer
from tests.adapters.test_openai_identity import HEADERS, token_for
from tests.helpers import PARAPHRASE, QUESTION, python

CLAUDE = "anthropic.claude-3-haiku-20240307-v1:0"
KINDS = [OpenAI, OpenAIResponses, AzureOpenAI, Anthropic, GoogleGenAI, BedrockConverse, Ollama]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def mend(monkeypatch):
    """Two integrations lag their SDKs in ways that have nothing to do with us."""
    monkeypatch.setattr("llama_index.llms.anthropic.utils.MessageParam", dict)
    credentials = AzureOpenAI._get_credential_kwargs
    monkeypatch.setattr(
        AzureOpenAI,
        "_get_credential_kwargs",
        lambda llm, **kw: credentials(llm, **kw) | ({"api_key": None} if llm.use_azure_ad else {}),
    )


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    mend(monkeypatch)
    with ProviderServer() as server:
        yield server


def each(name, *values):
    return [{name: value} for value in values]


def singly(**settings):
    return [{name: value} for name, value in settings.items()]


def tool(name):
    return {"name": name, "description": name, "input_schema": {"type": "object"}}


def plain(kind, url, **changes):
    aws = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "us-east-1"}
    on_openai = {"model": "gpt-4o-mini", "api_base": url, "api_key": "none"}
    arguments = {
        OpenAI: on_openai,
        OpenAIResponses: on_openai,
        AzureOpenAI: {"engine": "a", "azure_endpoint": url, "api_version": "1", "api_key": "none"},
        # The SDK has dropped `temperature`, which the integration sends to older models.
        Anthropic: {"model": "claude-opus-4-7", "base_url": url, "api_key": "none"},
        GoogleGenAI: {
            "model": "gemini-2.5-flash",
            "api_key": "a",
            "http_options": {"base_url": url},
        },
        BedrockConverse: aws | {"model": CLAUDE, "endpoint_url": url},
        Ollama: {"model": "llama", "base_url": url},
    }
    return kind(**arguments[kind] | changes)


def changes_and_calls(kind, url):
    """Changes to the constructor's arguments, and the arguments of one call."""
    other = f"{url}/other"
    http = singly(cookies={"session": "b"}, params={"team": "b"}, headers={"X-Team": "c"})
    on_openai = [
        *singly(temperature=0.2, api_key="other", additional_kwargs={"top_p": 0.5}),
        *each("default_headers", *HEADERS),
        *each("http_client", *(httpx2.Client(**o) for o in [*http, {"auth": ("a", "1")}])),
    ]
    clients = singly(project="b", default_headers={"X-Team": "d"}, default_query={"a": 1})
    clients = each(
        "openai_client", *(openai.OpenAI(base_url=url, api_key="k", **o) for o in clients)
    )
    extras = [*each("extra_headers", *HEADERS), *singly(extra_query={"a": 1}, extra_body={"a": 1})]
    chat = singly(max_tokens=7, logprobs=True, modalities=["text"])
    if kind is OpenAI:
        models = [{"model": "o3", "reasoning_effort": effort} for effort in ("low", "high")]
        changes = [*on_openai, *chat, *clients, *models, *singly(model="gpt-4o", api_base=other)]
        return changes, [*extras, *singly(temperature=0.3, seed=1, max_tokens=9, model="gpt-4.1")]
    if kind is OpenAIResponses:
        own = singly(max_output_tokens=7, instructions="Be brief.", truncation="auto", top_p=0.4)
        own += singly(call_metadata={"a": "b"}, include=["reasoning.encrypted_content"])
        return [*on_openai, *clients, *own, *singly(model="gpt-4o", api_base=other)], extras
    if kind is AzureOpenAI:
        signed_in = {"api_key": None, "use_azure_ad": True}
        tokens = [signed_in | {"azure_ad_token_provider": lambda t=t: t} for t in "ab"]
        own = singly(engine="b", azure_deployment="c", api_version="2", azure_endpoint=other)
        return [*on_openai, *chat, *tokens, *own], extras
    if kind is Anthropic:
        own = singly(api_key="other", base_url=other, max_tokens=7, thinking_dict=THINKING)
        own += singly(additional_kwargs={"stop_sequences": ["X"]})
        own += [*each("default_headers", *HEADERS), *each("tools", [tool("a")], [tool("b")])]
        return own, [*extras, *singly(max_tokens=9, tools=[tool("c")])]
    if kind is GoogleGenAI:
        configs = singly(top_k=2, top_p=0.5, system_instruction="Be brief.", stop_sequences=["X"])
        http = [{"base_url": other}, {"api_version": "v1"}, *each("headers", *HEADERS)]
        vertex = [("a", "a"), ("a", "b"), ("b", "a")]
        return [
            *singly(model="gemini-2.5-pro", api_key="b", temperature=0.2, max_tokens=7),
            *singly(cached_content="c"),
            *each("generation_config", *(GenerateContentConfig(**c) for c in configs)),
            *each("http_options", *({"base_url": url} | options for options in http)),
            *(
                {"vertexai_config": {"project": p, "location": "eu", "credentials": Credentials(t)}}
                for p, t in vertex
            ),
        ], each("generation_config", {"top_k": 3}, {"seed": 1})
    if kind is BedrockConverse:
        keys = {"endpoint_url": url, "aws_secret_access_key": "none"}
        clients = [
            boto3.client("bedrock-runtime", "us-east-1", aws_access_key_id=k, **keys) for k in "ab"
        ]
        return [
            *singly(model="amazon.nova-pro-v1:0", endpoint_url=other, temperature=0.2),
            *singly(aws_access_key_id="other", aws_session_token="b", max_tokens=7),
            *singly(system_prompt="Be brief.", application_inference_profile_arn="arn"),
            {"guardrail_identifier": "g", "guardrail_version": "1"},
            {"additional_kwargs": {"additionalModelRequestFields": {"top_k": 2}}},
            *each("client", *clients),
        ], singly(temperature=0.3, max_tokens=9)
    return [
        *singly(model="other", base_url=other, context_window=99, json_mode=True, thinking=True),
        *singly(temperature=0.2, additional_kwargs={"seed": 1}),
        *each("headers", *HEADERS),
        *each("client", ollama.Client(f"{url}/third"), ollama.Client(url, headers={"X-Team": "b"})),
    ], singly(format={"type": "object"}, think="low", temperature=0.3)


def variants(kind, url):
    changes, calls = changes_and_calls(kind, url)
    llms = [(change, plain(kind, url, **change)) for change in [{}, *changes]]
    yield from ((change, llm, {}) for change, llm in llms)
    yield from ((arguments, llms[0][1], arguments) for arguments in calls)
    # A call's argument does not always replace the constructor's.
    yield from ((c, llm, a) for c, llm in llms for a in calls if c and a.keys() == c.keys())


def ask(llm, question=QUESTION, **arguments):
    return llm.chat([ChatMessage(content=question)], **arguments).message.content


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("distinct_requests")
def test_a_setting_that_changes_the_request_changes_the_key(kind, provider, cache):
    own_answers = [ask(llm, **arguments) for _, llm, arguments in variants(kind, provider.url)]
    assert len(set(own_answers)) > 0.7 * len(own_answers)  # some arguments are ignored
    cases = list(zip(variants(kind, provider.url), own_answers, strict=True))
    for again in (False, True):
        for (change, llm, arguments), own in cases:
            reply = CachedLLM(llm, cache).chat([ChatMessage(content=QUESTION)], **arguments)
            assert reply.message.content == own, change
            assert reply.additional_kwargs["semcache"]["hit"] or not again, change


def ask_every_variant(url, path):
    with SemanticCache(path, timeout=30, audit_rate=0) as cache:
        llms = (variant for kind in KINDS for variant in islice(variants(kind, url), 0, None, 3))
        return [ask(CachedLLM(llm, cache), **arguments) for _, llm, arguments in llms]


def test_equal_objects_share_entries_across_processes(provider, tmp_path):
    arguments = provider.url, str(tmp_path / "answers.db")
    here = ask_every_variant(*arguments)
    script = "from tests.adapters.test_llamaindex_identity import *\n"
    script += f"mend(pytest.MonkeyPatch())\nprint(ask_every_variant{arguments})"
    assert python("-c", script, PYTHONPATH=os.pathsep.join(sys.path)).strip() == str(here)


@pytest.mark.parametrize("kind", KINDS)
def test_sync_async_and_streamed_calls_share_entries(kind, provider, cache, do):
    provider.respond = lambda sent: "In settings."
    llm = CachedLLM(plain(kind, provider.url), cache)
    chunks = list(llm.stream_chat([ChatMessage(content=QUESTION)]))
    assert chunks[0].additional_kwargs["semcache"]["stored"]
    hit = do(llm, "chat", [ChatMessage(content=PARAPHRASE)])
    assert (hit.message.content, hit.additional_kwargs["semcache"]["hit"]) == ("In settings.", True)
    assert cache.stats().saved["semantic"].tokens == 30 or kind in (OpenAI, AzureOpenAI)


@pytest.mark.parametrize("reuse_client", [True, False])
def test_a_rotating_token_counts_by_its_subject(provider, cache, reuse_client):
    def llm_of(subject):
        options = {"api_key": None, "use_azure_ad": True, "reuse_client": reuse_client}
        options["azure_ad_token_provider"] = lambda: token_for(subject)
        return CachedLLM(plain(AzureOpenAI, provider.url, **options), cache)

    first = llm_of("a")
    texts = list(map(ask, [first, first, llm_of("b"), llm_of("a")]))
    assert texts == [f"Answer number {n}." for n in (1, 1, 2, 1)]


def test_what_a_client_takes_from_the_environment_counts(provider, cache, monkeypatch):
    texts = []
    for value in "aba":
        monkeypatch.setenv("OPENAI_PROJECT_ID", value)
        texts.append(ask(CachedLLM(plain(OpenAI, provider.url), cache)))
    assert texts == [f"Answer number {n}." for n in (1, 2, 1)]


@pytest.mark.parametrize(
    ("kind", "changes", "arguments", "cached"),
    [
        (OpenAI, {"model": "o4-mini"}, {}, True),
        (OpenAIResponses, {"model": "gpt-5"}, {}, True),
        (AzureOpenAI, {"model": "o3"}, {}, True),
        (Anthropic, {"thinking_dict": THINKING}, {}, True),
        (OpenAI, {"model": "gpt-5"}, {"temperature": 1}, False),
        (OpenAI, {"temperature": 1}, {}, False),
        (GoogleGenAI, {"generation_config": GenerateContentConfig(temperature=1)}, {}, False),
        (GoogleGenAI, {"built_in_tool": Tool(google_search=GoogleSearch())}, {}, False),
        (Anthropic, {"tools": [{"type": "web_search_1"}]}, {"tools": [tool("a")]}, False),
    ],
)
def test_the_policy_sees_what_the_user_set(kind, changes, arguments, cached, provider, cache):
    llm = CachedLLM(plain(kind, provider.url, **changes), cache)
    assert (ask(llm, **arguments) == ask(llm, **arguments)) == cached


def test_an_applications_private_and_numeric_settings_count(cache):
    class Own(CustomLLM):
        level: int = 0
        _team: str = PrivateAttr("")
        metadata = property(lambda self: LLMMetadata(model_name="own"))

        def complete(self, prompt, formatted=False, **kwargs):
            return CompletionResponse(text=f"Level {self.level} of team {self._team}.")

        stream_complete = complete

    for level, team in [(0, "a"), (0, "b"), (1, "a"), (0, "a")]:
        llm = Own(level=level)
        llm._team = team
        assert CachedLLM(llm, cache).complete(QUESTION).text == f"Level {level} of team {team}."
    assert cache.stats().exact == 1
    first = CachedLLM(Own(), cache).chat([ChatMessage(content=QUESTION)])
    second = CachedLLM(Own(messages_to_prompt=lambda messages: "In German, please."), cache)
    assert first.additional_kwargs["semcache"]["stored"]
    assert not second.chat([ChatMessage(content=QUESTION)]).additional_kwargs["semcache"]["hit"]
