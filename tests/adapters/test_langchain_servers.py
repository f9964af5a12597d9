"""A real FastAPI app and a real LangGraph graph, under concurrent tenants.

The server numbers its answers, so one that two tenants have seen has crossed.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from operator import add
from typing import Annotated, TypedDict

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Header
from fastapi.responses import PlainTextResponse, StreamingResponse
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langchain_semcache import cached
from semcache_core import scope
from tests.helpers import PARAPHRASE, QUESTION

TENANTS = ["acme", "globex", "initech", "umbrella"]
Tenant = Annotated[str, Header()]


@pytest.fixture
def chain(chat, api, cache):
    numbers = iter(range(10_000))
    api.respond = lambda body: f"Answer number {next(numbers)}."
    return cached(chat(), cache) | StrOutputParser()


async def seen_by_each_tenant(ask):
    """Every tenant asks twice at once, in two rounds, and no answer may reach two of them."""
    seen = {tenant: set() for tenant in TENANTS}
    for question in (QUESTION, PARAPHRASE):
        answers = await asyncio.gather(*(ask(tenant, question) for tenant in TENANTS * 2))
        for tenant, texts in zip(TENANTS * 2, answers, strict=True):
            assert texts and all(text.startswith("Answer number") for text in texts)
            seen[tenant].update(texts)
    assert len(set.union(*seen.values())) == sum(map(len, seen.values()))
    return {len(texts) for texts in seen.values()}


async def async_dependency(tenant: Tenant):
    with scope(tenant=tenant):
        yield


def sync_dependency(tenant: Tenant):  # it runs in a thread, in a context of its own
    with scope(tenant=tenant):
        yield


def app_with(chain, binding, done):
    dependency = {"async dependency": async_dependency, "sync dependency": sync_dependency}
    app = FastAPI(dependencies=[Depends(dependency[binding])] if binding in dependency else [])

    def config(tenant):
        return {"metadata": {"tenant": tenant}} if binding == "metadata" else {}

    if binding == "middleware":

        @app.middleware("http")
        async def bind(request, call_next):
            with scope(tenant=request.headers["tenant"]):
                return await call_next(request)

    @app.get("/async")
    async def answer_async(q: str, tenant: Tenant):
        return PlainTextResponse(await chain.ainvoke(q, config(tenant)))

    @app.get("/sync")
    def answer_sync(q: str, tenant: Tenant):
        return PlainTextResponse(chain.invoke(q, config(tenant)))

    @app.get("/astream")
    async def astream(q: str, tenant: Tenant):
        return StreamingResponse(chain.astream(q, config(tenant)))

    @app.get("/stream")
    def stream(q: str, tenant: Tenant):
        return StreamingResponse(chain.stream(q, config(tenant)))

    @app.get("/background")
    async def background(q: str, tenant: Tenant, tasks: BackgroundTasks):
        tasks.add_task(lambda: done[tenant].append(chain.invoke(q, config(tenant))))
        return PlainTextResponse("")

    @app.get("/ended-block")
    async def ended_block(q: str, tenant: Tenant):
        with scope(tenant=tenant):
            return StreamingResponse(chain.astream(q))

    return app


async def distinct_answers(chain, binding, path):
    done = {tenant: [] for tenant in TENANTS}
    transport = httpx.ASGITransport(app_with(chain, binding, done))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:

        async def ask(tenant, question):
            reply = await client.get(path, params={"q": question}, headers={"tenant": tenant})
            return [reply.text] if reply.text else done[tenant]

        return await seen_by_each_tenant(ask)


PATHS = ["/async", "/sync", "/astream", "/stream", "/background"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("binding", ["async dependency", "middleware", "metadata"])
async def test_a_fastapi_app_that_keeps_its_scope_hits_within_each_tenant(chain, binding, path):
    assert await distinct_answers(chain, binding, path) == {1}


@pytest.mark.parametrize(
    ("binding", "path"), [*(("sync dependency", path) for path in PATHS), (None, "/ended-block")]
)
async def test_a_fastapi_app_that_loses_its_scope_is_bypassed(chain, cache, binding, path):
    assert await distinct_answers(chain, binding, path) == {4}
    assert cache.stats().entries == 0


class State(TypedDict):
    question: str
    answers: Annotated[list[str], add]


def graph_with(chain, pool):
    """Fans out to a sync node, an async one, a subgraph and a node with a thread pool."""

    def plain(state):
        return {"answers": [chain.invoke(state["question"])]}

    async def streaming(state):
        return {"answers": ["".join([text async for text in chain.astream(state["question"])])]}

    def pooled(state):
        with pool(1) as threads:
            return {"answers": [threads.submit(chain.invoke, state["question"]).result()]}

    class Answers(TypedDict):
        answers: list[str]

    inner = StateGraph(State, output_schema=Answers).add_node(plain).add_edge(START, "plain")
    nodes = {"plain": plain, "streaming": streaming, "inner": inner.compile(), "pooled": pooled}
    graph = StateGraph(State)
    for name, node in nodes.items():
        graph.add_node(name, node)
    graph.add_conditional_edges(START, lambda state: [Send(name, state) for name in nodes])
    return graph.compile(checkpointer=InMemorySaver())


@pytest.mark.parametrize("binding", ["scope", "configurable", "metadata"])
@pytest.mark.parametrize(
    ("pool", "distinct"), [(ContextThreadPoolExecutor, 1), (ThreadPoolExecutor, 1 + 4)]
)
async def test_a_graph_crosses_nothing_and_hits_where_it_keeps_its_context(
    chain, binding, pool, distinct
):
    # Sync nodes that wait for an identical request must leave threads for the one that leads.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    graph, threads = graph_with(chain, pool), iter(range(100))

    async def ask(tenant, question):
        config = {"configurable": {"thread_id": next(threads)}, "metadata": {}}
        config.get(binding, {})["tenant_id"] = tenant
        with scope(**{"tenant": tenant} if binding == "scope" else {}):
            return (await graph.ainvoke({"question": question}, config))["answers"]

    assert await seen_by_each_tenant(ask) == {distinct}
