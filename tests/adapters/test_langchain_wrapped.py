import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import FakeListChatModel, FakeListLLM
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.rate_limiters import InMemoryRateLimiter
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from langchain_semcache import cached
from semcache_core import Policy, SetupError, depends_on, scope
from stand_ins.wire import Answer
from tests.helpers import OTHER, PARAPHRASE, QUESTION


class Steps(BaseModel):
    """The steps to take."""

    menu: list[str]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_it_shares_entries_with_the_global_cache_and_is_counted_once(chat, core, api):
    model = cached(chat(stream_usage=True), core)
    with get_usage_metadata_callback() as spend:
        texts = [
            text_of(model.stream(QUESTION)),
            chat().invoke(PARAPHRASE).text,
            text_of(model.stream(QUESTION)),
        ]
    assert texts == ["Answer number 1."] * 3
    assert (core.stats().requests, spend.usage_metadata["gpt-4o-mini"]["total_tokens"]) == (3, 30)


def test_a_miss_sends_what_the_bare_model_would(chat, cache, api):
    for model in (chat(), cached(chat(), cache)):
        model.bind_tools([Steps], strict=True).invoke(OTHER, stop=["X"])
        list(model.stream(QUESTION, max_tokens=9))
    assert api.requests[:2] == api.requests[2:]


@pytest.mark.parametrize("include_raw", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_plain_and_streamed(chat, cache, api, method, include_raw):
    as_call = Answer(None, "tool_calls", [("Steps", {"menu": ["Security"]})])
    api.respond = lambda body: as_call if "tools" in body else '{"menu": ["Security"]}'
    options = {"method": method, "include_raw": include_raw}
    outside = cached(chat(), cache).with_structured_output(Steps, **options)
    inside = cached(chat().with_structured_output(Steps, **options), cache)
    for results in (
        [*outside.stream(QUESTION)],
        [inside.invoke(PARAPHRASE)],
        [*inside.stream(QUESTION)],
    ):
        parsed = [r["parsed"] for r in results if "parsed" in r] if include_raw else results
        assert parsed[-1] == Steps(menu=["Security"])
    assert len(api.requests) == 1


def test_a_stream_keeps_the_scope_that_it_was_made_in(chat, cache):
    with scope(tenant="acme"), depends_on("doc"):
        stream = cached(chat(), cache).stream(QUESTION)
    list(stream)
    assert cache.invalidate(tenant="acme", source="doc") == 1


async def test_a_streams_tenant_may_come_from_metadata(chat, cache):
    chain = ChatPromptTemplate.from_template("{q}") | cached(chat(), cache)
    list(chain.stream(QUESTION, {"metadata": {"tenant": "a"}}))
    assert [c async for c in chain.astream(QUESTION, {"metadata": {"tenant": "b"}})]
    assert [cache.invalidate(tenant=tenant) for tenant in "ab"] == [1, 1]


async def test_a_hit_is_streamed_as_events(chat, cache, api):
    model = cached(chat(), cache)
    for _ in range(2):
        events = [event async for event in model.astream_events(QUESTION, version="v2")]
        chunks = [e["data"]["chunk"] for e in events if e["event"] == "on_chat_model_stream"]
        assert text_of(chunks) == "Answer number 1."
    assert model.stream_events(QUESTION, version="v3").output.text == "Answer number 1."


def test_an_agent_with_a_checkpointer_acts_every_time(chat, cache, api):
    sent = []

    def send_guide(topic: str) -> str:
        """Email a guide."""
        sent.append(topic)
        return "Sent."

    acting = Answer(None, "tool_calls", [("send_guide", {"topic": "2fa"})])
    api.respond = lambda body: "Done." if body["messages"][-1]["role"] == "tool" else acting
    agent = create_agent(cached(chat(), cache), [send_guide], checkpointer=InMemorySaver())
    for thread in "ab":
        config = {"configurable": {"thread_id": thread}}
        streamed = [
            m for m, _ in agent.stream({"messages": [QUESTION]}, config, stream_mode="messages")
        ]
        assert text_of(m for m in streamed if m.type != "tool") == "Done."
        assert len(agent.get_state(config).values["messages"]) == 4
    assert (sent, len(api.requests)) == (["2fa", "2fa"], 3)


def test_a_conversation_repeats_turn_by_turn_in_another_thread(make, chat, api):
    agent = create_agent(cached(chat(), make(policy=Policy())), checkpointer=InMemorySaver())
    for thread in "ab":
        for question in (QUESTION, "Tell me more", QUESTION):
            state = agent.invoke({"messages": [question]}, {"configurable": {"thread_id": thread}})
        assert [m.text for m in state["messages"][1::2]] == [
            f"Answer number {n}." for n in (1, 2, 3)
        ]


def test_batches_and_rate_limits(chat, cache, api, do):
    class Counting(InMemoryRateLimiter):
        acquired = 0

        def _consume(self):
            self.acquired += 1
            return True

    limiter = Counting()
    replies = do(cached(chat(rate_limiter=limiter), cache), "batch", [QUESTION] * 6)
    assert ({reply.text for reply in replies}, limiter.acquired) == ({"Answer number 1."}, 1)


def test_any_chat_model_can_be_wrapped_and_nothing_else(cache):
    model = cached(FakeListChatModel(responses=["One.", "Two."]), cache)
    assert [text_of(model.stream(q)) for q in (QUESTION, PARAPHRASE, OTHER)] == [
        "One.",
        "One.",
        "Two.",
    ]
    with pytest.raises(SetupError, match="set_llm_cache"):
        cached(FakeListLLM(responses=["One."]), cache)


def test_changes_to_the_wrapper_reach_the_model(chat, cache, api):
    model = cached(chat(), cache)
    model.model_copy(update={"model_name": "gpt-4o"}).invoke(QUESTION)
    model.temperature = 0.3
    model.invoke(QUESTION)
    sent = [(body["model"], body.get("temperature")) for body in api.requests]
    assert sent == [("gpt-4o", None), ("gpt-4o-mini", 0.3)]


def test_fallbacks_are_cached_too(chat, cache, api):
    api.respond = lambda body: Answer("Fine.", status=500 if body["model"] == "down" else 200)
    model = cached(chat(model="down").with_fallbacks([chat()]), cache)
    assert [model.invoke(QUESTION).text for _ in range(2)] == ["Fine."] * 2
    assert [body["model"] for body in api.requests] == ["down", "gpt-4o-mini", "down"]
