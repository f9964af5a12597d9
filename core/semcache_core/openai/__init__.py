"""SemCache for the openai client: `client = wrap(OpenAI(), cache)`."""

try:
    import openai  # noqa: F401
except ImportError as error:
    raise ImportError('This needs openai: pip install "safe-semcache[openai]"') from error

from semcache_core.openai.client import wrap

__all__ = ["wrap"]
