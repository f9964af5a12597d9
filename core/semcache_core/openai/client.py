"""Puts the cache between an openai client and its own HTTP client."""

import importlib
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from openai import AsyncOpenAI, OpenAI

from semcache_core.adapting.exchange import core_of
from semcache_core.cache import SemanticCache
from semcache_core.concurrency.steps import Steps, arun, call, run
from semcache_core.errors import SetupError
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
    name, proxy = (
        ("AsyncClient", _AsyncProxy) if isinstance(client, AsyncOpenAI) else ("Client", _SyncProxy)
    )
    # The SDK accepts httpx2 and httpx, and checks which of the two a client is an instance of.
    base = next(
        c for c in type(inner).__mro__ if c.__name__ == name and c.__module__.startswith("httpx")
    )
    library = importlib.import_module(base.__module__.partition(".")[0])
    http_client = type(f"Cached{name}", (proxy, base), {})(
        inner, library, core_of(cache), prefix_cache
    )
    wrapped: Any = client.with_options(http_client=http_client)
    return wrapped  # type: ignore[no-any-return]


class _Proxy:
    """Has no connections or settings of its own: all that it sends goes through `inner`."""

    def __init__(self, inner: Any, library: Any, cache: SemanticCache, prefix_cache: bool) -> None:
        self.inner, self._library, self._cache, self._prefix_cache = (
            inner,
            library,
            cache,
            prefix_cache,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def build_request(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.build_request(*args, **kwargs)

    def _steps(self, request: Any, options: dict[str, Any], tee: type, read: str) -> Steps[Any]:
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
            if response.status_code == 200 and "event-stream" in response.headers.get(
                "content-type", ""
            ):
                base = getattr(
                    self._library, "AsyncByteStream" if read == "aread" else "SyncByteStream"
                )
                stream, exchange = type("Tee", (tee, base), {})(response, exchange), None
                return self._library.Response(
                    200,
                    headers=_plain(response.headers),
                    stream=stream,
                    request=request,
                    extensions=response.extensions,
                )
            if response.status_code == 200:
                yield from call(getattr(response, read))
                yield from exchange.finish(response.json, streamed=False)
            return response
        finally:
            if exchange:
                exchange.abandon()

    def _ask_unstreamed(self, request: Any, body: Callable[[], bytes]) -> Steps[Any]:
        response = yield from call(partial(self.inner.send, self._with_body(request, body())))
        return response.raise_for_status().json()

    def _with_body(self, request: Any, body: bytes) -> Any:
        headers, extensions = _plain(request.headers), request.extensions
        return self._library.Request(
            request.method, request.url, headers=headers, content=body, extensions=extensions
        )


class _SyncProxy(_Proxy):
    def send(self, request: Any, **options: Any) -> Any:
        return run(self._steps(request, options, _SyncTee, "read"))

    def close(self) -> None:
        self.inner.close()


class _AsyncProxy(_Proxy):
    async def send(self, request: Any, **options: Any) -> Any:
        return await arun(self._steps(request, options, _AsyncTee, "aread"))

    async def aclose(self) -> None:
        await self.inner.aclose()


class _Tee:
    """Passes a streamed response on as it comes, and shows it to the exchange."""

    def __init__(self, response: Any, exchange: HttpExchange) -> None:
        self._response, self._exchange = response, exchange

    def __del__(self) -> None:
        self._exchange.abandon()


class _SyncTee(_Tee):
    def __iter__(self) -> Iterator[bytes]:
        for data in self._response.iter_bytes():
            run(self._exchange.receive(data))
            yield data
        run(self._exchange.end_of_stream())

    def close(self) -> None:
        self._exchange.abandon()
        self._response.close()


class _AsyncTee(_Tee):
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
