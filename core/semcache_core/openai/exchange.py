"""One HTTP request to Chat Completions or Responses."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from jsonschema import Draft202012Validator
from referencing import Registry

from semcache_core import Reply, Request, SemanticCache
from semcache_core.adapters import (
    Exchange,
    Reported,
    Steps,
    lasting_headers,
    prompt_cache_key,
    usage_in,
    without_spend,
)
from semcache_core.openai import chat, responses

Json = dict[str, Any]
_EVENT_END = re.compile(rb"\r?\n\r?\n")


class HttpExchange(Exchange[Json]):
    def __init__(self, cache: SemanticCache, api: Any, body: Json, endpoint: object) -> None:
        super().__init__(cache)
        self._api, self._body, self._endpoint = api, body, endpoint
        self._unread = bytearray()
        self._events: list[bytes] = []

    @classmethod
    def of(cls, cache: SemanticCache, request: Any, auth: object) -> Self | None:
        """None for a request to any other endpoint."""
        api = next((a for a in (chat, responses) if request.url.path.endswith(a.PATH)), None)
        if not (
            api and request.method == "POST" and "json" in request.headers.get("content-type", "")
        ):
            return None
        headers = lasting_headers(request.headers)
        return cls(cache, api, json.loads(request.content), [str(request.url), headers, auth])

    def describe(self) -> Request:
        request: Request = self._api.request(self._body)
        settings = {k: v for k, v in self._body.items() if k not in self._api.PROMPT_KEYS}
        return replace(
            request,
            model=self._body.get("model"),
            endpoint=self._endpoint,
            parameters={**settings, **request.parameters},
        )

    def restore(self, stored: Any) -> Json:
        whole = self._api.of_text(stored, self._body) if isinstance(stored, str) else stored
        fresh: Json = self._api.fresh(whole, self._body)
        return fresh

    def mark(self, answer: Json, details: dict[str, Any]) -> None:
        answer["semcache"] = details

    def to_reply(self, answer: Json) -> tuple[Reply, Sequence[Reported]]:
        reply, reported = self._api.reply(answer)
        kept = {
            **reply.answer,
            "usage": self._api.NO_USAGE | (without_spend(answer).get("usage") or {}),
        }
        format_ = None if reply.tool_calls else self.request.output_schema
        if format_ and not all(_fits(text, format_) for text in reply.texts):
            reply = replace(reply, finish="failed")
        return replace(reply, answer=kept, usage=usage_in(answer.get("usage"))), reported

    def replay(self, answer: Json) -> Steps[tuple[dict[str, str], bytes]]:
        """The headers and body of a hit."""
        if self._api is responses and self._body.get("store") is not False:
            yield from self.keep_note(answer["id"], responses.transcript(self._body, answer))
        headers = {"x-semcache": answer["semcache"]["outcome"], "x-request-id": answer["id"]}
        if not self._body.get("stream"):
            return headers | {"content-type": "application/json"}, json.dumps(answer).encode()
        events = "".join(self._api.events(answer, self._body))
        return headers | {"content-type": "text/event-stream"}, events.encode()

    def amended_body(self, *, prefix_cache: bool) -> Steps[bytes | None]:
        """What to send on a miss, or None to send the request as it is."""
        body = dict(self._body)
        # The provider has never seen a hit, so a request that continues one must spell it out.
        if str(previous := body.get("previous_response_id")).startswith(responses.ID_PREFIX):
            earlier = yield from self._path.failing_open(self._path.notes.recall(str(previous)))
            body = responses.continued(body, earlier) if earlier else body
        if prefix_cache and not body.get("prompt_cache_key"):
            body["prompt_cache_key"] = prompt_cache_key(self.request)
        return None if body == self._body else json.dumps(body).encode()

    def unstreamed_body(self) -> bytes:
        return json.dumps(
            {k: v for k, v in self._body.items() if not k.startswith("stream")}
        ).encode()

    def receive(self, data: bytes) -> Steps[None]:
        self._unread += data
        if b"\n" not in data:
            return
        *events, self._unread[:] = _EVENT_END.split(self._unread)
        self._events += events
        # A reader may stop at the last event, and never ask for the end of the body.
        if events and self._api.LAST_EVENT.search(events[-1]):
            yield from self.end_of_stream()

    def end_of_stream(self) -> Steps[None]:
        return self.finish(lambda: self._api.assemble(self._decoded()), streamed=True)

    def _decoded(self) -> list[Json]:
        payloads = (b"".join(re.findall(rb"(?m)^data: ?(.*)", event)) for event in self._events)
        return [json.loads(data) for data in payloads if data.strip() not in (b"", b"[DONE]")]


def _fits(text: str, format_: Json) -> bool:
    """We are not told when the client fails to parse a reply, so we check it ourselves."""
    schema = format_.get("json_schema", format_).get("schema", {})
    try:
        # An empty registry, so that a reference in the schema is never fetched.
        return Draft202012Validator(schema, registry=Registry()).is_valid(json.loads(text))
    except ValueError:
        return False
