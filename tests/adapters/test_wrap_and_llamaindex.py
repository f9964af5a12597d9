"""Promises of the core, as they hold through `wrap` and LlamaIndex."""

import asyncio
import pickle

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.query_engine import RetrieverQueryEngine
from workflows import Workflow, step
from workflows.events import StartEvent, StopEvent

from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core import scope
from tests.adapters import doors
from tests.helpers import PARAPHRASE, QUESTION


def said(question):
    return {"model": "m", "messages": [{"role": "user", "content": question}]}


def engine(api):
    return RetrieverQueryEngine.from_args(doors.OneNode("Text."), llm=doors.llama(api))


async def agent_output(llm, question):
    return await FunctionAgent(llm=llm).run(question)


REPLIES = {
    "completion": lambda client, llm, engine, q: client.chat.completions.create(**said(q)),
    "chunk": lambda client, llm, engine, q: [
        *client.chat.completions.create(**said(q), stream=True)
    ][-1],
    "response": lambda client, llm, engine, q: client.responses.create(model="m", input=q),
    "event": lambda client, llm, engine, q: [
        *client.responses.create(model="m", input=q, stream=True)
    ][-1],
    "chat": lambda client, llm, engine, q: llm.chat([ChatMessage(content=q)]),
    "streamed text": lambda client, llm, engine, q: [*llm.stream_complete(q)][-1],
    "query": lambda client, llm, engine, q: engine.query(q),
    "agent": lambda client, llm, engine, q: asyncio.run(agent_output(llm, q)),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_any_reply_can_be_reported_as_a_bad_hit(cache, api, kind):
    llm, queried = CachedLLM(doors.llama(api), cache), CachedQueryEngine(engine(api), cache)
    ways = doors.client(cache, api, ""), llm, queried
    REPLIES[kind](*ways, QUESTION)
    cache.report_bad_hit(REPLIES[kind](*ways, PARAPHRASE))
    assert len(api.requests) == 1
    REPLIES[kind](*ways, PARAPHRASE)
    assert len(api.requests) == 2


def test_metadata_is_not_read_as_settings(cache, api):
    create = doors.client(cache, api, "").chat.completions.create
    metadata = {"conversation": "c1", "temperature": "warm", "background": "blue"}
    replies = [create(**said(question), metadata=metadata) for question in (QUESTION, PARAPHRASE)]
    assert replies[1].semcache["outcome"] == "semantic"


@pytest.mark.parametrize("door", ["openai", "LlamaIndex"])
def test_a_report_to_an_unknown_host_is_private_to_its_user(cache, api, door):
    def ask(user):
        if door == "openai":
            doors.client(cache, api, "").chat.completions.create(
                **said("I can't log in"), user=user
            )
        else:
            CachedLLM(doors.llama(api), cache).complete("I can't log in", user=user)
        return len(api.requests)

    assert list(map(ask, ["ann", "ann", "bob"])) == [1, 1, 2]


async def test_concurrent_agents_keep_their_tenants(cache, api):
    agent = FunctionAgent(llm=CachedLLM(doors.llama(api), cache))

    def start(tenant):
        with scope(tenant=tenant):
            return agent.run(QUESTION)

    numbers = iter(range(99))
    api.respond = lambda body: f"Answer number {next(numbers)}."
    texts = list(map(str, await asyncio.gather(*map(start, "abcabc"))))
    assert texts[:3] == texts[3:] and len(set(texts)) == len(api.requests) == 3


@pytest.mark.parametrize(("error", "calls"), [(ValueError, 2), (ConnectionError, 1)])
async def test_a_workflow_step_that_cannot_use_an_answer_gets_a_new_one(cache, api, error, calls):
    class Flow(Workflow):
        @step
        async def answer(self, event: StartEvent) -> StopEvent:
            await CachedLLM(doors.llama(api), cache).acomplete(QUESTION)
            raise error

    for _ in range(2):
        with pytest.raises(error):
            await Flow().run()
    assert len(api.requests) == calls


def test_a_query_engine_can_be_pickled(make, on_file, api):
    other = pickle.loads(pickle.dumps(CachedQueryEngine(engine(api), make(**on_file))))
    assert [str(other.query(q)) for q in (QUESTION, PARAPHRASE)] == ["Answer number 1."] * 2
