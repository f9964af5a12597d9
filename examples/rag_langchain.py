"""An ordinary LangChain RAG chain with the cache added. It needs no key: the API is a stand-in."""

from langchain_core.documents import Document
from langchain_core.globals import set_llm_cache
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from langchain_semcache import SemCache, cached_retriever
from stand_ins.embeddings import LocalEmbeddings
from stand_ins.faq import Faq, stand_in_model
from stand_ins.openai_server import OpenAIServer

PROMPT = ChatPromptTemplate.from_template(
    "Answer the question from the context alone.\n\nContext:\n{context}\n\nQuestion: {question}"
)


def joined(documents: list[Document]) -> str:
    return "\n\n".join(document.page_content for document in documents)


faq = Faq.from_arguments(__doc__)
store = InMemoryVectorStore(LocalEmbeddings())
store.add_texts(list(faq.texts.values()), ids=list(faq.texts))

cache = faq.cache()
set_llm_cache(SemCache(cache))
retriever = cached_retriever(store.as_retriever(search_kwargs={"k": 4}), cache)

with OpenAIServer(stand_in_model) as api:
    model = ChatOpenAI(model="stand-in", base_url=api.url, api_key=SecretStr("none"))
    inputs = RunnableParallel(context=retriever | joined, question=RunnablePassthrough())
    chain = inputs | PROMPT | model | StrOutputParser()
    faq.score(cache, chain.invoke, edit=lambda id_, text: store.add_texts([text], ids=[id_]))
