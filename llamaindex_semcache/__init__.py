"""SemCache for LlamaIndex: `CachedLLM` and `CachedQueryEngine`."""

try:
    import llama_index.core  # noqa: F401
except ImportError as error:
    raise ImportError('This needs LlamaIndex: pip install "safe-semcache[llamaindex]"') from error

from llamaindex_semcache.engine import CachedQueryEngine
from llamaindex_semcache.llm import CachedLLM

__all__ = ["CachedLLM", "CachedQueryEngine"]
