"""Puts the cache between an openai client and its own HTTP client."""

import importlib
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from openai import AsyncOpenAI, OpenAI

from semcache_core import SemanticCache, SetupError
from semcache_core.adapters import Steps, arun, call, core_of, run
from semcache_core.openai.exchange import HttpExchange

Client = TypeVar("Client", bound=OpenAI | AsyncOpenAI)
_OF_ENCODED_BODY = ("content-encoding", "content-length", "transfer-encoding")


def wrap(client: Client, cache: object, *, prefix_cache: bool = False) -> Client:
    """A copy of the client whose Chat Completions and Responses go through the cache.

    `prefix_cache` sets `prompt_cache_key` on requests that have none.
    """
    if not isinstance(client, OpenAI | AsyncOpenAI):
        raise SetupError(
            f"wrap takes an OpenAI or AsyncOpenAI client, not {type(client).__name__}."
        )
    inner = client._client.inner if isinstance(client._client, _Proxy) else client._client
    proxy = _AsyncProxy if isinstance(client, AsyncOpenAI) else _SyncProxy
    # The SDK accepts httpx2 and httpx, and checks which of the two a client is an instance of.
    packages = (kind.__module__.partition(".")[0] for kind in type(inner).__mro__)
    library = importlib.import_module(next(p for p in packages if p in ("httpx", "httpx2")))
    kind = type(f"Cached{proxy.base}", (proxy, getattr(library, proxy.base)), {})
    wrapped: Any = client.with_options(
        http_client=kind(inner, library, core_of(cache), prefix_cache)
    )
    return wrapped  # type: ignore[no-any-return]


class _Proxy:
    """Has no connections or settings of its own: all that it sends goes through `inner`."""

    def __init__(self, inner: Any, library: Any, cache: SemanticCache, prefix_cache: bool) -> None:
        self.inner = inner
        self._library = library
        self._cache = cache
        self._prefix_cache = prefix_cache

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.build_request(*args, **kwargs)

    def _steps(self, request: Any, options: dict[str, Any], tee: type["_Tee"]) -> Steps[Any]:
        exchange = HttpExchange.of(self._cache, request, self.inner.auth)
        if exchange is None:
            return (yield from call(partial(self.inner.send, request, **options)))
        fresh = partial(self._ask_unstreamed, request, exchange.unstreamed_body)
        if (hit := (yield from exchange.begin(fresh))) is not None:
            headers, content = yield from exchange.replay(hit)
            response = self._library.Response(
                200, headers=headers, content=content, request=request
            )
            response.elapsed = timedelta()
            return response
        try:
            if body := (yield from exchange.amended_body(prefix_cache=self._prefix_cache)):
                request = self._with_body(request, body)
            response = yield from call(partial(self.inner.send, request, **options))
            if response.status_code == 200:
                if "event-stream" in response.headers.get("content-type", ""):
                    return self._teed(response, exchange, tee)  # which now ends the exchange
                yield from call(getattr(response, tee.read))
                yield from exchange.finish(response.json, streamed=False)
        except BaseException:
            exchange.abandon()
            raise
        exchange.abandon()  # nothing, if it has finished
        return response

    def _teed(self, response: Any, exchange: HttpExchange, tee: type["_Tee"]) -> Any:
        stream = type("Tee", (tee, getattr(self._library, tee.base)), {})(response, exchange)
        return self._library.Response(
            200,
            headers=_plain(response.headers),
            stream=stream,
            request=response.request,
            extensions=response.extensions,
        )

    def _ask_unstreamed(self, request: Any, body: Callable[[], bytes]) -> Steps[Any]:
        response = yield from call(partial(self.inner.send, self._with_body(request, body())))
        return response.raise_for_status().json()

    def _with_body(self, request: Any, body: bytes) -> Any:
        headers, extensions = _plain(request.headers), request.extensions
        return self._library.Request(
            request.method, request.url, headers=headers, content=body, extensions=extensions
        )


class _SyncProxy(_Proxy):
    base = "Client"

    def send(self, request: Any, **options: Any) -> Any:
        return run(self._steps(request, options, _SyncTee))

    def close(self) -> None:
        self.inner.close()


class _AsyncProxy(_Proxy):
    base = "AsyncClient"

    async def send(self, request: Any, **options: Any) -> Any:
        return await arun(self._steps(request, options, _AsyncTee))

    async def aclose(self) -> None:
        await self.inner.aclose()


class _Tee:
    """Passes a streamed response on as it comes, and shows it to the exchange."""

    base: str
    read: str

    def __init__(self, response: Any, exchange: HttpExchange) -> None:
        self._response, self._exchange = response, exchange

    def __del__(self) -> None:
        self._exchange.abandon()


class _SyncTee(_Tee):
    base, read = "SyncByteStream", "read"

    def __iter__(self) -> Iterator[bytes]:
        for data in self._response.iter_bytes():
            run(self._exchange.receive(data))
            yield data
        run(self._exchange.end_of_stream())

    def close(self) -> None:
        self._exchange.abandon()
        self._response.close()


class _AsyncTee(_Tee):
    base, read = "AsyncByteStream", "aread"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._response.aiter_bytes():
            await arun(self._exchange.receive(data))
            yield data
        await arun(self._exchange.end_of_stream())

    async def aclose(self) -> None:
        self._exchange.abandon()
        await self._response.aclose()


def _plain(headers: Any) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.multi_items() if name not in _OF_ENCODED_BODY]
