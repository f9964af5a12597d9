"""A paraphrase costs an agent no model call while its read-only tool returns the same."""

import json

import pytest
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent
from llama_index.core.tools import FunctionTool

from llamaindex_semcache import CachedLLM
from semcache_core import Policy
from stand_ins.wire import Answer
from tests.adapters import doors
from tests.helpers import PARAPHRASE, QUESTION

SEARCH = {"name": "search", "parameters": {"type": "object"}}
ARGUMENTS = {"query": "two-step verification"}
THOUGHT = "They want to enable it."  # "enable" is a word of the first asker alone


def model(body):
    """Searches once, and then answers with what it found."""
    turns = body.get("messages") or body["input"]
    found = turns[-1].get("output") or turns[-1]["content"]
    if "tools" in body and turns[-1].get("role") == "user":
        return Answer(None, "tool_calls", [("search", ARGUMENTS)], reasoning=THOUGHT)
    if "tools" in body:
        return f"Look under {found}"
    if found.startswith("Observation: "):
        return f"Thought: I know.\nAnswer: Look under {found.removeprefix('Observation: ')}"
    return f"Thought: I need a tool.\nAction: search\nAction Input: {json.dumps(ARGUMENTS)}"


def llama_agent(kind, **options):
    async def agent(cache, api, search, question):
        llm, tool = CachedLLM(doors.llama(api), cache), FunctionTool.from_defaults(search)
        return str(await kind(llm=llm, tools=[tool], **options).run(question))

    return agent


async def chat_loop(cache, api, search, question):
    create = doors.client(cache, api, "").chat.completions.create
    messages, tools = (
        [{"role": "user", "content": question}],
        [{"type": "function", "function": SEARCH}],
    )
    while (said := create(model="m", messages=messages, tools=tools).choices[0].message).tool_calls:
        messages.append(said)
        for call in said.tool_calls:
            found = search(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": found})
    return said.content


async def responses_loop(cache, api, search, question):
    create = doors.client(cache, api, "a").responses.create
    items, tools = [{"role": "user", "content": question}], [{"type": "function", **SEARCH}]
    while not (response := await create(model="m", input=items, tools=tools)).output_text:
        items += response.output
        call = response.output[-1]
        found = search(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": found})
    return response.output_text


AGENTS = {
    "FunctionAgent": llama_agent(FunctionAgent),
    "FunctionAgent, not streaming": llama_agent(FunctionAgent, streaming=False),
    "ReActAgent": llama_agent(ReActAgent),
    "Chat Completions": chat_loop,
    "Responses": responses_loop,
}


@pytest.mark.parametrize(("read_only", "costs"), [(["search"], [2, 0, 1, 0]), ([], [2, 2, 2])])
@pytest.mark.parametrize("name", AGENTS)
async def test_only_a_changed_result_or_another_tool_costs_a_call(
    make, api, name, read_only, costs
):
    cache, api.respond = make(policy=Policy(read_only_tools=read_only)), model
    pages = ["Settings, then Security."] * 2 + ["Settings and then Security."] * 2
    searched, spent = [], []

    def search(query: str) -> str:
        """Search the manual."""
        searched.append(query)
        return pages[len(spent)]

    for question, page in zip([QUESTION, *[PARAPHRASE] * 3], pages[: len(costs)], strict=False):
        assert await AGENTS[name](cache, api, search, question) == f"Look under {page}"
        spent.append(len(api.requests) - sum(spent))
    assert (spent, searched) == (costs, [ARGUMENTS["query"]] * len(costs))
