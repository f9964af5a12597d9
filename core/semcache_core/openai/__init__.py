"""SemCache for the openai client: `client = wrap(OpenAI(), cache)`."""

import functools
import importlib
from typing import Any, TypeVar

try:
    from openai import AsyncOpenAI, OpenAI
except ImportError as error:
    raise ImportError('This needs openai: pip install "safe-semcache[openai]"') from error

from semcache_core.adapters import Steps, arun, call, core_of, run
from semcache_core.openai.transport import Transport, exchanges_made, noting_tokens
from semcache_core.types import SetupError

__all__ = ["wrap"]

Client = TypeVar("Client", bound=OpenAI | AsyncOpenAI)


def wrap(client: Client, cache: object, *, prefix_cache: bool = False) -> Client:
    """A copy of the client whose Chat Completions and Responses go through the cache.

    `prefix_cache` sets `prompt_cache_key` on requests that have none.
    """
    if not isinstance(client, OpenAI | AsyncOpenAI):
        raise SetupError(
            f"wrap takes an OpenAI or AsyncOpenAI client, not {type(client).__name__}."
        )
    original: Any = getattr(client._client, "uncached", client._client)
    # The SDK accepts clients of httpx2 and of httpx, whose types do not mix.
    packages = (kind.__module__.partition(".")[0] for kind in type(original).__mro__)
    library = importlib.import_module(next(p for p in packages if p in ("httpx", "httpx2")))
    http: Any = object.__new__(_with_transport(original.__class__))
    http.__dict__, http.uncached = vars(original), original
    http.around = functools.partial(Transport, original, library, core_of(cache), prefix_cache)
    wrapped: Any = client.with_options(http_client=http)
    wrapped.__class__ = _forgetting(wrapped.__class__)
    for name in ("_api_key_provider", "_azure_ad_token_provider"):
        if provider := getattr(wrapped, name, None):
            setattr(wrapped, name, noting_tokens(provider))
    return wrapped  # type: ignore[no-any-return]


@functools.cache
def _with_transport(kind: Any) -> Any:
    """A second face of an HTTP client: the same settings and connections, behind the cache.

    A new client with `transport=` would lose the user's proxies, mounts, hooks and cookies.
    """

    class Cached(kind):  # type: ignore[misc]
        __slots__ = ("around", "uncached")

        def _transport_for_url(self, url: object) -> Any:
            return self.around(super()._transport_for_url(url))

        def __del__(self) -> None:
            """The SDK's own client would close the connections, which the original may need."""

    return Cached


@functools.cache
def _forgetting(kind: Any) -> Any:
    """A client that forgets an answer which it cannot parse, so that a retry asks the model."""
    if hasattr(kind, "_forgets"):
        return kind

    def steps(client: object, *args: Any, **kwargs: Any) -> Steps[Any]:
        with exchanges_made() as exchanges:
            try:
                return (yield from call(lambda: kind.request(client, *args, **kwargs)))
            except ValueError:  # as Pydantic's and JSON's errors are
                for exchange in exchanges:
                    yield from exchange.forget()
                raise

    def request(client: object, *args: Any, **kwargs: Any) -> Any:
        return (arun if isinstance(client, AsyncOpenAI) else run)(steps(client, *args, **kwargs))

    return type(kind.__name__, (kind,), {"request": request, "_forgets": True})
