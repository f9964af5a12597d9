"""A loopback stand-in for OpenAI, Azure, Anthropic, Google, Bedrock and Ollama at once.

It records each request whole, so that a test can tell whether a setting reached the wire.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from stand_ins.loopback import JsonHandler, LoopbackServer
from stand_ins.wire import Answer, Json, render

Reply = Json | list[bytes]  # a JSON body, or the pieces of a stream


@dataclass(frozen=True)
class Sent:
    path: str  # with the query
    headers: dict[str, str]
    body: Json


class ProviderServer(LoopbackServer):
    """Answers in the dialect of the path asked. `edit` may change a reply before it is sent."""

    def __init__(self) -> None:
        super().__init__(_Handler)
        self.requests: list[Sent] = []
        self.respond: Callable[[Sent], str] = lambda _: f"Answer number {len(self.requests)}."
        self.edit: Callable[[Any], Reply] = lambda reply: reply
        self.reply_headers: dict[str, str] = {}


class _Handler(JsonHandler):
    server: ProviderServer

    def do_POST(self) -> None:
        sent = Sent(self.path, *self.received())
        self.server.requests.append(sent)
        reply = _reply(self.path.partition("?")[0], sent.body, self.server.respond(sent))
        self._send(self.server.edit(reply))

    def do_GET(self) -> None:
        """Some integrations ask Google for a model's limits when they are made."""
        self._send({"name": self.path, "inputTokenLimit": 100_000, "outputTokenLimit": 8_000})

    def _send(self, reply: Reply) -> None:
        whole = isinstance(reply, dict)
        content = json.dumps(reply).encode() if isinstance(reply, dict) else b"".join(reply)
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if whole else "text/event-stream")
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.reply_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


def _reply(path: str, body: Json, text: str) -> Reply:
    if path.endswith("enerateContent"):
        return [_event(_google(text))] if ":stream" in path else _google(text)
    if path.endswith("/converse"):
        message = {"role": "assistant", "content": [{"text": text}]}
        return {"output": {"message": message}, "stopReason": "end_turn", **_BEDROCK_USAGE}
    if path.endswith("/converse-stream"):
        return list(_bedrock_events(text))
    if path.endswith("/api/show"):
        return {"model_info": {"llama.context_length": 8192}, "capabilities": ["completion"]}
    if path.endswith(("/api/chat", "/api/generate")):
        return _ollama(body, text)
    path = "/messages" if path.endswith("/invoke") else path  # Claude on Bedrock
    if path.endswith("/messages") and body.get("stream"):
        return list(_anthropic_events(body, text))
    reply = render(path, {"model": "deployment", **body}, Answer(text))
    return reply if isinstance(reply, dict) else [piece.encode() for piece in reply]


def _event(data: Json) -> bytes:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def _google(text: str) -> Json:
    content = {"role": "model", "parts": [{"text": text}]}
    usage = {"promptTokenCount": 20, "candidatesTokenCount": 10, "totalTokenCount": 30}
    return {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}


def _ollama(body: Json, text: str) -> Reply:
    def part(text: str, **more: object) -> Json:
        message = {"role": "assistant", "content": text}
        return {"model": body["model"], "message": message, "response": text, **more}

    end = {"done": True, "done_reason": "stop", "prompt_eval_count": 20, "eval_count": 10}
    if not body.get("stream", True):
        return part(text, **end)
    return [f"{json.dumps(line)}\n".encode() for line in (part(text, done=False), part("", **end))]


def _anthropic_events(body: Json, text: str) -> Iterator[bytes]:
    usage = {"input_tokens": 20, "output_tokens": 10}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    events: dict[str, Json] = {
        "message_start": {"message": message | {"content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": text}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn"}, "usage": usage},
        "message_stop": {},
    }
    return (_event({"type": name, **data}) for name, data in events.items())


_BEDROCK_USAGE = {
    "usage": {"inputTokens": 20, "outputTokens": 10, "totalTokens": 30},
    "metrics": {"latencyMs": 1},
}


def _bedrock_events(text: str) -> Iterator[bytes]:
    """In AWS's binary event stream: two lengths, headers and a payload, with checksums."""
    events: dict[str, Json] = {
        "messageStart": {"role": "assistant"},
        "contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": text}},
        "contentBlockStop": {"contentBlockIndex": 0},
        "messageStop": {"stopReason": "end_turn"},
        "metadata": _BEDROCK_USAGE,
    }
    for name, data in events.items():
        headers = b"".join(
            bytes([len(key)]) + key + struct.pack(">BH", 7, len(value)) + value
            for key, value in [(b":event-type", name.encode()), (b":message-type", b"event")]
        )
        payload = json.dumps(data).encode()
        message = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        message += struct.pack(">I", zlib.crc32(message)) + headers + payload
        yield message + struct.pack(">I", zlib.crc32(message))
