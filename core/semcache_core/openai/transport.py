"""An httpx transport that answers Chat Completions and Responses from the cache.

It lies below the client's hooks and authentication, so it sees what the provider would see.
"""

import functools
import inspect
import json
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from semcache_core.adapters import (
    Exchange,
    Reported,
    Steps,
    arun,
    call,
    connection_of,
    control_in,
    lasting_headers,
    prompt_cache_key,
    reported_finish,
    run,
    server_cookies,
    token_identity,
    usage_in,
    without_spend,
)
from semcache_core.cache import SemanticCache
from semcache_core.openai import chat, responses
from semcache_core.types import Reply, Request

Json = dict[str, Any]
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\r)|(?<=\r\n\r\n)")
_OF_ENCODED_BODY = ("content-encoding", "content-length", "transfer-encoding")
_SIGNS_BODY = re.compile(r"signature|digest|content-(md5|sha256)|x-amz-date")

_token: ContextVar[object] = ContextVar("semcache_provided_token", default=None)
_exchanges: ContextVar[list["HttpExchange"]] = ContextVar("semcache_http_exchanges")


def noting_tokens(provider: Callable[[], Any]) -> Callable[[], Any]:
    """Only a provider's token counts by its claims. One that a caller passes may be forged."""

    async def awaited(token: Awaitable[str]) -> object:
        _token.set(await token)
        return _token.get()

    @functools.wraps(provider)
    def provide() -> Any:
        _token.set(token := provider())
        return awaited(token) if inspect.isawaitable(token) else token

    return provide


@contextmanager
def exchanges_made() -> Iterator[list["HttpExchange"]]:
    reset = _exchanges.set([])
    try:
        yield _exchanges.get()
    finally:
        _exchanges.reset(reset)


@dataclass(frozen=True)
class Transport:
    client: Any
    library: Any  # httpx2 or httpx
    cache: SemanticCache
    prefix_cache: bool
    inner: Any

    def handle_request(self, request: Any) -> Any:
        return run(self._answer(request, self.inner.handle_request, "read"))

    async def handle_async_request(self, request: Any) -> Any:
        return await arun(self._answer(request, self.inner.handle_async_request, "aread"))

    def _answer(self, request: Any, send: Callable[[Any], Any], read: str) -> Steps[Any]:
        api = next((a for a in (chat, responses) if request.url.path.endswith(a.PATH)), None)
        if not (api and request.method == "POST"):
            return (yield from call(lambda: send(request)))
        exchange = HttpExchange(self, api, request)
        _exchanges.get([]).append(exchange)

        def ask_again() -> Steps[Json]:
            response = yield from call(lambda: send(request))
            content = yield from call(getattr(response, read))
            if not _is_stream(response):
                return dict(json.loads(content))
            return dict(api.assemble(list(filter(None, map(_data, _EVENT_END.split(content))))))

        if (hit := (yield from exchange.begin(ask_again))) is not None:
            headers, content = yield from exchange.replay(hit)
            return self._response(exchange, headers, content=content)
        try:
            if body := (yield from exchange.amended_body()):
                how = {"headers": _plain(request.headers), "extensions": request.extensions}
                request = self.library.Request("POST", request.url, content=body, **how)
            response = yield from call(lambda: send(request))
            if response.status_code != 200:
                exchange.abandon()
                return response
            kept = {"headers": _plain(response.headers), "extensions": response.extensions}
            if _is_stream(response):  # the relay now ends the exchange
                relay = _relay_for(self.library)(response, exchange)
                return self._response(exchange, stream=relay, **kept)
            content = yield from call(getattr(response, read))
            content = yield from exchange.received(content)
            return self._response(exchange, content=content, **kept)
        except BaseException:
            exchange.abandon()
            raise

    def _response(self, exchange: "HttpExchange", headers: Any, **parts: Any) -> Any:
        response = self.library.Response(200, headers=headers, **parts)
        response.headers["x-semcache"] = exchange.details["outcome"]
        return response


class HttpExchange(Exchange[Json]):
    """One request. `api` is the module that knows its wire format."""

    def __init__(self, transport: Transport, api: Any, sent: Any) -> None:
        super().__init__(transport.cache)
        self._transport, self._api, self._sent = transport, api, sent
        self._body: Json = {}
        self._events: list[Any] = []
        self.has_stopped = False

    def describe(self) -> Steps[Request]:
        sent, body = self._sent, json.loads(self._sent.content)
        request: Request = self._api.request(body)
        self._body = body
        settings = {k: v for k, v in body.items() if k not in self._api.PROMPT_KEYS}
        headers = lasting_headers(sent.headers, server_cookies(self._transport.client))
        if (token := _token.get()) and (who := token_identity(token)) != token:
            headers |= {k: who for k, v in headers.items() if v in (token, f"Bearer {token}")}
        # A transport of the application's own may add credentials below us.
        below = yield from connection_of(SimpleNamespace(transport=self._transport.inner), {})
        return replace(
            request,
            model=body.get("model"),
            endpoint=[str(sent.url), headers, below.facts or None],
            host=sent.url.host,
            control=control_in(sent.headers),
            parameters={**settings, **request.parameters},
        )

    def restore(self, stored: Any) -> Json:
        whole = self._api.of_text(stored, self._body) if isinstance(stored, str) else stored
        return dict(self._api.fresh(whole, self._body))

    def mark(self, answer: Json, details: Json) -> None:
        if details["hit"]:
            self._api.drop_reasoning(answer, self.quotes_another)
        answer["semcache"] = details

    def to_reply(self, answer: Json) -> tuple[Reply, Sequence[Reported]]:
        reply, reported = self._api.reply(answer)
        no_usage = self._api.NO_USAGE | (without_spend(answer).get("usage") or {})
        format_ = None if reply.tool_calls else self.request.output_schema
        if format_ and not all(_fits(text, format_) for text in reply.texts):
            reply = replace(reply, finish="failed")
        kept = {**reply.answer, "usage": no_usage}
        return replace(reply, answer=kept, usage=usage_in(answer.get("usage"))), reported

    def replay(self, answer: Json) -> Steps[tuple[dict[str, str], bytes]]:
        """The headers and body of a hit."""
        if self._api is responses and self._body.get("store") is not False:
            yield from self.keep_note(answer["id"], responses.transcript(self._body, answer))
        kind, content = (
            ("text/event-stream", "".join(self._api.events(answer, self._body)))
            if self._body.get("stream")
            else ("application/json", json.dumps(answer))
        )
        return {"content-type": kind, "x-request-id": answer["id"]}, content.encode()

    def amended_body(self) -> Steps[bytes | None]:
        """What to send on a miss, or None to send the request as it is."""
        if not self._body or any(map(_SIGNS_BODY.search, self._sent.headers)):
            return None
        body = dict(self._body)
        # The provider has never seen a hit, so a request that continues one must spell it out.
        if str(previous := body.get("previous_response_id")).startswith(responses.ID_PREFIX):
            earlier = yield from self.recall_note(str(previous))
            body = responses.continued(body, earlier) if earlier else body
        if self._transport.prefix_cache and not body.get("prompt_cache_key"):
            body["prompt_cache_key"] = prompt_cache_key(self.request)
        return None if body == self._body else json.dumps(body).encode()

    def received(self, content: bytes) -> Steps[bytes]:
        """Store a plain reply, and return it with the details."""
        answer = _json(content)
        yield from self.finish(lambda: answer, streamed=False)
        return json.dumps(answer).encode() if isinstance(answer, dict) else content

    def received_event(self, event: bytes) -> Steps[bytes]:
        """Take in one event of a stream, and return it with the details."""
        if data := _data(event):
            self._events.append(data)
        # A reader may stop at the last event, and never ask for the end of the body.
        if self._api.is_last(data):
            yield from self.end_of_stream()
        if not (isinstance(data, dict) and ("choices" in data or data.get("response"))):
            return event
        # The SDK parses structured output at the finish reason, and may yet reject it.
        if not self.request.output_schema and reported_finish(data.get("choices")) == "complete":
            self.has_stopped = True
        self.mark(data.get("response") or data, self.details)
        others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
        return b"\n".join([*others, b"data: " + json.dumps(data).encode(), b"\n"])

    def end_of_stream(self) -> Steps[None]:
        events, self._events = self._events, []
        return self.finish(lambda: self._api.assemble(events), streamed=True)


class _Relay:
    """Passes a streamed reply on, event by event, and shows each to the exchange."""

    def __init__(self, response: Any, exchange: HttpExchange) -> None:
        self._response, self._exchange = response, exchange
        self._unread = bytearray()
        self._events: deque[bytes] = deque()
        self._unopened = ExitStack()
        self._unopened.enter_context(exchange.handing_over())

    def __iter__(self) -> Iterator[bytes]:
        self._unopened.close()
        for data in self._response.iter_bytes():
            self._split(data)
            while self._events:
                passed = run(self._next())
                with self._exchange.handing_over():
                    yield passed
        yield run(self._rest())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._unopened.close()
        async for data in self._response.aiter_bytes():
            self._split(data)
            while self._events:
                passed = await arun(self._next())
                with self._exchange.handing_over():
                    yield passed
        yield await arun(self._rest())

    def close(self) -> None:
        self._exchange.abandon()
        self._response.close()

    async def aclose(self) -> None:
        self._exchange.abandon()
        await self._response.aclose()

    def __del__(self) -> None:
        self._exchange.abandon()

    def _split(self, data: bytes) -> None:
        self._unread += data
        if _EVENT_END.search(self._unread, len(self._unread) - len(data)):
            *events, self._unread[:] = _EVENT_END.split(bytes(self._unread))
            self._events += events

    def _next(self) -> Steps[bytes]:
        """One event or, since many readers leave at the finish reason, all that came with it."""
        passed = yield from self._exchange.received_event(self._events.popleft())
        while self._events and self._exchange.has_stopped:
            passed += yield from self._exchange.received_event(self._events.popleft())
        return passed

    def _rest(self) -> Steps[bytes]:
        rest = yield from self._exchange.received_event(bytes(self._unread))
        yield from self._exchange.end_of_stream()
        return rest


@functools.cache
def _relay_for(library: Any) -> type[_Relay]:
    return type("Relay", (_Relay, library.SyncByteStream, library.AsyncByteStream), {})


def _data(event: bytes) -> Any:
    lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
    return _json(b"\n".join(lines))


def _json(content: bytes) -> Any:
    """What the content says or, if it is not JSON, the content itself."""
    try:
        return json.loads(content)
    except ValueError:
        return content


def _is_stream(response: Any) -> bool:
    return "event-stream" in response.headers.get("content-type", "")


def _plain(headers: Any) -> list[tuple[bytes, bytes]]:
    return [(k, v) for k, v in headers.raw if k.decode().lower() not in _OF_ENCODED_BODY]


def _fits(text: str, format_: Json) -> bool:
    """An application that parses the reply by itself never tells us of a failure."""
    schema = format_.get("json_schema", format_).get("schema", {})
    try:
        # An empty registry, so that a reference in the schema is never fetched.
        return Draft202012Validator(schema, registry=Registry()).is_valid(json.loads(text))
    except ValueError:
        return False
