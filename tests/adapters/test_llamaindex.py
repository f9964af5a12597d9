import pytest
from llama_index.core import PromptTemplate, Settings
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
    SimpleChatEngine,
)
from llama_index.core.llms import ChatMessage, CompletionResponse, CustomLLM, LLMMetadata, MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.llms.openai import OpenAIResponses
from pydantic import BaseModel, ValidationError

from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core import SetupError, scope
from stand_ins.wire import Answer
from tests.adapters.doors import OneNode, llama
from tests.helpers import OTHER, PARAPHRASE, QUESTION

PROMPT = PromptTemplate("Use this.\nContext: {context_str}\nQuery: {query_str}\nAnswer: ")


class Steps(BaseModel):
    """The steps to take."""

    menu: list[str]


def structured(body):
    return (
        Answer(None, "tool_calls", [("Steps", {"menu": ["A"]})])
        if "tools" in body
        else '{"menu": ["A"]}'
    )


CALLS = {
    "chat": lambda llm, q: llm.chat([ChatMessage(content=q)], seed=1).message.content,
    "complete": lambda llm, q: llm.complete(q).text,
    "stream_complete": lambda llm, q: "".join(r.delta for r in llm.stream_complete(q)),
    "predict": lambda llm, q: llm.predict(PROMPT, context_str="Text.", query_str=q),
    "stream": lambda llm, q: "".join(
        llm.stream(PROMPT.partial_format(query_str=q), context_str="Text.")
    ),
    "structured": lambda llm, q: llm.structured_predict(
        Steps, PROMPT, context_str="Text.", query_str=q
    ),
    "stream_structured": lambda llm, q: (
        [*llm.stream_structured_predict(Steps, PromptTemplate(q))][-1].menu
    ),
    "as_structured": lambda llm, q: llm.as_structured_llm(Steps).complete(q).raw,
}


@pytest.mark.parametrize("model", ["gpt-4o-mini", "gpt-3.5-turbo"])  # with and without JSON schemas
@pytest.mark.parametrize("name", CALLS)
def test_a_miss_sends_the_same_request_and_a_hit_gives_the_same_result(cache, api, name, model):
    api.respond = structured
    inner = llama(api, model=model, system_prompt="Be brief.", max_tokens=50)
    asked = [
        (inner, QUESTION),
        *((CachedLLM(inner, cache), q) for q in (QUESTION, QUESTION, PARAPHRASE)),
    ]
    results = [CALLS[name](llm, question) for llm, question in asked]
    assert results == [results[0]] * 4
    assert api.requests == [api.requests[0]] * 2


async def test_the_async_forms(cache, api):
    api.respond = structured
    llm = CachedLLM(llama(api), cache)
    for question in (QUESTION, PARAPHRASE):
        values = {"context_str": "Text.", "query_str": question}
        text = await llm.apredict(PROMPT, **values)
        assert "".join([token async for token in await llm.astream(PROMPT, **values)]) == text
        assert (await llm.acomplete(question)).text == text
        assert await llm.astructured_predict(Steps, PROMPT, **values) == Steps(menu=["A"])
    assert len(api.requests) == 3


def test_output_that_does_not_parse_is_forgotten(cache, api):
    api.respond = lambda body: '{"wrong": 1}'
    with pytest.raises(ValidationError):
        CachedLLM(llama(api), cache).structured_predict(Steps, PromptTemplate(QUESTION))
    assert cache.stats().entries == 0


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.2},
        {"api_key": "other"},
        {"additional_kwargs": {"seed": 1}},
        {"reasoning_effort": "low"},
    ],
)
def test_each_setting_separates(cache, api, options):
    for llm in (llama(api), llama(api, **options), llama(api, timeout=5, **options)):
        CachedLLM(llm, cache).complete(QUESTION)
    assert len(api.requests) == 2


@pytest.mark.parametrize("name", ["unknown", "custom"])
def test_an_applications_own_llms_are_told_apart(cache, name):
    class Own(CustomLLM):
        says: str
        calls: int = 0
        metadata = property(lambda self: LLMMetadata(model_name=name))

        def complete(self, prompt, formatted=False, **kwargs):
            self.calls += 1
            return CompletionResponse(text=self.says)

        stream_complete = complete

    one, two = Own(says="one"), Own(says="two")
    texts = [
        CachedLLM(llm, cache).predict(PROMPT, context_str="Text.", query_str=q)
        for llm in (one, two)
        for q in (QUESTION, PARAPHRASE)
    ]
    assert (texts, one.calls) == (["one", "one", "two", "two"], 1)


@pytest.mark.parametrize("wrapped", ["llm", "engine", "both"])
def test_a_query_engine_makes_one_call_keeps_its_nodes_and_counts_one_spend(
    cache, api, monkeypatch, wrapped
):
    counter = TokenCountingHandler()
    monkeypatch.setattr(Settings, "_callback_manager", CallbackManager([counter]))
    monkeypatch.setattr(Settings, "_llm", None)
    Settings.llm = llama(api) if wrapped == "engine" else CachedLLM(llama(api), cache)
    engine = RetrieverQueryEngine.from_args(OneNode("See the manual."))
    engine = engine if wrapped == "llm" else CachedQueryEngine(engine, cache)
    for response in map(engine.query, (QUESTION, PARAPHRASE, QUESTION)):
        assert (str(response), response.source_nodes[0].text) == (
            "Answer number 1.",
            "See the manual.",
        )
    assert (counter.total_llm_token_count, cache.stats().requests) == (30, 3)


@pytest.mark.parametrize(
    "options",
    [{"response_mode": "tree_summarize"}, {"response_mode": "refine"}, {"output_cls": Steps}],
)
def test_other_ways_to_synthesize(cache, api, options):
    api.respond = structured
    engine = CachedQueryEngine(
        RetrieverQueryEngine.from_args(OneNode("Text."), llm=llama(api), **options), cache
    )
    first, second = map(engine.query, (QUESTION, PARAPHRASE))
    assert (first.response, len(api.requests)) == (second.response, 1)


def test_a_streamed_query_keeps_the_scope_that_it_was_made_in(cache, api):
    engine = RetrieverQueryEngine.from_args(OneNode("Text."), llm=llama(api), streaming=True)
    with scope(tenant="acme"):
        response = CachedQueryEngine(engine, cache).query(QUESTION)
    assert str(response) == "Answer number 1."
    assert cache.invalidate(tenant="acme") == 1


@pytest.mark.parametrize(
    "kind", [SimpleChatEngine, ContextChatEngine, CondensePlusContextChatEngine]
)
def test_chat_engines_share_answers_only_under_the_same_history(cache, api, kind):
    def converse(*questions):
        retriever = {} if kind is SimpleChatEngine else {"retriever": OneNode("See the manual.")}
        engine = kind.from_defaults(llm=CachedLLM(llama(api), cache), **retriever)
        return [
            engine.chat(questions[0]).response,
            "".join(engine.stream_chat(questions[1]).response_gen),
        ]

    first = converse(QUESTION, "Tell me more")
    assert converse(QUESTION, "Tell me more") == first
    assert converse(PARAPHRASE, OTHER)[0] == first[0]
    assert converse(OTHER, "Tell me more")[1] != first[1]


def test_wrong_things_to_wrap_are_named(cache, api):
    with pytest.raises(SetupError, match="as_query_engine"):
        CachedQueryEngine(OneNode("Text."), cache)
    with pytest.raises(SetupError, match="SemanticCache"):
        CachedLLM(llama(api), "answers.db")


def test_a_streamed_hit_has_the_text_of_the_deltas(cache):
    llm = CachedLLM(MockLLM(max_tokens=4), cache)
    miss, hit = ([chunk.delta for chunk in llm.stream_complete(QUESTION)] for _ in range(2))
    assert hit == ["".join(miss)]


def test_the_responses_integration_is_cached(cache, api):
    llm = CachedLLM(OpenAIResponses(model="gpt-4o-mini", api_base=api.url, api_key="none"), cache)
    replies = [llm.chat([ChatMessage(content=question)]) for question in (QUESTION, PARAPHRASE)]
    assert (replies[1].message.content, replies[1].raw.usage.total_tokens) == (
        "Answer number 1.",
        0,
    )


def test_a_chat_engine_can_stream_from_a_cached_query_engine(cache, api):
    engine = CachedQueryEngine(
        RetrieverQueryEngine.from_args(OneNode("Text."), llm=llama(api)), cache
    )
    for question in (QUESTION, PARAPHRASE):
        chat = CondenseQuestionChatEngine.from_defaults(engine, llm=llama(api))
        assert "".join(chat.stream_chat(question).response_gen) == "Answer number 1."


def test_a_structured_hit_is_no_spend_and_a_copys_changes_count(cache, api):
    api.respond, counter = structured, TokenCountingHandler()
    llm = CachedLLM(llama(api), cache)
    typed = llm.as_structured_llm(Steps)
    typed.callback_manager = CallbackManager([counter])
    assert [typed.complete(QUESTION).raw for _ in range(2)] == [Steps(menu=["A"])] * 2
    assert counter.total_llm_token_count == 30
    llm.model_copy(update={"temperature": 0.5}).complete(QUESTION)
    assert api.requests[-1]["temperature"] == 0.5
