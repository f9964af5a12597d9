"""What `CachedLLM` stores of a response, and how it gives it back."""

import copy
import json
import pickle
import tracemalloc

import pytest
from llama_index.core.extractors import KeywordExtractor
from llama_index.core.ingestion import IngestionCache, IngestionPipeline
from llama_index.core.llms import (
    ChatMessage,
    CompletionResponse,
    CustomLLM,
    LLMMetadata,
)
from llama_index.core.program import LLMTextCompletionProgram
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import TextNode
from llama_index.llms.anthropic import Anthropic
from llama_index.llms.azure_openai import AzureOpenAI
from llama_index.llms.bedrock_converse import BedrockConverse
from llama_index.llms.google_genai import GoogleGenAI
from llama_index.llms.openai import OpenAI
from pydantic import BaseModel

from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core.types import find_details
from stand_ins import providers
from tests.adapters.doors import OneNode, llama
from tests.adapters.test_llamaindex_identity import plain, provider  # noqa: F401
from tests.adapters.test_openai_replies import chunk
from tests.helpers import PARAPHRASE, QUESTION

# ruff: noqa: F811 (an imported fixture)
ASKED = [ChatMessage(content=QUESTION)]


def events(*chunks):
    return [f"data: {data}\n\n".encode() for data in [*map(json.dumps, chunks), "[DONE]"]]


def test_a_hit_keeps_the_citations_in_raw_and_nothing_of_the_first_call(provider, cache):
    provider.edit = lambda reply: reply | {"citations": ["manual"], "prompt": QUESTION, "user": "a"}
    llm = CachedLLM(plain(OpenAI, provider.url), cache)
    miss, hit = llm.chat(ASKED), llm.chat([ChatMessage(content=PARAPHRASE)])
    assert hit.raw.citations == hit.raw["citations"] == miss.raw.citations == ["manual"]
    assert (hit.raw.choices[0].message.content, hit.raw.usage.total_tokens) == (
        miss.message.content,
        0,
    )
    assert QUESTION not in repr(hit) and not {"id", "user"} & hit.raw.keys()


def test_a_hit_keeps_an_integrations_own_fields(provider, cache):
    citation = {"type": "char_location", "cited_text": "See.", "document_index": 0}
    block = {"type": "text", "text": "In settings.", "citations": [citation]}
    provider.edit = lambda reply: reply | {"content": [block]}
    miss, hit = (CachedLLM(plain(Anthropic, provider.url), cache).chat(ASKED) for _ in range(2))
    assert hit.citations == miss.citations != [] and len(provider.requests) == 1


def test_a_thoughts_signature_survives_as_bytes(provider, cache):
    def signed(reply):
        reply["candidates"][0]["content"]["parts"][0]["thoughtSignature"] = "//79"
        return reply

    provider.edit = signed
    miss, hit = (CachedLLM(plain(GoogleGenAI, provider.url), cache).chat(ASKED) for _ in range(2))
    assert hit.message.additional_kwargs["thought_signatures"] == [b"\xff\xfe\xfd"]
    assert hit.message.blocks == miss.message.blocks and len(provider.requests) == 1


def test_a_streamed_hit_has_the_thinking_then_the_text_and_the_citations(provider, cache):
    provider.edit = lambda _: events(
        chunk(top={"citations": ["manual"]}, reasoning_content="Let me think."),
        *(chunk(content=text) for text in ("In ", "the ", "settings.")),
        chunk("stop", content=""),
    )
    llm = CachedLLM(plain(OpenAI, provider.url), cache)
    _, hit = (list(llm.stream_chat(ASKED)) for _ in range(2))
    assert [(c.additional_kwargs.get("thinking_delta"), c.delta) for c in hit] == [
        ("Let me think.", ""),
        (None, "In the settings."),
    ]
    assert hit[-1].raw.citations == ["manual"]


@pytest.mark.parametrize(
    ("late", "entries"),
    [
        (chunk("content_filter"), 0),  # the integration drops a chunk without a delta
        (chunk("content_filter", content=""), 0),
        (chunk(annotations=[{"type": "url_citation"}]), 0),
        (chunk(), 1),
    ],
)
@pytest.mark.parametrize("a", ["", "a"])
async def test_what_follows_the_models_stop_counts(provider, cache, late, entries, a):
    provider.edit = lambda _: events(
        chunk("stop", content="In settings."), late, *[chunk(content="")] * 4
    )
    llm = CachedLLM(plain(AzureOpenAI, provider.url), cache)
    chunks = [c async for c in await llm.astream_chat(ASKED)] if a else list(llm.stream_chat(ASKED))
    assert (chunks[-1].message.content, cache.stats().entries) == ("In settings.", entries)


def test_a_truncated_bedrock_stream_is_not_stored(provider, cache, monkeypatch):
    dumps = json.dumps
    monkeypatch.setattr(
        providers.json, "dumps", lambda *a, **k: dumps(*a, **k).replace("end_turn", "max_tokens")
    )
    list(CachedLLM(plain(BedrockConverse, provider.url), cache).stream_chat(ASKED))
    assert cache.stats().not_stored == {"the answer was truncated": 1}


class Talker(CustomLLM):
    metadata = property(lambda self: LLMMetadata(model_name="talker"))

    def complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError

    def stream_complete(self, prompt, formatted=False, **kwargs):
        for words in range(1, 4001):
            yield CompletionResponse(text="word " * words, delta="word ")


def test_a_long_stream_is_not_held_once_for_each_chunk(cache):
    stream = CachedLLM(Talker(), cache).stream_complete(QUESTION)
    next(stream)
    tracemalloc.start()
    for _ in range(3999):
        next(stream)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2_000_000  # all the chunks together are 40 MB


class Steps(BaseModel):
    menu: list[str]


def test_a_retry_asks_the_model_after_a_program_could_not_parse_the_answer(cache, api):
    api.respond = lambda body: '{"menu": ["A"]}' if len(api.requests) > 1 else '{"wrong": 1}'
    program = LLMTextCompletionProgram.from_defaults(
        output_cls=Steps, prompt_template_str=QUESTION, llm=CachedLLM(llama(api), cache)
    )
    with pytest.raises(ValueError, match="menu"):
        program()
    assert [program().menu, program().menu, len(api.requests)] == [["A"], ["A"], 2]


def test_a_pipeline_tells_two_cached_llms_apart(cache, api):
    api.respond, steps = lambda body: body["model"], IngestionCache()
    for model in ("gpt-4o", "gpt-4o-mini"):
        extractor = KeywordExtractor(llm=CachedLLM(llama(api, model=model), cache))
        pipeline = IngestionPipeline(transformations=[extractor], cache=steps)
        [node] = pipeline.run(nodes=[TextNode(text="Text.", id_="a")])
        assert node.metadata["excerpt_keywords"] == model


@pytest.mark.parametrize("streaming", [False, True])
def test_a_query_engines_response_has_the_details(cache, api, streaming):
    bare = RetrieverQueryEngine.from_args(OneNode("Text."), llm=llama(api), streaming=streaming)
    responses = []
    for question in (QUESTION, PARAPHRASE, "What is my balance?"):
        responses.append(CachedQueryEngine(bare, cache).query(question))
        str(responses[-1])
    miss, hit, bypass = map(find_details, responses)
    assert [d["outcome"] for d in (miss, hit, bypass)] == ["miss", "semantic", "bypass"]
    assert miss["entry_id"] == hit["entry_id"] is not None


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_shares_the_cache(make, on_file, api, copied):
    llm = CachedLLM(llama(api), cache := make(**on_file))
    other = copied(llm)
    text = llm.complete(QUESTION).text
    cache.flush()
    assert (other.complete(QUESTION).text, other.model) == (text, "gpt-4o-mini")


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_thinking_that_quotes_the_first_asker_reaches_no_other(provider, cache, kind):
    def thinking(reply, thought="They want to enable two-step verification."):
        if kind is OpenAI:
            reply["choices"][0]["message"]["reasoning_content"] = thought
        else:
            reply["content"].insert(0, {"type": "thinking", "thinking": thought, "signature": "s"})
        return reply

    provider.edit = thinking
    llm = CachedLLM(plain(kind, provider.url), cache)
    _, same, other = (llm.chat([ChatMessage(content=q)]) for q in (QUESTION, QUESTION, PARAPHRASE))
    assert other.message.content == same.message.content == "Answer number 1."
    assert "to enable" in same.message.blocks[0].content and "to enable" not in repr(other)
