import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).parent.parent
QUESTION = "How do I enable two-step verification?"
PARAPHRASE = "How can I turn on two-step verification?"
TRAP = "How do I disable two-step verification?"
OTHER = "What is the capital of Peru?"


class Clock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


class Relay:
    """Stands between a client and the tests' Redis, and can drop or hold all traffic."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port or 6379)
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = "".join(parts.netloc.rpartition("@")[:2])
        self.url = f"redis://{login}127.0.0.1:{self._listener.getsockname()[1]}"
        self.state = "up"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with source, suppress(OSError):
            while (data := source.recv(65536)) and self.state != "down":
                if self.state == "up":
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
