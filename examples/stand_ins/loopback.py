"""An HTTP server on a free local port, which runs for the length of a `with` block."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from stand_ins.wire import Json


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler: type["JsonHandler"], path: str = "") -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}{path}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()


class JsonHandler(BaseHTTPRequestHandler):
    def received(self) -> tuple[dict[str, str], Json]:
        """The request's headers, with their names in lower case, and its body."""
        headers = {name.lower(): value for name, value in self.headers.items()}
        return headers, json.loads(self.rfile.read(int(headers["content-length"])))

    def log_message(self, format: str, *args: Any) -> None:
        pass
