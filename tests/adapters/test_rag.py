"""Revalidation and sources, in both frameworks."""

import pytest
from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnablePassthrough
from langchain_openai import OpenAI
from llama_index.core.base.base_retriever import BaseRetriever as LlamaRetriever
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import NodeRelationship, NodeWithScore, RelatedNodeInfo, TextNode

from langchain_semcache import cached, cached_retriever
from llamaindex_semcache import CachedLLM, CachedQueryEngine
from semcache_core import Policy, asking, scope
from tests.adapters.doors import TEMPLATE, OneDocument, llama, rag_chain
from tests.helpers import OTHER, PARAPHRASE, QUESTION


class Library:
    """Each wording finds its own documents."""

    def __init__(self):
        self.texts = {
            "a": f"{QUESTION} In settings.",
            "b": "Codes last a minute.",
            "c": "Use the app.",
        }
        self.ranking = {QUESTION: "ab", PARAPHRASE: "ca", OTHER: "ab"}
        self.forbidden = ""

    def find(self, query):
        return [
            (id_, self.texts[id_])
            for id_ in self.ranking[query]
            if id_ in self.texts and id_ not in self.forbidden
        ]


class Shelf(BaseRetriever):
    library: Library

    def _get_relevant_documents(self, query):
        return [Document(text, metadata={"source": id_}) for id_, text in self.library.find(query)]


class LlamaShelf(LlamaRetriever):
    def __init__(self, library):
        super().__init__()
        self.library = library

    def _retrieve(self, query_bundle):
        return [
            NodeWithScore(
                node=TextNode(
                    text=text, relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=id_)}
                )
            )
            for id_, text in self.library.find(query_bundle.query_str)
        ]


@pytest.fixture
def library():
    return Library()


@pytest.fixture(params=["LangChain", "LlamaIndex"])
def pipeline(request, library, chat, api, do):
    def build(cache, revalidating=True):
        if request.param == "LangChain":
            shelf = Shelf(library=library)
            chain = rag_chain(cached_retriever(shelf, cache) if revalidating else shelf, chat())
            return lambda question: do(chain, "invoke", question)
        llm = llama(api) if revalidating else CachedLLM(llama(api), cache)
        engine = RetrieverQueryEngine.from_args(LlamaShelf(library), llm=llm)
        engine = CachedQueryEngine(engine, cache) if revalidating else engine
        return lambda question: str(do(engine, "query", question))

    return build


def numbers(answers):
    return [int(answer[-2]) for answer in answers]


def test_a_paraphrase_hits_though_it_would_retrieve_other_documents(install, any_store, pipeline):
    cache = install(**any_store)
    assert numbers(map(pipeline(cache), [QUESTION, PARAPHRASE, OTHER, PARAPHRASE])) == [1, 1, 2, 1]
    assert (cache.stats().requests, cache.stats().entries) == (4, 2)


def test_without_revalidation_a_paraphrase_needs_the_same_documents(core, pipeline, library):
    ask = pipeline(core, revalidating=False)
    assert numbers(map(ask, [QUESTION, PARAPHRASE, OTHER])) == [1, 2, 3]
    library.ranking[PARAPHRASE] = "ab"
    assert numbers([ask(PARAPHRASE)]) == [1]


@pytest.mark.parametrize(
    "change",
    [
        lambda library: library.texts.update(b="Codes last an hour."),
        lambda library: library.texts.pop("b"),
        lambda library: setattr(library, "forbidden", "b"),
        lambda library: library.ranking.update({QUESTION: "ba"}),
    ],
    ids=["edited", "deleted", "not permitted", "outranked"],
)
def test_a_changed_document_is_a_miss_answered_for_the_callers_wording(
    core, pipeline, library, api, change
):
    ask = pipeline(core)
    assert numbers(map(ask, [QUESTION, PARAPHRASE])) == [1, 1]
    change(library)
    assert numbers([ask(PARAPHRASE)]) == [2]
    prompt = api.requests[-1]["messages"][-1]["content"]
    assert "Use the app." in prompt and PARAPHRASE in prompt and "Codes" not in prompt
    assert numbers([ask(QUESTION)]) == [3]


@pytest.mark.parametrize("revalidating", [True, False])
def test_retrieved_documents_become_sources(core, pipeline, revalidating):
    ask = pipeline(core, revalidating)
    ask(QUESTION)
    assert (core.invalidate(source="c"), core.invalidate(source="b")) == (0, 1)
    assert numbers([ask(QUESTION)]) == [2]


def test_a_failing_cache_still_retrieves(core, pipeline):
    ask = pipeline(core)
    core.close()
    assert numbers(map(ask, [QUESTION, QUESTION])) == [1, 2]


@pytest.mark.parametrize(
    "shape", ["raw documents", "assigned", "system context", "string LLM", "batch"]
)
def test_ordinary_chains_need_only_the_cache_line(core, chat, api, shape):
    retriever = OneDocument(text="It's\nin the manual.")
    prompt = ChatPromptTemplate.from_template(TEMPLATE)
    inputs = {"context": retriever, "question": RunnablePassthrough()}
    if shape == "assigned":
        inputs = {"question": RunnablePassthrough()} | RunnablePassthrough.assign(
            context=(lambda x: x["question"]) | retriever
        )
    if shape == "system context":
        prompt = ChatPromptTemplate(
            [("system", "Answer from this:\n{context}"), ("human", "{question}")]
        )
    chain = inputs | prompt | chat().with_retry()
    if shape == "string LLM":
        chain = (
            inputs
            | PromptTemplate.from_template(TEMPLATE)
            | OpenAI(base_url=api.url, api_key="none")
        )
    for questions in ([QUESTION, OTHER], [OTHER, PARAPHRASE]):
        chain.batch(questions) if shape == "batch" else list(map(chain.invoke, questions))
    assert (core.stats().exact, core.stats().semantic, core.invalidate(source="doc")) == (1, 1, 2)


@pytest.mark.parametrize(
    "template",
    [
        "Translate into French: {question}",
        "Is this question polite?\n{question}",
        "Context: none.\nIs this polite? {text}",
    ],
)
def test_a_template_that_works_on_the_wording_is_exact_only(core, chat, template):
    chain = ChatPromptTemplate.from_template(template) | chat()
    assert numbers(chain.invoke(q).text for q in (QUESTION, PARAPHRASE, QUESTION)) == [1, 2, 1]


@pytest.mark.parametrize("policy", [Policy(), Policy.unscreened()])
def test_a_prompt_built_by_hand_is_exact_only_until_its_question_is_named(install, chat, policy):
    install(policy=policy)

    def ask(question, context="See the manual."):
        return chat().invoke(TEMPLATE.format(context=context, question=question)).text

    def ask_naming(question, *context):
        with asking(question):
            return ask(question, *context)

    assert numbers(map(ask, [QUESTION, PARAPHRASE, QUESTION])) == [1, 2, 1]
    assert numbers(
        [ask_naming(QUESTION), ask_naming(PARAPHRASE), ask_naming(QUESTION, "Edited.")]
    ) == [3, 3, 4]


def test_a_callers_configured_filter_reaches_the_retriever(cache, do):
    retriever = cached_retriever(
        OneDocument(text="public").configurable_fields(text=ConfigurableField("text")), cache
    )
    configs = [{"configurable": {"text": text}} for text in ("acme's", "globex's")]
    assert do(retriever, "invoke", QUESTION, configs[0])[0].page_content == "acme's"
    assert [
        found[0].page_content for found in do(retriever, "batch", [PARAPHRASE] * 2, configs)
    ] == ["acme's", "globex's"]


def test_documents_given_to_a_template_are_sources_and_the_question_may_recur(core, chat):
    chain = ChatPromptTemplate.from_template("{question}\n" + TEMPLATE) | chat()
    documents = [Document("See the manual.", id="doc")]
    assert numbers(
        chain.invoke({"context": documents, "question": q}).text for q in (QUESTION, PARAPHRASE)
    ) == [1, 1]
    assert core.invalidate(source="doc") == 1


def test_a_stream_read_after_its_scope_has_ended_is_shared_with_nobody(cache, chat):
    chain = rag_chain(OneDocument(text="Text."), cached(chat(), cache))
    texts = []
    for tenant in "ab":
        with scope(tenant=tenant):
            stream = chain.stream(QUESTION)
        texts.append("".join(stream))
    assert (numbers(texts), cache.stats().entries) == ([1, 2], 0)
