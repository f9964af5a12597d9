"""How long an operator waits, on a small store and a large one.

Run as `python -m benchmarks.operating [REDIS_URL]`. It empties that server's namespace "benchmark".
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from semcache_core import SemanticCache
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.vectors import unit
from semcache_core.records import Entry
from semcache_core.stores import Store, Write, open_store

SIZES = (10_000, 100_000)


def fill(cache: SemanticCache, store: Store, size: int) -> None:
    """Copy one real entry, which is quicker than embedding. 100 copies are of the model "old"."""
    cache.store("How do I export a report?", "Open the File menu. " * 24, sources=["doc"])
    (record,), rng = store.scan("entry"), np.random.default_rng(0)
    entry = Entry.model_validate_json(record.body)

    def copy(number: int) -> Write:
        key, model = colocated(record.key, number), "old" if number <= 100 else "new"
        own = entry.model_copy(update={"id": key, "key": key, "model": model, "question": key})
        body, vector = own.model_dump_json().encode(), unit(rng.normal(size=384))
        return Write(replace(record, key=key, body=body, tags=own.tags(), vector=vector))

    for start in range(1, size, 500):
        store.write(list(map(copy, range(start, min(start + 500, size)))))


def seconds(step: Callable[[], object]) -> str:
    started = time.perf_counter()
    step()
    return f"{time.perf_counter() - started:.2f}"


def measure(store: Store, size: int, file: Path) -> list[str]:
    with SemanticCache(store, timeout=30, ttl=86400) as cache:
        cache.clear()
        fill(cache, store, size)
        steps: list[Callable[[], object]] = [
            cache.entries,
            partial(cache.invalidate, model="old"),
            partial(cache.invalidate, older_than=80_000),
            partial(cache.search, "Where are the reports?"),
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
            stores = {"A file": open_store(f"{folder}/{size}.db")}
            if sys.argv[1:]:
                stores["Redis"] = open_store(sys.argv[1], namespace="benchmark")
            for name, store in stores.items():
                times = measure(store, size, Path(folder, "export.jsonl"))
                print(f"| {name}, {size:,} entries | {' | '.join(times)} |", flush=True)
