"""What an exact hit costs through each adapter: python -m benchmarks.adapters

Each stands beside a floor. LangChain's is a hit in its own `InMemoryCache`. That of `CachedLLM` is
an LLM that returns a fixed response, and that of `wrap` is the openai client over a transport that
returns fixed bytes. All are medians of processor time, in milliseconds.
"""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import httpx2
from langchain_core.caches import InMemoryCache
from langchain_openai import ChatOpenAI
from llama_index.core.llms import ChatMessage, ChatResponse
from llama_index.llms.openai import OpenAI as LlamaOpenAI
from openai import AsyncOpenAI, OpenAI

from benchmarks.quality import print_head, print_row
from langchain_semcache import SemCache, cached
from llamaindex_semcache import CachedLLM
from semcache_core import SemanticCache
from semcache_core.openai import wrap

QUESTION = {"role": "user", "content": "How do I export a report?"}
ANSWER = {"role": "assistant", "content": "Open the File menu and choose Export."}
COMPLETION = {"choices": [{"index": 0, "message": ANSWER, "finish_reason": "stop"}]}
MODEL, URL, ROUNDS = "gpt-4o-mini", "http://llm.test", 40
Messages = list[Any]


class Fixed(LlamaOpenAI):
    def chat(self, messages: Any, **kwargs: Any) -> ChatResponse:
        return ChatResponse(message=ChatMessage(**ANSWER))

    async def achat(self, messages: Any, **kwargs: Any) -> ChatResponse:
        return self.chat(messages)


def cases() -> Iterator[tuple[str, Messages, dict[str, Any]]]:
    yield "One question", [QUESTION], {}
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcde"}}
    for times in (1, 10):
        turns = [
            {"role": role, "content": f"This is turn {number}, about the settings{more}."}
            for number in range(50 * times)
            for role, more in [("user", ""), ("assistant", " of the product, with an answer" * 3)]
        ]
        manual = " ".join(f"Section {n} explains one more menu." for n in range(6000 * times))
        tools = [
            {"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}}
            for n in range(50 * times)
        ]
        yield f"{len(turns):,} turns", [*turns, QUESTION], {}
        yield f"{50_000 * times:,} tokens", [{"role": "system", "content": manual}, QUESTION], {}
        yield f"{len(tools)} tools", [QUESTION], {"tools": tools}


def connected(respond: Callable[[Any], Any]) -> tuple[dict[str, Any], Any]:
    """The options of a client that `respond` answers, and an async HTTP client for the same."""
    transport = httpx2.MockTransport(respond)
    own = {"base_url": URL, "api_key": "none", "http_client": httpx2.Client(transport=transport)}
    return own, httpx2.AsyncClient(transport=transport)


def interfaces(
    cache: SemanticCache, messages: Messages, extra: dict[str, Any], run: Callable[[Any], object]
) -> dict[str, list[Callable[[], object]]]:
    """For each, a call through the cache and then, if it has one, its floor."""

    def both(name: str, plain: list[Any], awaited: list[Any], asked: Messages) -> dict[str, Any]:
        calls = [partial(method, asked, **extra) for method in (*plain, *awaited)]
        return {name: calls[:2], f"{name}, async": [lambda c=c: run(c()) for c in calls[2:]]}

    def create(client: Any) -> Any:
        return lambda asked, **more: client.chat.completions.create(
            model=MODEL, messages=asked, **more
        )

    own, ahttp = connected(lambda _: httpx2.Response(200, json=COMPLETION))
    client, aclient = OpenAI(**own), AsyncOpenAI(**own | {"http_client": ahttp})
    chat_model = partial(ChatOpenAI, model=MODEL, http_async_client=ahttp, **own)
    models = chat_model(cache=SemCache(cache)), chat_model(cache=InMemoryCache())
    own = {"model": MODEL, "api_base": URL, "api_key": "none", "http_client": own["http_client"]}
    llms = CachedLLM(LlamaOpenAI(**own, async_http_client=ahttp), cache), Fixed(**own)
    chat = [ChatMessage(**message) for message in messages]
    plain = [create(wrap(client, cache)), create(client)]
    streaming = cached(chat_model(), cache)
    return {
        **both("LangChain", [m.invoke for m in models], [m.ainvoke for m in models], messages),
        **both("LlamaIndex", [m.chat for m in llms], [m.achat for m in llms], chat),
        **both("`wrap`", plain, [create(wrap(aclient, cache)), create(aclient)], messages),
        "LangChain, streamed": [lambda: list(streaming.stream(messages, **extra))],
        "LlamaIndex, streamed": [lambda: list(llms[0].stream_chat(chat, **extra))],
        "`wrap`, streamed": [lambda: list(plain[0](messages, stream=True, **extra))],
    }


def milliseconds(calls: list[Callable[[], object]], rounds: int = ROUNDS) -> list[float]:
    """The median of each, taken in turn so that load falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            started = time.process_time()
            call()
            taken.append(time.process_time() - started)
    return [1000 * statistics.median(taken) for taken in times]


def main() -> None:
    columns = {}
    for case, messages, extra in cases():
        with SemanticCache(":memory:", timeout=30) as cache, asyncio.Runner() as runner:
            found = interfaces(cache, messages, extra, runner.run)
            columns[case] = {name: milliseconds(calls) for name, calls in found.items()}
            assert cache.stats().exact >= len(found) * (ROUNDS - 1), cache.stats().reasons
    print_head("A hit / the floor, ms", *columns)
    for name in found:
        print_row([name, *(" / ".join(f"{t:.1f}" for t in c[name]) for c in columns.values())])


if __name__ == "__main__":
    main()
