"""SemCache for LangChain: `set_llm_cache(SemCache())`."""

try:
    import langchain_core  # noqa: F401
except ImportError as error:
    raise ImportError('This needs LangChain: pip install "safe-semcache[langchain]"') from error

from langchain_semcache.cache import SemCache
from langchain_semcache.model import cached
from langchain_semcache.retriever import cached_retriever

__all__ = ["SemCache", "cached", "cached_retriever"]
