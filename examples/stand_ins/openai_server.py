"""A loopback stand-in for the OpenAI API, and for Anthropic's Messages. No model is behind it."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from stand_ins.wire import Answer, Json, render


class OpenAIServer:
    """Answers each request body with `respond`, and keeps the bodies in `requests`."""

    def __init__(self, respond: Callable[[Json], Answer | str] | None = None) -> None:
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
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
        owner = self.server.owner
        owner.requests.append(body)
        owner.headers.append({name.lower(): value for name, value in self.headers.items()})
        answer = owner.respond(body)
        answer = Answer(answer) if isinstance(answer, str) else answer
        failed = answer.status != 200
        reply = (
            {"error": {"message": "a stand-in failure"}}
            if failed
            else render(self.path, body, answer)
        )
        self.send_response(answer.status)
        self.send_header(
            "Content-Type", "application/json" if isinstance(reply, dict) else "text/event-stream"
        )
        self.end_headers()
        with suppress(ConnectionError):  # the client may leave early
            for number, piece in enumerate(
                [json.dumps(reply)] if isinstance(reply, dict) else reply
            ):
                self.wfile.write(piece.encode())
                if answer.midway and number == 4:
                    answer.midway()

    def log_message(self, format: str, *args: Any) -> None:
        pass
