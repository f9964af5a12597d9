"""How long an operator waits, on a small store and a large one.

Run as `python -m benchmarks.operating [REDIS_URL]`. The embedder is a stand-in, to fill the stores
quickly; a search embeds only its one text.
"""

import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from semcache_core import Policy, Request, SemanticCache

SIZES = (10_000, 100_000)
_LETTERS = str.maketrans("0123456789", "bdfgklmnpr")


def embed(text: str) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=384)


def fill(cache: SemanticCache, size: int) -> None:
    """The model "model-0" writes 100 of the entries."""
    for number in range(size):
        question = f"What is the meaning of the word a{str(number).translate(_LETTERS)}o?"
        cache.store(
            Request(question, model=f"model-{min(number // 100, 1)}"), "It is a word. " * 30
        )


def seconds(step: Callable[[], object]) -> str:
    started = time.perf_counter()
    step()
    return f"{time.perf_counter() - started:.2f}"


def measure(place: str, size: int, file: Path) -> list[str]:
    policy = Policy.unscreened(far=0.1)
    with SemanticCache(place, policy=policy, embedder=embed, timeout=30, ttl=86400) as cache:
        fill(cache, size)
        assert cache.stats().entries == size
        steps: list[Callable[[], object]] = [
            cache.entries,
            partial(cache.invalidate, model="model-0"),
            partial(cache.invalidate, older_than=80_000),
            partial(cache.search, "What does this word mean?"),
            partial(cache.export, file),
        ]
        times = list(map(seconds, steps))
        cache.clear()
        times.append(seconds(partial(cache.import_, file)))
        assert cache.clear() == size - 100
    return times


if __name__ == "__main__":
    print("| Seconds | List | Remove 100 by model | Select by age | Search | Export | Import |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            places = [("A file", f"{folder}/{size}.db"), *(("Redis", url) for url in sys.argv[1:])]
            for name, place in places:
                times = measure(place, size, Path(folder, "export.jsonl"))
                print(f"| {name}, {size:,} entries | {' | '.join(times)} |", flush=True)
