"""What the cache adds to RAG and to agents: python -m benchmarks.pipelines

The floors are those of `benchmarks.adapters`, and the model takes no time. A miss is a new
question, for RAG over new documents, so it includes the local models and the write. A hit is its
repeat. An agent makes two model calls. All are medians of processor time, in milliseconds.
"""

import asyncio
import json
import statistics
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import httpx2
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from llama_index.core import Settings, retrievers
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ChatResponse, ToolCallBlock
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool

from benchmarks.adapters import ANSWER, COMPLETION, Fixed, connected, milliseconds
from benchmarks.quality import print_head, print_row
from langchain_semcache import SemCache, cached_retriever
from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core import Policy, SemanticCache

MODEL = "gpt-4.1"  # its context window holds the largest case
MISSES, REPEATS = 3, 3
QUESTIONS = (
    f"How do I {verb} a {kind} {thing}?"
    for kind in ("shared", "new", "large", "locked")
    for verb in ("export", "rename", "print", "copy", "archive")
    for thing in ("report", "folder", "chart", "table", "template")
)
PROMPT = ChatPromptTemplate.from_template("Context: {context}\n\nQuestion: {question}")
CALL = {"id": "call_1", "function": {"name": "tool_0", "arguments": '{"query": "menus"}'}}
Run = Callable[[Any], object]
Ask = Callable[[str], object]
Pipelines = Iterator[tuple[str, list[Ask]]]  # each through the cache, and then its floor


def search(query: str) -> str:
    """Search the product's manual."""
    return "It is in the File menu."


@lru_cache(1)
def pages(question: str, count: int, sentences: int) -> dict[str, str]:
    """Of about eight tokens a sentence. No two questions share a page."""
    ids = [f"{hash(question) % 10**6}-{page}" for page in range(count)]
    return {i: f"Page {i}. " + "This part explains one more menu. " * sentences for i in ids}


class Retriever(BaseRetriever):
    size: tuple[int, int]

    def _get_relevant_documents(self, query: str, **kwargs: Any) -> list[Document]:
        return [Document(text, id=id_) for id_, text in pages(query, *self.size).items()]


class NodeRetriever(retrievers.BaseRetriever):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def _retrieve(self, query_bundle: Any) -> list[NodeWithScore]:
        found = pages(query_bundle.query_str, *self.size)
        return [NodeWithScore(node=TextNode(id_=id_, text=text)) for id_, text in found.items()]


class Searching(Fixed):
    """Calls a tool, if it has one and has not yet."""

    def chat(self, messages: Any, **kwargs: Any) -> ChatResponse:
        if not kwargs.get("tools") or messages[-1].role == "tool":
            return ChatResponse(message=ChatMessage(**ANSWER), delta=ANSWER["content"])
        call = ToolCallBlock(tool_call_id="1", tool_name="tool_0", tool_kwargs={"query": "menus"})
        return ChatResponse(message=ChatMessage(role="assistant", blocks=[call]))

    def stream_chat(self, messages: Any, **kwargs: Any) -> Any:
        yield self.chat(messages, **kwargs)

    async def achat(self, messages: Any, **kwargs: Any) -> ChatResponse:
        return self.chat(messages, **kwargs)

    async def astream_chat(self, messages: Any, **kwargs: Any) -> Any:
        async def chunks() -> Any:
            yield self.chat(messages, **kwargs)

        return chunks()


def respond(request: Any) -> Any:
    """As `Searching` does."""
    body = json.loads(request.content)
    if "tools" not in body or body["messages"][-1]["role"] == "tool":
        return httpx2.Response(200, json=COMPLETION)
    message = {"role": "assistant", "tool_calls": [CALL | {"type": "function"}]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return httpx2.Response(200, json={"choices": [choice]})


def chat_models(cache: SemanticCache) -> list[ChatOpenAI]:
    own, ahttp = connected(respond)
    chat_model = partial(ChatOpenAI, model=MODEL, http_async_client=ahttp, **own)
    return [chat_model(cache=SemCache(cache)), chat_model(cache=InMemoryCache())]


def each(pipelines: list[Any], ask: Callable[[Any, str], object]) -> list[Ask]:
    return [partial(ask, pipeline) for pipeline in pipelines]


def rag(size: tuple[int, int], cache: SemanticCache, run: Run) -> Pipelines:
    def joined(documents: list[Document]) -> str:
        return "\n\n".join(document.page_content for document in documents)

    finders = cached_retriever(Retriever(size=size), cache), Retriever(size=size)
    chains: list[Any] = [
        {"context": finder | joined, "question": RunnablePassthrough()} | PROMPT | model
        for finder, model in zip(finders, chat_models(cache), strict=True)
    ]
    yield "LangChain", [chain.invoke for chain in chains]
    yield "LangChain, async", each(chains, lambda c, q: run(c.ainvoke(q)))

    def engines(**options: Any) -> list[Any]:
        llm = Searching(model=MODEL, api_key="none")
        engine = RetrieverQueryEngine.from_args(NodeRetriever(size), llm, **options)
        return [CachedQueryEngine(engine, cache), engine]

    yield "LlamaIndex", [engine.query for engine in engines()]
    yield "LlamaIndex, async", each(engines(), lambda e, q: run(e.aquery(q)))
    yield "LlamaIndex, streamed", each(engines(streaming=True), lambda e, q: str(e.query(q)))


def agents(count: int, cache: SemanticCache, run: Run) -> Pipelines:
    names = [f"tool_{n}" for n in range(count)]
    tool = StructuredTool.from_function(search)
    tools: list[Any] = [tool.model_copy(update={"name": name}) for name in names]
    graphs: list[Any] = [create_agent(model, tools) for model in chat_models(cache)]
    yield "LangGraph", each(graphs, lambda g, q: g.invoke({"messages": [q]}))
    yield "LangGraph, async", each(graphs, lambda g, q: run(g.ainvoke({"messages": [q]})))

    async def ask(agent: FunctionAgent, question: str) -> object:
        return await agent.run(question)

    llm = Searching(model=MODEL, api_key="none")
    schema = FunctionTool.from_defaults(search).metadata.fn_schema
    tools = [FunctionTool.from_defaults(search, name, fn_schema=schema) for name in names]
    both = [FunctionAgent(llm=model, tools=tools) for model in (CachedLLM(llm, cache), llm)]
    yield "LlamaIndex, streamed", each(both, lambda agent, q: run(ask(agent, q)))


def measured(asks: list[Ask], cache: SemanticCache, questions: list[str]) -> dict[str, str]:
    """A hit and a miss, each beside its floor."""

    def stored(ask: Ask, question: str) -> None:
        ask(question)
        cache.pipeline.flush()

    times: dict[str, list[list[float]]] = {"hit": [], "miss": []}
    for question in questions:
        cache.clear()  # so that no earlier question is near enough to match
        before = cache.stats()
        times["miss"].append(milliseconds([partial(stored, ask, question) for ask in asks], 1))
        calls = cache.stats().requests - before.requests
        times["hit"].append(milliseconds([partial(ask, question) for ask in asks], REPEATS))
        after = cache.stats()
        assert calls and after.exact - before.exact == calls * REPEATS, after.reasons
    return {
        kind: " / ".join(f"{statistics.median(side):.1f}" for side in zip(*taken, strict=True))
        for kind, taken in times.items()
    }


def print_tables(cases: dict[str, Callable[[SemanticCache, Run], Pipelines]]) -> None:
    columns, policy = {}, Policy(read_only_tools=["tool_0"])
    for case, pipelines in cases.items():
        with (
            SemanticCache(":memory:", policy=policy, timeout=30) as cache,
            asyncio.Runner() as loop,
        ):
            columns[case] = {
                name: measured(asks, cache, list(islice(QUESTIONS, MISSES)))
                for name, asks in pipelines(cache, loop.run)
            }
    for kind in ("hit", "miss"):
        print_head(f"A {kind} / the floor, ms", *columns)
        for name in columns[case]:
            print_row([name, *(column[name][kind] for column in columns.values())])


def main() -> None:
    # LlamaIndex counts the documents' tokens on every query, which would drown all else.
    Settings.tokenizer = lambda text: [0] * (len(text) // 4)
    sizes = {"4 short documents": (4, 8), "50,000 tokens": (25, 250), "500,000 tokens": (250, 250)}
    print_tables({case: partial(rag, size) for case, size in sizes.items()})
    print_tables({f"Tools: {count}": partial(agents, count) for count in (1, 50, 500)})


if __name__ == "__main__":
    main()
