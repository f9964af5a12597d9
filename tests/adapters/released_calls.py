"""Calls whose answers release 0.1.0 stored in `released.sqlite`, by running this file."""

import json
import sys

import httpx2
import openai
from llama_index.core.llms import ChatMessage
from llama_index.llms.azure_openai import AzureOpenAI
from llama_index.llms.openai import OpenAI

from llamaindex_semcache import CachedLLM
from semcache_core import SemanticCache
from semcache_core.openai import wrap
from stand_ins.wire import Answer, render

URL = "http://llm.test"


def texts(path, question, answer):
    def respond(request):
        reply = render(request.url.path, json.loads(request.content), Answer(answer))
        return httpx2.Response(200, json=reply)

    shared = {
        "api_key": "none",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(respond)),
    }
    # The default functions would tie the keys to one version of Python.
    llama = shared | {"messages_to_prompt": str, "completion_to_prompt": str}
    azure = {"azure_endpoint": URL, "api_version": "1"}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    with SemanticCache(path, timeout=30, audit_rate=0, clock=lambda: 1_800_000_000.0) as cache:
        for bare in openai.OpenAI(base_url=URL, **shared), openai.AzureOpenAI(**azure, **shared):
            client = wrap(bare, cache)
            yield (
                client.chat.completions.create(model="m", messages=messages)
                .choices[0]
                .message.content
            )
            yield client.responses.create(model="m", input=question).output_text
        for inner in (
            OpenAI("gpt-4o", api_base=URL, **llama),
            AzureOpenAI(engine="a", **azure, **llama),
        ):
            llm = CachedLLM(inner, cache)
            yield llm.chat([ChatMessage(**m) for m in messages], temperature=0).message.content
            yield llm.complete(question).text


if __name__ == "__main__":
    print(*texts(sys.argv[1], "How do I enable two-step verification?", "From the release."))
