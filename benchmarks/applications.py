"""Five small applications on people's text: calls saved and wrong answers, cache by cache.

The frameworks are real. The model is a stand-in behind a loopback server, which knows each
question's label and always answers rightly, so every wrong answer comes from a cache.
"""

import argparse
import asyncio
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache as memoized
from pathlib import Path
from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.caches import BaseCache, InMemoryCache
from langchain_core.embeddings import Embeddings
from langchain_core.globals import set_llm_cache
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import Runnable, RunnableParallel, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI
from langchain_redis import RedisSemanticCache
from langgraph.errors import GraphRecursionError
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from pydantic import SecretStr

from benchmarks import datasets
from benchmarks.datasets import Labelled
from langchain_semcache import SemCache, cached_retriever
from llamaindex_semcache import CachedLLM
from semcache_core import Policy
from stand_ins.embeddings import LocalEmbeddings
from stand_ins.openai_server import OpenAIServer
from stand_ins.redis_server import redis_with_search
from stand_ins.wire import Answer, Json

MODEL = "gpt-4o-mini"
GREETINGS = ["Hi", "hello", "Hello there!", "hey", "Good morning"]
BANK = "You are the support assistant of an online bank. Answer briefly and politely."
TOOLS = ["search_help_centre", "run_sql"]


@dataclass
class Traffic:
    """What people ask, and what the stand-in model makes of each label."""

    questions: list[Labelled]
    answers: dict[str, list[str]]  # every right answer to a label
    tool_call: Callable[[str], tuple[str, Json]] | None = None
    calls: int = field(default=0, init=False)

    def respond(self, body: Json) -> Answer | str:
        prompt = next(m["content"] for m in reversed(body["messages"]) if m["role"] == "user")
        if prompt in GREETINGS:
            return "Hello! How can I help you today?"
        self.calls += 1
        text, label = max((q for q in self.questions if prompt.endswith(q.text)), key=_length)
        if self.tool_call and body["messages"][-1]["role"] != "tool":
            return Answer(None, "tool_calls", [self.tool_call(label)])
        return self.answers[label][zlib.crc32(text.encode()) % len(self.answers[label])]


@dataclass(frozen=True)
class Setup:
    url: str
    cache: BaseCache
    advised: bool  # with the one extra line that the docs give for this kind of application

    def model(self, **options: Any) -> ChatOpenAI:
        return ChatOpenAI(model=MODEL, base_url=self.url, api_key=SecretStr("none"), **options)


# The applications. Each yields its answer to each question, in order.


def support_chat(setup: Setup, traffic: Traffic) -> Iterator[str]:
    """A third of the customers greet first, and one question in five follows an earlier one."""
    prompt = ChatPromptTemplate([("system", BANK), ("placeholder", "{history}"), ("human", "{q}")])
    chain, chance = prompt | setup.model(), random.Random(0)
    history: list[Any] = []

    def say(text: str) -> str:
        reply = chain.invoke({"history": history, "q": text})
        history.extend([("human", text), reply])
        return reply.text

    for question, _ in traffic.questions:
        if chance.random() > 1 / 5:
            history.clear()
            if chance.random() < 1 / 3:
                say(chance.choice(GREETINGS))
        yield say(question)


def rag_chain(setup: Setup, traffic: Traffic) -> Iterator[str]:
    pages = [answers[0] for answers in traffic.answers.values()]
    retriever: Runnable[str, Any] = InMemoryVectorStore.from_texts(pages, MiniLM()).as_retriever()
    if setup.advised:
        retriever = cached_retriever(retriever, setup.cache)
    inputs = RunnableParallel(
        context=retriever | (lambda found: "\n\n".join(page.page_content for page in found)),
        question=RunnablePassthrough(),
    )
    prompt = ChatPromptTemplate.from_template(
        "Answer the question from the context alone.\n\nContext:\n{context}\n\nQuestion: {question}"
    )
    chain = inputs | prompt | setup.model() | StrOutputParser()
    return (chain.invoke(question) for question, _ in traffic.questions)


def langgraph_agent(setup: Setup, traffic: Traffic) -> Iterator[str]:
    def search_help_centre(query: str) -> str:
        """Find the help centre's article on a subject."""
        return traffic.answers[query.replace(" ", "_")][0]

    agent: Runnable[Any, Any] = create_agent(
        setup.model(), [search_help_centre], system_prompt=BANK
    )
    for question, _ in traffic.questions:
        answer = "The agent failed."  # as it does when a cache replays a call that was answered
        with suppress(GraphRecursionError, KeyError):
            state = agent.invoke({"messages": [question]}, {"recursion_limit": 4})
            answer = state["messages"][-1].text
        yield answer


def llamaindex_agent(setup: Setup, traffic: Traffic) -> Iterator[str]:
    def run_sql(sql: str) -> str:
        """Run a read-only SQL query."""
        return str(zlib.crc32(sql.encode()))

    async def ask(question: str, database: str) -> str:
        system = f"You answer questions about the {database} database. Use run_sql to look."
        return str(
            await FunctionAgent(llm=llm, tools=[run_sql], system_prompt=system).run(question)
        )

    llm = CachedLLM(OpenAI(MODEL, api_base=setup.url, api_key="none"), setup.cache)
    with asyncio.Runner() as runner:
        for question, label in traffic.questions:
            yield runner.run(ask(question, label.partition(": ")[0]))


def batch_notebook(setup: Setup, traffic: Traffic) -> Iterator[str]:
    prompt = ChatPromptTemplate.from_template(
        "Label this customer's message with its intent. Reply with the label only.\n\n{message}"
    )
    chain = prompt | setup.model(temperature=0) | StrOutputParser()
    messages = [{"message": message} for message, _ in traffic.questions]
    for run in (messages[: len(messages) // 2], messages[len(messages) // 2 :]):
        yield from chain.batch(run, {"max_concurrency": 2})


APPLICATIONS = [support_chat, rag_chain, langgraph_agent, llamaindex_agent, batch_notebook]
ADVICE = {
    "rag_chain": "cached_retriever",
    "langgraph_agent": "read_only_tools",
    "llamaindex_agent": "read_only_tools",
}


def traffic_of(data: Path, most: int) -> dict[str, Traffic]:
    """Nothing here was fitted on, and only the notebook's second run repeats a row."""
    banking = _shuffled(datasets.banking77(data, "test"))
    written = datasets.json_rows(datasets.HELD_OUT / "banking77-answers.jsonl")
    articles = {row["intent"]: row["answers"] for row in written}

    pages = datasets.json_rows(data / "covid-faq.jsonl")
    faq = {page["question"].strip(): [page["answer"]] for page in pages}
    pairs = [pair for pair in datasets.covid_pairs(data) if pair.same and pair.a.strip() in faq]
    covid = {text: Labelled(text, a.strip()) for a, b, _ in pairs for text in (a, b)}

    databases = sorted(datasets.spider(data, fitted=False).items())[::8]
    spider = _shuffled([row for _, rows in databases for row in rows])[:most]
    sql = {label: label.partition(": ")[2] for _, label in spider}
    results = {label: [f"The query gives {zlib.crc32(sql[label].encode())}."] for label in sql}

    insurance = datasets.dstc11(data, fitted=False)["insurance"]
    messages = [row for row in insurance if not datasets.in_fitted_part(row.text, 40)]
    messages = messages[: most // 4]
    return {
        "support_chat": Traffic(banking[:most], articles),
        "rag_chain": Traffic(_shuffled(list(covid.values()))[:most], faq),
        "langgraph_agent": Traffic(
            banking[-most // 2 :],
            articles,
            lambda label: ("search_help_centre", {"query": label.replace("_", " ")}),
        ),
        "llamaindex_agent": Traffic(
            spider, results, lambda label: ("run_sql", {"sql": sql[label]})
        ),
        "batch_notebook": Traffic(messages * 2, {m.label: [m.label.split()[1]] for m in messages}),
    }


class MiniLM(Embeddings):
    """The model that SemCache embeds with. Remembering its vectors only saves time."""

    embed = staticmethod(memoized(LocalEmbeddings().embed_query))

    def embed_query(self, text: str) -> list[float]:
        return self.embed(text)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(map(self.embed, texts))


def contenders(
    name: str, redis_url: str, options: dict[str, Any]
) -> Iterator[tuple[str, BaseCache, bool]]:
    yield "SemCache()", SemCache(":memory:", **options), False
    if advice := ADVICE.get(name):
        policy = Policy(read_only_tools=TOOLS if advice == "read_only_tools" else [])
        yield f"SemCache with {advice}", SemCache(":memory:", policy=policy, **options), True
    if name != "llamaindex_agent":  # LangChain's caches do not serve it
        yield "LangChain's exact cache", InMemoryCache(), False
        index = f"applications-{uuid4().hex}"
        yield (
            "langchain-redis",
            RedisSemanticCache(MiniLM(), redis_url, name=index, prefix=index),
            False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--only", choices=[app.__name__ for app in APPLICATIONS])
    parser.add_argument("--questions", type=int, default=1000, help="the most for one application")
    parser.add_argument("--no-peers", action="store_true", help="run only SemCache")
    parser.add_argument("--patient", action="store_true", help="no lookup times out under load")
    parser.add_argument("--reasons", action="store_true", help="say why SemCache missed")
    arguments = parser.parse_args()
    traffics, notes = traffic_of(arguments.data, arguments.questions), []
    options = {"timeout": 30} if arguments.patient else {}

    print(
        "| Application | Questions | Cache | Calls saved | Wrong answers |\n|---|---|---|---|---|"
    )
    with redis_with_search() as redis_url, OpenAIServer() as api:
        for application in APPLICATIONS:
            name, traffic = application.__name__, traffics[application.__name__]
            if arguments.only not in (None, name):
                continue
            for title, cache, advised in contenders(name, redis_url, options):
                if arguments.no_peers and not isinstance(cache, SemCache):
                    break
                api.respond, traffic.calls = traffic.respond, 0
                set_llm_cache(cache)
                answers = list(application(Setup(api.url, cache, advised), traffic))
                if isinstance(cache, SemCache):
                    cache.core.flush()  # audits call the model too
                    notes.append((f"{name}, {title}", cache.stats()))
                    cache.core.close()
                print(f"| {name} | {len(answers):,} | {title} | {_score(traffic, answers)} |")
    for title, stats in notes if arguments.reasons else ():
        print(f"\n{title}")
        for kind, reasons in {"": stats.reasons, "not stored: ": stats.not_stored}.items():
            for reason, times in Counter(reasons).most_common(8):
                print(f"{times:6}  {kind}{reason}")


def _score(traffic: Traffic, answers: Sequence[str]) -> str:
    needed = len(answers) * (2 if traffic.tool_call else 1)
    labels = [label for _, label in traffic.questions]
    wrong = sum(a not in traffic.answers[label] for a, label in zip(answers, labels, strict=True))
    return f"{1 - traffic.calls / needed:.1%} | {wrong} ({wrong / len(answers):.1%})"


def _shuffled(rows: list[Labelled]) -> list[Labelled]:
    return random.Random(0).sample(rows, len(rows))


def _length(question: Labelled) -> int:
    return len(question.text)


if __name__ == "__main__":
    main()
