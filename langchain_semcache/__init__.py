"""SemCache for LangChain: `set_llm_cache(SemCache())`."""

try:
    import langchain_core  # noqa: F401
except ImportError as error:
    raise ImportError('This needs LangChain: pip install "safe-semcache[langchain]"') from error

from langchain_semcache.cache import SemCache

__all__ = ["SemCache"]
