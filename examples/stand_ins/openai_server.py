"""A loopback stand-in for the OpenAI API, and for Anthropic's Messages. No model is behind it."""

import json
from collections.abc import Callable
from contextlib import suppress

from stand_ins.loopback import JsonHandler, LoopbackServer
from stand_ins.wire import Answer, Json, render


class OpenAIServer(LoopbackServer):
    """Answers each request body with `respond`, and keeps the bodies in `requests`."""

    def __init__(self, respond: Callable[[Json], Answer | str] | None = None) -> None:
        super().__init__(_Handler, "/v1")
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.respond = respond or (lambda body: f"Answer number {len(self.requests)}.")


class _Handler(JsonHandler):
    server: OpenAIServer

    def do_POST(self) -> None:
        headers, body = self.received()
        self.server.requests.append(body)
        self.server.headers.append(headers)
        answer = self.server.respond(body)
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
