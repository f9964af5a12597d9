"""Each setting of a wrapped client, in turn: what changes the request changes the key."""

import asyncio
import base64
import json
import os
import sys
from contextvars import ContextVar
from itertools import count

import httpx
import httpx2
import pytest
from openai import AsyncAzureOpenAI, AsyncOpenAI, AzureOpenAI, OpenAI

from semcache_core import SemanticCache
from semcache_core.openai import wrap
from stand_ins.providers import ProviderServer
from tests.helpers import QUESTION, python

HEADERS = [{"X-Route": "b"}, {"Cookie": "session=b"}, {"Accept-Language": "de"}]
CALLS = [
    *({"extra_headers": headers} for headers in HEADERS),
    *({name: {"a": "1"}} for name in ("extra_query", "extra_body", "metadata")),
    *({name: 0.5} for name in ("temperature", "top_p")),
    {"model": "other"},
    {"service_tier": "flex"},
    {"tool_choice": "none"},
]
team = ContextVar("team", default="a")


@pytest.fixture
def provider():
    with ProviderServer() as server:
        yield server


def plain(kind, url, **changes):
    azure = {"azure_endpoint": url, "api_version": "1"}
    address = azure if "Azure" in kind.__name__ else {"base_url": url}
    return kind(**address | {"api_key": "none"} | changes)


def ask(client, **options):
    arguments = {"model": "m", "messages": [{"role": "user", "content": QUESTION}]} | options
    reply = client.chat.completions.create(**arguments)
    return (asyncio.run(reply) if asyncio.iscoroutine(reply) else reply).choices[0].message.content


def add_team(request):
    request.headers["X-Team"] = team.get()
    return request


class Signing(httpx2.HTTPTransport):
    def __init__(self, token):
        super().__init__()
        self.token = token

    def handle_request(self, request):
        request.headers["X-Token"] = self.token
        return super().handle_request(request)


def answers_to_every_variant(url, prepare):
    http = [{"cookies": {"session": "c"}}, {"params": {"team": "b"}}, {"headers": {"X-Team": "c"}}]
    http += [{"auth": ("a", "1")}, {"auth": ("b", "1")}, {"event_hooks": {"request": [add_team]}}]
    http += [{"transport": Signing(token)} for token in "ab"]
    shared = [{}, {"api_key": "other"}, {"api_key": lambda: "provided"}, {"organization": "b"}]
    shared += [{"project": "b"}, {"default_query": {"team": "c"}}]
    shared += [{"default_headers": headers | {"X-On": "client"}} for headers in HEADERS]
    shared += [{"http_client": httpx2.Client(**options)} for options in http]
    shared += [{"http_client": httpx.Client(headers={"X-Team": "d"})}]
    azure = [{"azure_deployment": "b"}, {"api_version": "2"}, {"azure_endpoint": f"{url}/b"}]
    azure += [{"api_key": None, "azure_ad_token": token} for token in "ab"]
    azure += [{"api_key": None, "azure_ad_token_provider": lambda t=t: t} for t in "cd"]
    texts = []
    for kind, own in [(OpenAI, [{"base_url": f"{url}/b"}]), (AzureOpenAI, azure)]:
        texts += [ask(prepare(plain(kind, url, **changes))) for changes in shared + own]
        client = prepare(plain(kind, url))
        texts += [ask(client, **options) for options in CALLS]
        texts += [
            client.responses.create(**{"model": "m", "input": QUESTION} | options).output_text
            for options in [{}, {"instructions": "Be brief."}, *CALLS]
        ]
    return texts


def through_the_cache(url, path):
    with SemanticCache(path, timeout=30, audit_rate=0) as cache:
        return answers_to_every_variant(url, lambda client: wrap(client, cache))


def test_every_setting_has_its_own_entry_which_another_process_finds(provider, tmp_path):
    arguments = provider.url, str(tmp_path / "answers.db")
    texts = through_the_cache(*arguments)
    assert len(set(texts)) == len(texts) == len(provider.requests)
    script = (
        f"from tests.adapters.test_openai_identity import *\nprint(through_the_cache{arguments})"
    )
    assert python("-c", script, PYTHONPATH=os.pathsep.join(sys.path)).strip() == str(texts)
    answers_to_every_variant(provider.url, lambda client: client)
    assert provider.requests[: len(texts)] == provider.requests[len(texts) :]


@pytest.mark.parametrize("kinds", [(OpenAI, AsyncOpenAI), (AzureOpenAI, AsyncAzureOpenAI)])
def test_tracing_transport_and_labels_are_not_identity(provider, cache, kinds):
    trace = {"traceparent": "00-1-2-01", "X-Request-Id": "7", "Cache-Control": "private"}
    labels = {"user": "a", "safety_identifier": "b", "store": True, "prompt_cache_key": "c"}
    ask(wrap(plain(kinds[0], provider.url), cache))
    other = wrap(plain(kinds[1], provider.url, timeout=9, default_headers=trace), cache)
    assert ask(other, **labels) == "Answer number 1."


@pytest.mark.parametrize("options", [{"auth": add_team}, {"event_hooks": {"request": [add_team]}}])
def test_a_header_that_is_added_as_the_request_is_sent_counts(provider, cache, options):
    client = wrap(plain(OpenAI, provider.url, http_client=httpx2.Client(**options)), cache)
    texts = []
    for name in "bcba":
        team.set(name)
        texts.append(ask(client))
    assert texts == [f"Answer number {n}." for n in (1, 2, 1, 3)]


@pytest.mark.parametrize("library", [httpx2, httpx])
def test_the_servers_cookies_are_not_identity_and_the_callers_are(provider, cache, library):
    numbers = count()
    provider.respond = lambda _: (
        provider.reply_headers.update({"Set-Cookie": f"route={next(numbers)}; Path=/; HttpOnly"})
        or f"Answer number {len(provider.requests)}."
    )
    client = wrap(plain(OpenAI, provider.url, http_client=(http := library.Client())), cache)
    texts = [ask(client), ask(client, seed=1), ask(client)]
    assert provider.requests[1].headers["cookie"] == "route=0"
    http.cookies.set("session", "b")
    texts += [ask(client), ask(client)]
    assert texts == [f"Answer number {n}." for n in (1, 2, 1, 3, 3)]


def token_for(subject, numbers=count()):  # noqa: B008
    claims = json.dumps({"iss": "login", "sub": subject, "jti": next(numbers)})
    return f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().strip('=')}.x"


@pytest.mark.parametrize("kind", [OpenAI, AsyncOpenAI, AzureOpenAI, AsyncAzureOpenAI])
def test_only_a_providers_token_counts_by_its_subject(provider, cache, kind):
    def client_of(subject):
        async def later():
            return token_for(subject)

        provide = later if "Async" in kind.__name__ else lambda: token_for(subject)
        name = "azure_ad_token_provider" if "Azure" in kind.__name__ else "api_key"
        client = wrap(plain(kind, provider.url, **{"api_key": None, name: provide}), cache)
        return client.with_options(timeout=9)

    texts = [ask(client_of(subject)) for subject in "aba"]
    texts.append(ask(client_of("b"), extra_headers={"Authorization": f"Bearer {token_for('a')}"}))
    assert texts == [f"Answer number {n}." for n in (1, 2, 1, 3)]
