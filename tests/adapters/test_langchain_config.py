"""What a call's config tells the cache, and what a reply tells the caller."""

import copy
import json
import pickle
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_core.language_models import FakeListChatModel, FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import OllamaLLM
from langchain_openai import AzureChatOpenAI, OpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy
from pydantic import create_model

from langchain_semcache import SemCache, cached, cached_retriever
from semcache_core import SetupError, scope
from stand_ins.embeddings import LocalEmbeddings
from stand_ins.providers import ProviderServer
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ProviderServer() as server:
        yield server


@pytest.fixture(params=["set_llm_cache", "cached"])
def through(request, core):
    return lambda model: cached(model, core) if request.param == "cached" else model


def details(message):
    return message.response_metadata["semcache"]


def graph_of(node, **options):
    graph = StateGraph(MessagesState).add_node("answer", node, **options)
    return graph.add_edge(START, "answer").compile()


def numbered(*numbers):
    return [f"Answer number {n}." for n in numbers]


@pytest.mark.parametrize("place", ["metadata", "configurable"])
@pytest.mark.parametrize("kind", ["model", "chain", "string", "agent", "node"])
def test_the_frameworks_words_name_the_tenant_and_label_the_user(chat, api, core, do, place, kind):
    def node(state):  # its own config must not hide the graph's
        return {"messages": chat().invoke(state["messages"], {place: {"step": 1}})}

    runnable, question = {
        "model": (chat(), QUESTION),
        "chain": (ChatPromptTemplate.from_template("{q}") | chat(), QUESTION),
        "string": (OpenAI(base_url=api.url, api_key="none"), QUESTION),
        "agent": (create_agent(chat()), {"messages": [QUESTION]}),
        "node": (graph_of(node), {"messages": [QUESTION]}),
    }[kind]
    first = [{"tenant_id": "a", "user_id": "ann"}, {"tenant_id": "b", "user": "bob"}]
    do(runnable, "batch", [question] * 2, [{place: names} for names in first])
    for names in ({"tenant": "a", "user_id": "cy"}, {"tenant_id": "b", "user_id": None}):
        do(runnable, "invoke", question, {place: names})
    assert (core.stats().exact, core.stats().entries) == (2, 2)
    assert core.invalidate(tenant="a", user="ann") == core.invalidate(tenant="b", user="bob") == 1


async def test_a_streams_tenant_may_come_from_configurable(chat, cache):
    model, configs = cached(chat(), cache), [{"configurable": {"tenant_id": t}} for t in "abcd"]
    list(model.stream(QUESTION, configs[0]))
    assert [c async for c in (model | StrOutputParser()).astream(QUESTION, configs[1])]
    assert model.stream_events(QUESTION, configs[2], version="v3").output.text
    assert [e async for e in model.astream_events(QUESTION, configs[3], version="v2")]
    assert [cache.invalidate(tenant=tenant) for tenant in "abcd"] == [1] * 4


def test_a_graphs_context_names_the_tenant_too(chat, core):
    @dataclass
    class Context:
        tenant_id: str

    agent = create_agent(chat(), context_schema=Context)
    states = [agent.invoke({"messages": [QUESTION]}, context=Context(name)) for name in "aba"]
    assert [state["messages"][-1].text for state in states] == numbered(1, 2, 1)


def test_a_required_user_partitions(install, chat):
    install(require=["user"])
    replies = [chat().invoke(QUESTION, {"configurable": {"user_id": name}}) for name in "aba"]
    assert [reply.text for reply in replies] == numbered(1, 2, 1)


def test_two_tenants_in_one_call_bypass(chat, core):
    calls = [
        (chat(), {"metadata": {"tenant": "a"}, "configurable": {"tenant_id": "b"}}),
        (chat(), {"metadata": {"tenant": "a", "tenant_id": "b"}}),
        (chat(metadata={"tenant": "a"}), {"metadata": {"tenant": "b"}}),
    ]
    assert {details(model.invoke(QUESTION, config))["outcome"] for model, config in calls} == {
        "bypass"
    }


def test_options_come_with_one_call(chat, through, do):
    def ask(**options):
        return do(through(chat()), "invoke", QUESTION, {"metadata": {"semcache": options}}).text

    assert [ask(), ask(skip=True), ask(), ask(refresh=True), ask()] == numbered(1, 2, 1, 3, 3)


def test_published_answers_serve_only_the_model_that_is_bound_to_them(chat, core, through):
    core.publish(QUESTION, "Approved.")
    messages, bound = [("system", "Be brief."), ("human", QUESTION)], {"published": True}
    model = through(chat())
    skip = {"metadata": {"semcache": {"skip": True}}}
    for answering in (
        model.with_config(metadata={"semcache": bound}),
        through(chat(metadata={"semcache": bound})),
    ):
        state = create_agent(answering, system_prompt="Be brief.").invoke({"messages": [QUESTION]})
        assert answering.invoke(messages).text == state["messages"][-1].text == "Approved."
        assert details(answering.invoke(messages, skip))["outcome"] == "bypass"
    assert details(model.invoke(messages))["outcome"] == "miss"


def test_a_parsers_error_leaves_a_published_answer(chat, core, through):
    core.publish(QUESTION, "Approved.")
    with pytest.raises(ValueError, match="Invalid json"):
        (through(chat()) | JsonOutputParser()).invoke(QUESTION)
    assert chat().invoke(QUESTION).text == "Approved."


def reject_the_first(message):
    if message.text == "Answer number 1.":
        raise ValueError("not what the next step needs")
    return message


@pytest.mark.parametrize("kind", ["invoke", "batch", "graph"])
def test_a_retry_asks_the_model_and_replaces_the_entry(chat, api, through, do, kind):
    chain = through(chat()) | reject_the_first
    retrying = chain.with_retry(wait_exponential_jitter=False)
    if kind == "graph":
        policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
        graph = graph_of(lambda s: {"messages": chain.invoke(s["messages"])}, retry_policy=policy)
        do(graph, "invoke", {"messages": [QUESTION]})
    else:
        do(retrying, kind, QUESTION if kind == "invoke" else [QUESTION])
    assert (chat().invoke(QUESTION).text, len(api.requests)) == ("Answer number 2.", 2)


@pytest.mark.parametrize(("last", "entries"), [("content_filter", 0), ("stop", 1)])
def test_a_streams_last_finish_reason_counts(provider, core, through, do, last, entries):
    late = {"id": "a", "choices": [{"index": 0, "delta": {}, "finish_reason": last}]}
    provider.edit = lambda events: [*events[:-1], f"data: {json.dumps(late)}\n\n".encode()]
    azure = {"azure_endpoint": provider.url, "api_version": "1", "api_key": "none"}
    do(through(AzureChatOpenAI(**azure, streaming=True)), "invoke", QUESTION)
    assert core.stats().entries == entries


def test_a_wrapped_model_obeys_cache_false(chat, core):
    model = cached(chat(), core)
    off = model.model_copy(update={"cache": False})
    texts = [m.invoke(QUESTION).text for m in (model, off, off.bind_tools([]), model)]
    model.cache = False
    assert [*texts, next(c.text for c in model.stream(QUESTION) if c.text)] == [
        *numbered(1, 2, 3, 1),
        "Ans",
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_shares_the_cache(duplicate):
    cache = SemCache(timeout=30)
    bare = FakeListChatModel(responses=["One.", "Two."])
    for model in (bare.model_copy(update={"cache": cache}), cached(bare, cache)):
        model.invoke(QUESTION)
        assert details(duplicate(model).invoke(QUESTION))["hit"]


def test_every_reply_says_what_the_cache_did(chat, core, through, do):
    replies = [do(through(chat()), "invoke", q) for q in (QUESTION, TRAP, PARAPHRASE)]
    replies.append(do(through(chat(temperature=1.5)), "invoke", QUESTION))
    stored, trap, hit, bypass = map(details, replies)
    assert [d["outcome"] for d in map(details, replies)] == ["miss", "miss", "semantic", "bypass"]
    assert stored["entry_id"] == hit["entry_id"] != trap["entry_id"] and not bypass["entry_id"]
    assert "temperature" in bypass["reason"] and "enable" not in repr(replies[1:3])


def test_a_streams_chunks_add_up_to_one_set_of_details(chat, cache):
    wholes = []
    for _ in range(2):
        first, *rest = cached(chat(), cache).stream(QUESTION)
        wholes.append(details(sum(rest, first)))
    assert [whole["outcome"] for whole in wholes] == ["miss", "exact"]
    assert wholes[0]["entry_id"] == wholes[1]["entry_id"] is not None


def test_a_hit_carries_nothing_that_the_provider_echoed_of_the_first_asker(chat, provider, core):
    responses = chat(use_responses_api=True)
    assert "ann" in repr(responses.invoke(QUESTION, user="ann").response_metadata)
    hit = responses.invoke(PARAPHRASE, user="bob")
    assert details(hit)["hit"] and "'ann'" not in repr(hit)

    provider.edit = lambda lines: [line.replace(b"{", b'{"context": [7], ', 1) for line in lines]
    llm = OllamaLLM(model="llama", base_url=provider.url)
    infos = [llm.generate([q]).generations[0][0].generation_info for q in (QUESTION, PARAPHRASE)]
    assert [(i["semcache"]["hit"], i.get("context")) for i in infos] == [(False, [7]), (True, None)]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": QUESTION, "signature": "s"}, "Yes."]},
        {"content": [{"type": "reasoning", "id": "rs_1", "reasoning": QUESTION}, "Yes."]},
        {"content": "Yes.", "additional_kwargs": {"reasoning_content": QUESTION}},
    ],
)
def test_reasoning_is_replayed_only_for_the_wording_that_it_was_about(core, fields):
    model = FakeMessagesListChatModel(responses=[AIMessage(**fields), AIMessage("Not cached.")])
    replies = [model.invoke(question) for question in (QUESTION, QUESTION, PARAPHRASE)]
    assert [(r.text, QUESTION in repr(r)) for r in replies] == [
        ("Yes.", True),
        ("Yes.", True),
        ("Yes.", False),
    ]


async def test_a_retrievers_events_carry_no_other_askers_wording(cache):
    pages = InMemoryVectorStore.from_texts(["Open Security.", "Lima."], LocalEmbeddings())
    retriever = cached_retriever(pages.as_retriever(), cache)
    config = {"configurable": {"tenant_id": "a", "user_id": "ann"}}
    await retriever.ainvoke(QUESTION, config)
    events = [event async for event in retriever.astream_events(PARAPHRASE, config, version="v2")]
    assert "Open Security." in repr(events) and QUESTION not in repr(events)


def test_redacted_reasoning_is_stored_and_comes_back_as_bytes(provider, install, on_file):
    def redact(reply):
        reasoning = {"reasoningContent": {"redactedContent": "AP8="}}
        reply["output"]["message"]["content"].insert(0, reasoning)
        return reply

    install(**on_file)
    provider.edit = redact
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    model = ChatBedrockConverse(
        model="anthropic.claude", region_name="us-east-1", endpoint_url=provider.url, **keys
    )
    miss, *hits = (model.invoke(question) for question in (QUESTION, QUESTION, PARAPHRASE))
    assert repr(b"\x00\xff") in repr(miss.content) and len(provider.requests) == 1
    assert [hit.content for hit in hits] == [miss.content] * 2


def test_a_cache_write_that_is_split_by_lifetime_is_charged(provider, make):
    def cost_saved(**usage):
        events = []
        prices = {"claude": {"input": 3, "output": 15, "cached_input": 0.3, "cache_write": 3.75}}
        cache = make(prices=prices, on_event=events.append)
        provider.edit = lambda reply: reply | {"usage": reply["usage"] | usage}
        model = ChatAnthropic(model="claude", api_key="none", base_url=provider.url)
        cached(model, cache, prefix_cache=True).invoke([("system", "Be brief."), QUESTION])
        return events[0].cost_saved

    whole = {"cache_creation_input_tokens": 2000}
    split = {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 0}
    assert cost_saved(**whole, cache_creation=split) == cost_saved(**whole) < 0


@pytest.mark.parametrize(
    "bind",
    [
        lambda model: model,
        lambda model: model.bind(stop=["X"]).with_config(metadata={"plan": "pro"}).with_retry(),
        lambda model: model.bind_tools([create_model("Search", query=str)]),
        lambda model: model.with_structured_output(create_model("Out", a=int), include_raw=True),
    ],
)
def test_explain_says_what_a_models_call_would_do_without_making_it(chat, api, core, through, bind):
    api.respond = lambda body: '{"a": 1}'
    cache, model, config = SemCache(core), bind(through(chat())), {"metadata": {"tenant": "a"}}
    model.invoke([("system", "Be brief."), ("human", QUESTION)], config)
    hit, trap = (
        cache.explain(model, [("system", "Be brief."), ("human", question)], config)
        for question in (PARAPHRASE, TRAP)
    )
    assert (hit.outcome, hit.matched, trap.outcome) == ("semantic", QUESTION, "miss")
    assert (cache.stats().requests, len(api.requests), cache.invalidate(tenant="a")) == (1, 1, 1)


def test_explain_takes_a_string_llm_or_a_question_but_no_chain(chat, api, core):
    cache, llm = SemCache(core), OpenAI(base_url=api.url, api_key="none")
    with scope(tenant="a"):
        llm.invoke(QUESTION)
        core.store(OTHER, "Lima.")
        assert cache.explain(llm, QUESTION).hit and cache.explain(OTHER).hit
        assert cache.explain(QUESTION, model=llm).hit
    with pytest.raises(SetupError, match="not a chain"):
        cache.explain(RunnableLambda(str) | chat(), QUESTION)
