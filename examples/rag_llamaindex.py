"""An ordinary LlamaIndex query engine with the cache added. The API is a keyless stand-in."""

from llama_index.core import Document, Settings, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.llms.openai import OpenAI

from llamaindex_semcache import CachedQueryEngine
from stand_ins.faq import Faq, embed, stand_in_model
from stand_ins.openai_server import OpenAIServer


class LocalEmbedding(BaseEmbedding):
    def _get_text_embedding(self, text: str) -> list[float]:
        return embed(text)

    def _get_query_embedding(self, query: str) -> list[float]:
        return embed(query)

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return embed(query)


faq = Faq.from_arguments(__doc__)
Settings.embed_model = LocalEmbedding()
Settings.chunk_size = 4096  # one node for each answer
index = VectorStoreIndex.from_documents([Document(text=t, id_=i) for i, t in faq.texts.items()])
cache = faq.cache()

with OpenAIServer(stand_in_model) as api:
    Settings.llm = OpenAI(model="gpt-4o-mini", api_base=api.url, api_key="none")
    # `index.as_retriever()` would go on searching only the nodes that the index has now.
    retriever = VectorIndexRetriever(index, similarity_top_k=4)
    engine = CachedQueryEngine(RetrieverQueryEngine.from_args(retriever), cache)
    faq.score(
        cache,
        ask=lambda question: str(engine.query(question)),
        edit=lambda id_, text: index.update_ref_doc(Document(text=text, id_=id_)),
    )
