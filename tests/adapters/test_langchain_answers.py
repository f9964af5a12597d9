"""What is stored from a LangChain call, and what a hit looks like."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.runnables import RunnableLambda
from langchain_openai import OpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import InternalServerError
from pydantic import BaseModel, Field

from semcache_core import Policy
from stand_ins.wire import Answer
from tests.helpers import OTHER, PARAPHRASE, QUESTION

pytestmark = pytest.mark.usefixtures("core")


class Steps(BaseModel):
    """The steps to take."""

    menu_path: list[str] = Field(alias="menuPath")


def search(query: str) -> str:
    """Search the manual."""
    return "In settings."


def test_a_hit_is_a_fresh_message_that_cost_nothing(chat, core, do):
    with get_usage_metadata_callback() as spend:
        miss, exact, semantic = (do(chat(), "invoke", q) for q in (QUESTION, QUESTION, PARAPHRASE))
    assert spend.usage_metadata["gpt-4o-mini"]["total_tokens"] == 30
    assert len({miss.id, exact.id, semantic.id, None}) == 4
    assert miss.response_metadata["semcache"]["outcome"] == "miss"
    assert exact.response_metadata["id"] != miss.response_metadata["id"]
    details = semantic.response_metadata["semcache"]
    assert details["outcome"] == "semantic" and QUESTION not in repr(details)
    assert semantic.response_metadata["token_usage"]["total_tokens"] == 0
    assert AIMessage.model_validate(semantic.model_dump()).text == miss.text
    assert core.stats().saved["semantic"].tokens == 30


def test_changing_a_message_does_not_change_the_entry(chat):
    for _ in range(3):
        message = chat().invoke(QUESTION)
        assert (message.content, "note" in message.response_metadata) == ("Answer number 1.", False)
        message.content, message.response_metadata["note"] = "changed", 1


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output_survives(install, shared_store, chat, api, do, method):
    install(**shared_store)
    as_call = Answer(None, "tool_calls", [("Steps", {"menuPath": ["Security"]})])
    api.respond = lambda body: as_call if "tools" in body else '{"menuPath": ["Security"]}'
    model = chat().with_structured_output(Steps, method=method)
    results = [do(model, "invoke", q) for q in (QUESTION, QUESTION, PARAPHRASE)]
    assert results == [Steps(menuPath=["Security"])] * 3
    assert len(api.requests) == 1


@pytest.mark.parametrize("include_raw", [False, True])
def test_output_that_a_schema_rejects_is_forgotten(chat, api, core, do, include_raw):
    api.respond = lambda body: Answer(None, "tool_calls", [("Steps", {"wrong": 1})])
    model = chat().with_structured_output(Steps, method="function_calling", include_raw=include_raw)
    do(model.with_fallbacks([RunnableLambda(lambda _: None)]), "invoke", QUESTION)
    assert (len(api.requests), core.stats().entries) == (1, 0)


def test_output_that_a_parser_rejects_is_not_served_again(chat, api, do):
    api.respond = lambda body: "Not JSON" if len(api.requests) == 1 else '{"ok": true}'
    chain = chat() | JsonOutputParser()
    with pytest.raises(OutputParserException):
        do(chain, "invoke", QUESTION)
    assert [do(chain, "invoke", QUESTION) for _ in range(2)] == [{"ok": True}] * 2
    assert len(api.requests) == 2


def test_several_choices_and_content_blocks_are_restored_whole(chat, api):
    for _ in range(2):
        assert len(chat(n=2).generate([[HumanMessage(QUESTION)]]).generations[0]) == 2
    assert len(api.requests) == 1
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Yes"},
    ]
    model = FakeMessagesListChatModel(responses=[AIMessage(blocks), AIMessage("not cached")])
    assert [model.invoke(QUESTION).content for _ in range(2)] == [blocks, blocks]


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        (Answer("Open the", "length"), {}),
        (Answer("Open the", "content_filter"), {}),
        (Answer(""), {}),
        (Answer("No.", refusal="No."), {}),
        (Answer("Sending.", "tool_calls", [("send", {})]), {}),
        (Answer("Open the", finish=None), {"streaming": True}),
    ],
    ids=["truncated", "filtered", "empty", "refused", "tool call", "cut stream"],
)
def test_a_bad_answer_is_not_stored(chat, api, core, do, answer, options):
    api.respond = lambda body: answer
    do(chat(**options), "invoke", QUESTION)
    assert (core.stats().entries, sum(core.stats().not_stored.values())) == (0, 1)


@pytest.mark.parametrize(
    "metadata",
    [
        {"stop_reason": "max_tokens", "finish_state": "complete"},
        {"status": "incomplete"},
        {"done_reason": "length"},
    ],
)
def test_other_providers_truncation_is_understood(core, metadata):
    FakeMessagesListChatModel(responses=[AIMessage("Open", response_metadata=metadata)]).invoke(
        QUESTION
    )
    assert core.stats().not_stored == {"the answer was truncated": 1}


def test_a_missing_finish_reason_is_fine_until_the_model_has_given_one(chat, api, core):
    for question, finish in [(QUESTION, None), (OTHER, "stop"), ("What is a comet?", None)]:
        api.respond = lambda body, finish=finish: Answer("Text.", finish)
        chat().invoke(question)
    assert (core.stats().entries, core.stats().not_stored) == (
        2,
        {"the answer's stream was cut": 1},
    )


def test_a_forced_tool_is_not_mistaken_for_structured_output(chat, api, core, do):
    api.respond = lambda body: Answer(None, "stop", [("search", {"query": "2fa"})])
    do(chat().bind_tools([search], tool_choice="search"), "invoke", QUESTION)
    assert core.stats().entries == 0


def test_an_agent_with_a_read_only_tool_hits_at_every_step(install, chat, api, do):
    install(policy=Policy(read_only_tools=["search"]))
    asking = Answer(None, "tool_calls", [("search", {"query": "2fa"})])
    api.respond = lambda body: "Done." if body["messages"][-1]["role"] == "tool" else asking
    agent = create_agent(chat(), [search])
    first, second = (do(agent, "invoke", {"messages": [QUESTION]})["messages"] for _ in range(2))
    assert len(api.requests) == 2 and second[-1].text == "Done."
    assert first[1].tool_calls[0]["id"] != second[1].tool_calls[0]["id"] == second[2].tool_call_id


def test_a_repeated_hit_in_one_thread_loses_no_message(chat, core):
    core.publish(QUESTION, "Approved.")
    hits = [chat().invoke(QUESTION) for _ in range(2)]
    agent = create_agent(chat(), checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": 1}}
    state = agent.invoke({"messages": [QUESTION, hits[0], QUESTION, hits[1], OTHER]}, thread)
    assert [message.text for message in state["messages"]].count("Approved.") == 2


def test_a_token_handler_gets_the_text_of_a_hit(chat, api, do):
    class Tokens(BaseCallbackHandler):
        text = ""

        def on_llm_new_token(self, token, **kwargs):
            self.text += token

    for handler in (Tokens(), Tokens()):
        do(chat(streaming=True), "invoke", QUESTION, {"callbacks": [handler]})
        assert handler.text == "Answer number 1."
    assert len(api.requests) == 1


def test_duplicates_in_a_batch_make_one_call(chat, api, do):
    assert {message.text for message in do(chat(), "batch", [QUESTION] * 8)} == {"Answer number 1."}
    assert len(api.requests) == 1


def test_a_string_llms_batch_does_not_wait_for_itself(api, core, do):
    llm = OpenAI(base_url=api.url, api_key="none")
    assert do(llm, "batch", [QUESTION, QUESTION, OTHER]) == ["Answer number 1."] * 3
    assert core.stats().entries == 2


@pytest.mark.parametrize("kind", ["chat", "string"])
def test_a_failed_call_releases_those_who_wait(chat, api, do, kind):
    model = chat() if kind == "chat" else OpenAI(base_url=api.url, api_key="none", max_retries=0)
    api.respond = lambda body: Answer("Fine.", status=500 if len(api.requests) == 1 else 200)
    with pytest.raises(InternalServerError):
        do(model, "invoke", QUESTION)
    other = threading.Thread(target=model.invoke, args=[QUESTION], daemon=True)
    other.start()
    other.join(20)
    assert len(api.requests) == 2


async def test_a_cancelled_call_releases_those_who_wait(chat, api):
    arrived, release = threading.Event(), threading.Event()
    api.respond = lambda body: (
        "Second." if arrived.is_set() else (arrived.set(), release.wait(30), "Late.")[2]
    )
    leader = asyncio.create_task(chat().ainvoke(QUESTION))
    await asyncio.to_thread(arrived.wait)
    leader.cancel()
    assert (await asyncio.wait_for(chat().ainvoke(QUESTION), 20)).text == "Second."
    release.set()


def test_a_fault_in_the_cache_never_reaches_the_caller(chat, core, do):
    core.close()
    assert do(chat(), "invoke", QUESTION).text == "Answer number 1."


def test_an_entry_that_cannot_be_restored_is_a_miss(install, on_file, chat):
    core = install(**on_file)
    chat().invoke(QUESTION)
    core.flush()
    with closing(sqlite3.connect(on_file["url"], isolation_level=None)) as db:
        db.execute("""UPDATE records SET body = replace(CAST(body AS TEXT), '"ai"', '"alien"')""")
    assert [chat().invoke(QUESTION).text for _ in range(2)] == ["Answer number 2."] * 2
    assert core.stats().reasons["the stored entry is corrupt"] == 1
