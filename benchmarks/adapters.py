"""What `wrap` and `CachedLLM` add to an exact hit: python -m benchmarks.adapters

The floor for `wrap` is the openai client over a transport that returns fixed bytes. The floor for
`CachedLLM` is an LLM that returns a fixed response. "Core" is a lookup of the same `Request`,
and "Added" is the rest of a hit's time. All are medians of processor time, in milliseconds.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx2
from llama_index.core.llms import ChatMessage, ChatResponse
from llama_index.llms.openai import OpenAI as LlamaOpenAI
from openai import OpenAI
from tabulate import tabulate

from llamaindex_semcache import CachedLLM
from semcache_core import Request, SemanticCache
from semcache_core.openai import wrap

QUESTION = {"role": "user", "content": "How do I export a report?"}
ANSWER = {"role": "assistant", "content": "Open the File menu and choose Export."}
COMPLETION = {"choices": [{"index": 0, "message": ANSWER, "finish_reason": "stop"}]}
MODEL = "gpt-4o-mini"


class Fixed(LlamaOpenAI):
    def chat(self, messages: Any, **kwargs: Any) -> ChatResponse:
        return ChatResponse(message=ChatMessage(**ANSWER))


def cases() -> dict[str, tuple[list[dict[str, str]], dict[str, Any]]]:
    turns = [
        {"role": role, "content": f"This is turn {number}, about the settings of the product."}
        for number in range(50)
        for role in ("user", "assistant")
    ]
    manual = " ".join(f"Section {n} explains one more menu of the product." for n in range(4500))
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcde"}}
    tools = [
        {"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}}
        for n in range(50)
    ]
    return {
        "One question": ([QUESTION], {}),
        "100 turns": ([*turns, QUESTION], {}),
        "50,000 tokens": ([{"role": "system", "content": manual}, QUESTION], {}),
        "50 tools": ([QUESTION], {"tools": tools}),
    }


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """The median of each, taken in turn so that load falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(200):
        for call, taken in zip(calls, times, strict=True):
            started = time.process_time()
            call()
            taken.append(time.process_time() - started)
    return [1000 * statistics.median(taken) for taken in times]


def main() -> None:
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=COMPLETION))
    http: Any = httpx2.Client(transport=transport)
    client = OpenAI(base_url="http://llm.test", api_key="none", http_client=http)
    options: dict[str, Any] = {"model": MODEL, "api_base": "http://llm.test", "api_key": "none"}
    rows = []
    for name, (messages, extra) in cases().items():
        with SemanticCache(":memory:", audit_rate=0, timeout=30) as cache:
            system = next((m["content"] for m in messages if m["role"] == "system"), None)
            history = messages[bool(system) : -1]
            request = Request(QUESTION["content"], MODEL, system, history, parameters=extra)
            cache.store(request, ANSWER["content"])
            chat = [ChatMessage(**message) for message in messages]
            llms = Fixed(**options), CachedLLM(LlamaOpenAI(**options, http_client=http), cache)
            core, *times = milliseconds(
                partial(cache.lookup, request),
                *(
                    partial(c.chat.completions.create, model=MODEL, messages=messages, **extra)
                    for c in (client, wrap(client, cache))
                ),
                *(partial(llm.chat, chat, **extra) for llm in llms),
            )
            assert cache.stats().exact == 200 + 2 * 199
        for adapter, (floor, hit) in {"wrap": times[:2], "CachedLLM": times[2:]}.items():
            rows.append([name, adapter, floor, hit, core, hit - floor - core])
    print(tabulate(rows, ["Request", "Adapter", "Floor", "Hit", "Core", "Added"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
