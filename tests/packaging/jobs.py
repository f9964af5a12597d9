"""The main job of each extra. It runs in a fresh environment: `python jobs.py API STORE JOB...`."""

import sys

from semcache_core import SemanticCache, scope

QUESTION, PARAPHRASE = "How do I export a report?", "How can I export a report?"


def bare(cache):
    cache.get_or_call(QUESTION, lambda: "Use File > Export.")
    assert cache.lookup(PARAPHRASE).outcome == "semantic"
    cache.get_or_call("How do I print a report?", lambda: "Press Print.")
    assert not cache.lookup("How do I import a report?").hit
    cache.flush()
    assert cache.stats().learning[0].estimate.labels == 1


def langchain(cache):
    from langchain_core.globals import set_llm_cache
    from langchain_core.language_models import FakeListChatModel

    from langchain_semcache import SemCache

    set_llm_cache(SemCache(cache))
    model = FakeListChatModel(responses=["One.", "Two."])
    assert [model.invoke(question).text for question in (QUESTION, PARAPHRASE)] == ["One."] * 2


def llamaindex(cache):
    from llama_index.core.llms import MockLLM

    from llamaindex_semcache import CachedLLM

    llm = CachedLLM(MockLLM(), cache)  # it echoes its prompt
    assert [llm.complete(question).text for question in (QUESTION, PARAPHRASE)] == [QUESTION] * 2


def openai(cache):
    from openai import OpenAI

    from semcache_core.openai import wrap

    create = wrap(OpenAI(base_url=api, api_key="none"), cache).responses.create
    assert len({create(model="m", input=text).output_text for text in (QUESTION, PARAPHRASE)}) == 1


def otel(cache):
    from semcache_core.otel import OpenTelemetry

    events = []
    SemanticCache(on_event=events.append).lookup(QUESTION)
    OpenTelemetry()(*events)


def report(cache):
    bare(cache)
    assert "data:image/png" in cache.report().html()


if __name__ == "__main__":
    _, api, store, *jobs = sys.argv
    for job in jobs:
        cache = SemanticCache(store, error_budget=0.01, audit_rate=0, timeout=30)
        with cache, scope(job=job):
            cache.clear()
            globals()[job](cache)
