"""Embeddings for the LangChain examples' vector stores, with no key."""

from langchain_core.embeddings import Embeddings

from stand_ins.faq import embed


class LocalEmbeddings(Embeddings):
    def embed_query(self, text: str) -> list[float]:
        return embed(text)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(map(embed, texts))
