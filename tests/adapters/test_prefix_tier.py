import json

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from llama_index.core.llms import ChatMessage
from llama_index.llms.anthropic import Anthropic

from langchain_semcache import cached
from llamaindex_semcache import CachedLLM
from semcache_core import Price, scope
from stand_ins.wire import Answer
from tests.adapters import doors
from tests.helpers import OTHER, PARAPHRASE, QUESTION

MODEL, MARK = "claude-sonnet-4-5", {"type": "ephemeral"}
TURNS = [
    ("system", "Be brief."),
    ("user", OTHER),
    ("assistant", "Paris, on the Seine."),
    ("user", QUESTION),
]
TOOL = {
    "name": "search",
    "description": "Search.",
    "input_schema": {"type": "object", "properties": {}},
}


@pytest.fixture
def claude(api):
    return ChatAnthropic(model=MODEL, base_url=api.url.removesuffix("/v1"), api_key="none")


def marks(body):
    """The marks of each of: tools, system, messages."""
    parts = [body.get("tools"), body.get("system"), *body["messages"]]
    return [json.dumps(part).count('"cache_control"') for part in parts]


def marked(text, **extra):
    return [{"type": "text", "text": text, "cache_control": MARK | extra}]


def test_marks_go_after_the_instructions_and_after_the_history(cache, api, claude, monkeypatch):
    # LlamaIndex's integration lags Anthropic's SDK in two ways that have nothing to do with us.
    options = Anthropic._get_all_kwargs
    monkeypatch.setattr(
        Anthropic,
        "_get_all_kwargs",
        lambda llm, **kw: {k: v for k, v in options(llm, **kw).items() if k != "temperature"},
    )
    monkeypatch.setattr("llama_index.llms.anthropic.utils.MessageParam", dict)
    cached(claude, cache, prefix_cache=True).bind_tools([TOOL]).invoke(TURNS)
    cached(claude, cache, prefix_cache=True).bind_tools([TOOL]).invoke(QUESTION)
    cached(claude, cache).invoke(TURNS)
    llm = Anthropic(model=MODEL, base_url=api.url.removesuffix("/v1"), api_key="none")
    messages = [ChatMessage(role=role, content=text) for role, text in TURNS]
    for _ in range(2):
        CachedLLM(llm, cache, prefix_cache=True).chat(messages)
    assert list(map(marks, api.requests)) == [[0, 1, 0, 1, 0], [1, 0, 0], [0] * 5, [0, 1, 0, 1, 0]]
    assert not any(message.additional_kwargs for message in messages)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (marked("Why?") * 3, [0, 1, 0, 0, 3]),  # room for one more
        (marked("Why?") * 4, [0, 0, 0, 0, 4]),
        (marked("Why?", ttl="1h"), [0, 0, 0, 0, 1]),  # a shorter life may not come first
    ],
)
def test_the_users_marks_are_kept_and_the_limits_hold(cache, api, claude, last, expected):
    messages = [
        SystemMessage("Be brief."),
        HumanMessage(OTHER),
        AIMessage("Paris."),
        HumanMessage(last),
    ]
    cached(claude, cache, prefix_cache=True).invoke(messages)
    assert marks(api.requests[0]) == expected and messages[0].content == "Be brief."


def test_retrieved_documents_are_not_part_of_the_stable_prefix(cache, api, claude):
    prompt = ChatPromptTemplate(
        [("system", "Be brief."), ("system", "{context}"), ("human", "{question}")]
    )
    inputs = {
        "context": doors.OneDocument(text="Text.") | doors.joined,
        "question": RunnablePassthrough(),
    }
    (inputs | prompt | cached(claude, cache, prefix_cache=True)).invoke(QUESTION)
    assert ["cache_control" in block for block in api.requests[0]["system"]] == [True, False]


@pytest.mark.parametrize("door", ["LangChain", "LlamaIndex", "openai"])
def test_openais_key_follows_the_prefix_and_the_tenant(cache, api, chat, door):
    def ask(question, system="Be brief.", **options):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        if door == "LangChain":
            cached(chat(), cache, prefix_cache=True).invoke(messages, **options)
        elif door == "LlamaIndex":
            CachedLLM(doors.llama(api), cache, prefix_cache=True).chat(
                [ChatMessage(**m) for m in messages], **options
            )
        else:
            doors.client(cache, api, "", prefix_cache=True).chat.completions.create(
                model="m", messages=messages, **options
            )
        return api.requests[-1]["prompt_cache_key"]

    key = ask(QUESTION)
    assert ask(OTHER) == ask("What is my balance?") == key != ask(QUESTION, "Be kind.")
    assert ask("What is a comet?", prompt_cache_key="mine") == "mine"
    with scope(tenant="acme"):
        assert ask(QUESTION) != key


@pytest.mark.parametrize(
    "door", [doors.langchain_wrapped, doors.llama_llm, doors.openai_chat, doors.openai_responses]
)
def test_each_tier_reports_its_tokens_and_money(make, api, door):
    cache = make(prices={"gpt-4o-mini": Price(1e6, 2e6, cached_input=1e5)})
    api.respond = lambda body: Answer("Yes.", cached_tokens=10)
    for question in (QUESTION, QUESTION, QUESTION, PARAPHRASE):
        doors.read(door, cache, api, False, False, question)
    saved = {
        tier: (s.tokens, s.cost, list(s.counted_by)) for tier, s in cache.stats().saved.items()
    }
    assert saved == {
        "exact": (60, 80, ["provider"]),
        "semantic": (30, 40, ["provider"]),
        "prefix": (10, 9, ["provider"]),
    }
