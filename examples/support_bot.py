"""A streaming, multi-tenant RAG support bot on Redis, from shadow mode to the kill switch.

It needs no key or server: it starts its own Redis, and the model is a stand-in.
"""

import asyncio
import re
import tempfile
from pathlib import Path
from typing import Any
from uuid import uuid4

import redis
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig, RunnableParallel, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from langchain_semcache import SemCache, cached, cached_retriever
from semcache_core import SemanticCache, calibrate
from stand_ins.embeddings import LocalEmbeddings
from stand_ins.openai_server import OpenAIServer
from stand_ins.redis_server import redis_with_search
from stand_ins.wire import Json

HELP_CENTRES = {
    "acme": {
        "acme/export": "To export a report, choose Export in the File menu.",
        "acme/warranty": "The warranty runs for two years.",
        "acme/invite": "To invite a teammate, press Invite under People.",
    },
    "globex": {
        "globex/export": "To export a report, press Download above the chart.",
        "globex/warranty": "The warranty runs for ninety days.",
    },
}
PROMPT = ChatPromptTemplate.from_template(
    "Answer the question from the context alone.\n\nContext:\n{context}\n\nQuestion: {question}"
)
EXPORT = "How do I export a report?"
WARRANTY = "What is your warranty policy?"
INVITE = "How do I invite a teammate?"


def joined(documents: list[Document]) -> str:
    return "\n\n".join(document.page_content for document in documents)


def quote_best_page(body: Json) -> str:
    return str(re.findall(r"Context:\n(.*)", body["messages"][-1]["content"])[0])


class Bot:
    def __init__(self, api: OpenAIServer, **options: Any) -> None:
        # The long timeout keeps this walk repeatable on a busy machine.
        self.cache = SemanticCache(require=["tenant"], timeout=30, **options)
        model = ChatOpenAI(model="stand-in", base_url=api.url, api_key=SecretStr("none"))
        self.model = cached(model, SemCache(self.cache))  # set_llm_cache would not see streams
        self.pages = {tenant: InMemoryVectorStore(LocalEmbeddings()) for tenant in HELP_CENTRES}
        for tenant, pages in HELP_CENTRES.items():
            self.pages[tenant].add_texts(list(pages.values()), ids=list(pages))

    async def ask(self, tenant: str, user: str, question: str) -> None:
        search = self.pages[tenant].as_retriever(search_kwargs={"k": 2})
        retriever = cached_retriever(search, self.cache, name=tenant)
        inputs = RunnableParallel(context=retriever | joined, question=RunnablePassthrough())
        print(f"  {tenant} {user}: {question} -> ", end="")
        # The tenant keeps answers apart. The user only labels them, for erasure.
        config: RunnableConfig = {"metadata": {"tenant": tenant, "user": user}}
        details: dict[str, Any] = {}
        async for chunk in (inputs | PROMPT | self.model).astream(question, config):
            details = chunk.response_metadata.get("semcache", details)
            print(chunk.text, end="", flush=True)
        print(f"\n    {details['outcome']}: {details['reason']}")


def records_holding(text: str, url: str, namespace: str) -> int:
    """Asks Redis itself, since the cache's own word would prove little."""
    with redis.Redis.from_url(url) as client:
        keys = client.scan_iter(f"{namespace}:*", _type="hash")
        return sum(text in str(client.hgetall(key)) for key in keys)


async def main(url: str, api: OpenAIServer) -> None:
    namespace = f"support-bot-{uuid4().hex}"

    print("1. Shadow mode")
    bot = Bot(api, url=url, namespace=namespace, shadow=True)
    with bot.cache as cache:
        await bot.ask("acme", "user-1", EXPORT)
        await bot.ask("acme", "user-2", EXPORT)
        await bot.ask("acme", "user-3", "How can I export a report?")
        await cache.aflush()  # the comparisons with fresh answers run in the background
        stats = cache.stats()
        print(f"  matched {stats.match_rate:.0%}, served {stats.hit_rate:.0%}")
        print(f"  model calls: {len(api.requests)}; false hits: {stats.false_hit_rate}")

    print("2. Calibrate")
    result = calibrate(Path(__file__).with_name("pairs.csv"), max_traps=0.01)
    print(f"  serves {result.paraphrases_served:.0%} of paraphrases", end=", ")
    print(f"{result.traps_served:.0%} of traps; enough pairs to be sure: {result.enough_pairs}")
    with tempfile.TemporaryDirectory() as folder:
        result.save_policy(policy := Path(folder) / "policy.json")
        bot = Bot(api, url=url, namespace=namespace, policy=policy)

    with bot.cache as cache:
        print("3. Turn it on")
        await bot.ask("acme", "user-2", EXPORT)  # shadow mode has warmed the store
        await bot.ask("acme", "user-1", WARRANTY)
        await bot.ask("acme", "user-3", "Could you describe your warranty policy?")
        await bot.ask("globex", "user-4", WARRANTY)

        print("4. Correct a document")
        bot.pages["acme"].add_texts(["The warranty runs for three years."], ids=["acme/warranty"])
        await bot.ask("acme", "user-1", WARRANTY)  # new content misses, with no invalidation
        await bot.ask("acme", "user-2", WARRANTY)

        print("5. Erase a user")
        await bot.ask("acme", "user-5", INVITE)
        await cache.aflush()  # answers are written after the response has gone
        before = [records_holding(text, url, namespace) for text in (INVITE, "user-5")]
        print(f"  entries erased: {await cache.ainvalidate(tenant='acme', user='user-5')}")
        for text, count in zip((INVITE, "user-5"), before, strict=True):
            print(f"  records with {text!r}: {count}, now {records_holding(text, url, namespace)}")

        print("6. The kill switch")
        cache.disable()
        await bot.ask("acme", "user-2", WARRANTY)
        cache.enable()
        await bot.ask("acme", "user-2", WARRANTY)


if __name__ == "__main__":
    with redis_with_search() as redis_url, OpenAIServer(quote_best_page) as server:
        asyncio.run(main(redis_url, server))
