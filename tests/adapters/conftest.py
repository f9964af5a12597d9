import pytest
from langchain_core.globals import set_llm_cache
from langchain_openai import ChatOpenAI

from langchain_semcache import SemCache
from semcache_core.adapters import lasting_headers


@pytest.fixture
def install(make):
    def install(**options):
        set_llm_cache(SemCache(core := make(**{"flight_timeout": 3600, **options})))
        return core

    return install


@pytest.fixture
def core(install):
    return install()


@pytest.fixture
def distinct_requests(provider):
    """Lists them, and has the provider give each its own answer, so that sharing shows."""
    seen = []

    def respond(sent):
        if (request := (sent.path, lasting_headers(sent.headers), sent.body)) not in seen:
            seen.append(request)
        return f"Answer number {seen.index(request)}."

    provider.respond = respond
    return seen


@pytest.fixture
def chat(api):
    def chat(**options):
        settings = {
            "model": "gpt-4o-mini",
            "base_url": api.url,
            "api_key": "none",
            "max_retries": 0,
        }
        return ChatOpenAI(**settings | options)

    return chat
