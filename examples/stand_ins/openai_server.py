"""A loopback stand-in for the OpenAI API. No model is behind it."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from uuid import uuid4

Json = dict[str, Any]


@dataclass
class Answer:
    text: str | None
    finish: str | None = "stop"  # None: the server gives no reason, or cuts its stream
    tool_calls: list[tuple[str, Json]] = field(default_factory=list)
    refusal: str | None = None
    status: int = 200


class OpenAIServer:
    """Answers each request body with `respond`, and keeps the bodies in `requests`."""

    def __init__(self, respond: Callable[[Json], Answer | str] | None = None) -> None:
        self.requests: list[Json] = []
        self.respond = respond or (lambda body: f"Answer number {len(self.requests)}.")
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    owner: OpenAIServer


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.owner.requests.append(body)
        answer = self.server.owner.respond(body)
        answer = Answer(answer) if isinstance(answer, str) else answer
        head: Json = {"id": f"chatcmpl-{uuid4().hex}", "created": 0, "model": body["model"]}
        if answer.status != 200:
            self._send(answer.status, json.dumps({"error": {"message": "a stand-in failure"}}))
        elif self.path.endswith("/embeddings"):
            self._send(200, json.dumps({"data": [{"embedding": _letter_counts(body["input"])}]}))
        elif body.get("stream"):
            events = "".join(f"data: {json.dumps(head | c)}\n\n" for c in _chunks(answer))
            self._send(
                200, events + ("data: [DONE]\n\n" if answer.finish else ""), "text/event-stream"
            )
        else:
            self._send(200, json.dumps(head | _completion(body, answer)))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


_USAGE = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}


def _completion(body: Json, answer: Answer) -> Json:
    choice: Json = {"finish_reason": answer.finish}
    if "prompt" in body:
        count = len(body["prompt"]) if isinstance(body["prompt"], list) else 1
        choice |= {"text": answer.text}
    else:
        count = body.get("n", 1)
        message = {"role": "assistant", "content": answer.text, "refusal": answer.refusal}
        choice |= {"message": message | _tool_calls(answer)}
    choices = [choice | {"index": index} for index in range(count)]
    return {"object": "chat.completion", "choices": choices, "usage": _USAGE}


def _chunks(answer: Answer) -> list[Json]:
    text = answer.text or ""
    deltas: list[Json] = [{"role": "assistant", "content": ""} | _tool_calls(answer)]
    deltas += [{"content": text[start : start + 5]} for start in range(0, len(text), 5)]
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    if answer.finish:
        choices.append({"index": 0, "delta": {}, "finish_reason": answer.finish})
    return [{"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]


def _tool_calls(answer: Answer) -> Json:
    calls = [
        {
            "index": index,
            "id": f"call_{uuid4().hex}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(answer.tool_calls)
    ]
    return {"tool_calls": calls} if calls else {}


def _letter_counts(text: str | list[str]) -> list[float]:
    letters = "".join(text).lower()
    return [float(letters.count(letter)) for letter in "abcdefghijklmnopqrstuvwxyz"]
