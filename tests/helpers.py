import os
import subprocess
import sys
import time
from pathlib import Path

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


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.05)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def recovers(cache):
    """Within the promised ten seconds, it stores and matches again."""
    eventually(
        lambda: cache.get_or_call(QUESTION, lambda: "new").hit and cache.lookup(PARAPHRASE).hit, 10
    )
