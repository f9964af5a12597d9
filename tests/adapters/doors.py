"""Every way into the cache, each reduced to: ask a question over a document, get text."""

import asyncio
import inspect
from contextlib import nullcontext

import openai
from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough
from langchain_openai import ChatOpenAI
from llama_index.core.base.base_retriever import BaseRetriever as LlamaRetriever
from llama_index.core.llms import ChatMessage
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.llms.openai import OpenAI as LlamaOpenAI

from langchain_semcache import SemCache, cached, cached_retriever
from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core import asking
from semcache_core.openai import wrap

TEMPLATE = "Answer from the context.\n\nContext: {context}\n\nQuestion: {question}"


class OneDocument(BaseRetriever):
    text: str

    def _get_relevant_documents(self, query):
        return [Document(self.text, id="doc")]


class OneNode(LlamaRetriever):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=self.text))]


def llama(api, **options):
    settings = {"model": "gpt-4o-mini", "api_base": api.url, "api_key": "none", "max_retries": 0}
    return LlamaOpenAI(**settings | options)


def joined(documents):
    return "\n\n".join(document.page_content for document in documents)


def rag_chain(retriever, model):
    inputs = {"context": retriever | joined, "question": RunnablePassthrough()}
    return inputs | ChatPromptTemplate.from_template(TEMPLATE) | model | StrOutputParser()


def langchain_global(cache, api, a, stream, model, document, question):
    chat = ChatOpenAI(
        model=model, base_url=api.url, api_key="none", streaming=stream, cache=SemCache(cache)
    )
    return getattr(rag_chain(OneDocument(text=document), chat), f"{a}invoke")(question), str


def langchain_wrapped(cache, api, a, stream, model, document, question):
    chat = cached(ChatOpenAI(model=model, base_url=api.url, api_key="none"), cache)
    chain = rag_chain(cached_retriever(OneDocument(text=document), cache), chat)
    return getattr(chain, a + ("stream" if stream else "invoke"))(question), str


def langchain_model(cache, api, a, stream, model, document, question):
    chat = cached(ChatOpenAI(model=model, base_url=api.url, api_key="none"), cache)
    method = getattr(chat, a + ("stream" if stream else "invoke"))
    return method([("system", document), ("human", question)]), lambda message: message.text


def llama_llm(cache, api, a, stream, model, document, question):
    messages = [ChatMessage(role="system", content=document), ChatMessage(content=question)]
    method = getattr(CachedLLM(llama(api, model=model), cache), a + "stream_" * stream + "chat")
    return method(messages), lambda r: (r.delta if stream else r.message.content) or ""


def llama_engine(cache, api, a, stream, model, document, question):
    engine = RetrieverQueryEngine.from_args(
        OneNode(document), llm=llama(api, model=model), streaming=stream
    )
    return getattr(CachedQueryEngine(engine, cache), f"{a}query")(
        question
    ), lambda r: getattr(r, "response", r) or ""


def client(cache, api, a, **options):
    kind = openai.AsyncOpenAI if a else openai.OpenAI
    return wrap(kind(base_url=api.url, api_key="none", max_retries=0), cache, **options)


def openai_chat(cache, api, a, stream, model, document, question):
    messages = [{"role": "user", "content": TEMPLATE.format(context=document, question=question)}]
    create = client(cache, api, a).chat.completions.create
    result = create(model=model, messages=messages, stream=stream)
    return result, lambda r: (r.choices[0].delta if stream else r.choices[0].message).content or ""


def openai_responses(cache, api, a, stream, model, document, question):
    create = client(cache, api, a).responses.create
    result = create(model=model, instructions=document, input=question, stream=stream)
    return result, lambda r: getattr(r, "delta", "") if stream else r.output_text


DOORS = [
    langchain_global,
    langchain_wrapped,
    langchain_model,
    llama_llm,
    llama_engine,
    openai_chat,
    openai_responses,
]


def read(
    door,
    cache,
    api,
    asynchronous,
    stream,
    question,
    *,
    model="gpt-4o-mini",
    document="See the manual.",
    on_text=None,
    after=None,
):
    """The answer's text. Reading stops early if `on_text` returns true."""
    texts = []

    def take(text):
        texts.append(text)
        return text and on_text and on_text()

    async def main():
        with asking(question) if door is openai_chat else nullcontext():
            result, text_of = door(
                cache, api, "a" * asynchronous, stream, model, document, question
            )
            result = await result if inspect.isawaitable(result) else result
        result = getattr(result, "response_gen", result)
        if hasattr(result, "__aiter__"):
            async for chunk in result:
                if take(text_of(chunk)):
                    break
        elif hasattr(result, "__next__"):
            any(take(text_of(chunk)) for chunk in result)
        else:
            texts.append(text_of(result))
        if after:
            await after()

    asyncio.run(main())
    return "".join(texts)
