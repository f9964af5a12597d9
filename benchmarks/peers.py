"""Other semantic caches at their default distances, with the same MiniLM, on the same Redis."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.embeddings import Embeddings
from langchain_core.outputs import Generation
from langchain_redis import RedisSemanticCache
from redisvl.extensions.cache.llm import SemanticCache
from redisvl.utils.vectorize import CustomVectorizer, HFTextVectorizer
from tqdm import tqdm

from benchmarks.datasets import Labelled
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import MINILM

Ask = Callable[[str], str | None]


class _SameVectors(Embeddings):
    def __init__(self, vectorizer: Any) -> None:
        self._vectorizer = vectorizer
        self.ahead: dict[str, list[float]] = {}  # made in batches, to fill the cache quickly

    def embed_query(self, text: str) -> list[float]:
        return self.ahead.pop(text, None) or list(self._vectorizer.embed(text))

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(map(self.embed_query, texts))


def filled_peers(url: str, stored: Sequence[Labelled]) -> dict[str, Ask]:
    theirs = HFTextVectorizer(MINILM.repo)
    model = MiniLM(MINILM.locate())
    ours = CustomVectorizer(lambda text, **_: model(text).tolist())
    plain, plugged = (
        SemanticCache(name, vectorizer=vectorizer, redis_url=url)
        for name, vectorizer in {"redisvl": theirs, "plugged": ours}.items()
    )
    langchain = RedisSemanticCache(same := _SameVectors(theirs), url, name="langchain")
    vectors = theirs.embed_many([row.text for row in stored], batch_size=64)
    for (text, label), vector in zip(tqdm(stored, "Peers", disable=None), vectors, strict=True):
        for cache in (plain, plugged):
            cache.store(text, label, vector)
        same.ahead[text] = vector
        langchain.update(text, "model", [Generation(text=label)])

    def checking(cache: Any) -> Ask:
        return lambda question: next((hit["response"] for hit in cache.check(question)), None)

    return {
        "RedisVL": checking(plain),
        "RedisVL, our embedder": checking(plugged),
        "langchain-redis": lambda q: next(
            (g.text for g in langchain.lookup(q, "model") or ()), None
        ),
    }
