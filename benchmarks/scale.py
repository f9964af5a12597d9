"""How lookups, invalidation and size change from 10,000 entries to 100,000.

Past the 10,000 real questions, an entry's vector is a blend of two of theirs. The verifier is
left out, since its constant time would hide the store's.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import redis
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.quality import PATIENT, print_head, print_row, share
from semcache_core import Embedder, Policy, SemanticCache, scope
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.vectors import Vector
from semcache_core.freshness import tags
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import MINILM
from semcache_core.matching.wording import trim
from semcache_core.stores import Record, Store, Write, open_store

SIZES, ASKED, PER_SOURCE = (10_000, 100_000), 500, 100
ANSWER = "Open the app, choose your card and follow the steps on the screen. " * 7


class Layout:
    """A cache whose entries are dealt out to its tenants in turn."""

    def __init__(self, vectors: Vector, tenants: int, place: str, namespace: str | None) -> None:
        self._vectors, self._tenants, self._size = vectors, tenants, 0
        self._model = MiniLM(MINILM.locate())
        self._filling, self._asking = (
            SemanticCache(
                place,
                namespace=namespace,
                policy=Policy.unscreened(far=2),
                timeout=PATIENT,
                embedder=Embedder(embed, name="scale"),
                verifier=lambda stored, asked: False,
            )
            for embed in (lambda text: vectors[int(text.split()[-1])], self._model)
        )

    def grow(self, size: int) -> None:
        def add(number: int) -> None:
            with scope(tenant=number % self._tenants):
                sources = [f"doc:{number // PER_SOURCE}"]
                self._filling.store(f"What is item {number}", ANSWER, sources=sources)

        with ThreadPoolExecutor(16) as pool:
            list(
                tqdm(pool.map(add, range(self._size, size)), total=size - self._size, disable=None)
            )
        self._size = size

    def lookups(self, questions: list[str]) -> tuple[float, str]:
        """The p95 in milliseconds, and how often the true nearest entry came first."""
        times, found = [], []
        for number, question in enumerate(questions):
            tenant = number * 37 % self._tenants
            with scope(tenant=tenant):
                started = time.perf_counter()
                result = self._asking.lookup(question)
                times.append(1000 * (time.perf_counter() - started))
            found.append((tenant, question, result.distance))
        right = []
        for tenant, question, distance in found:
            own = self._vectors[tenant : self._size : self._tenants]
            if distance is not None:  # else the policy kept it from the semantic tier
                right.append(distance <= 1.0001 - (own @ self._model(trim(question))).max())
        return float(np.percentile(times, 95)), share(right)

    def clear(self) -> None:
        self._asking.clear()
        self._filling.close()
        self._asking.close()


def invalidation(data: Path, url: str, folder: Path, rounds: int = 25) -> None:
    """One tenant's source of 100 entries, where all entries are that tenant's.

    The two sizes take turns, so that a busy machine slows both alike.
    """
    vectors = blended(data)

    def add(store: Store, source: int) -> None:
        records = []
        for number in range(PER_SOURCE):
            key, vector = colocated("7", source, number), vectors[source * PER_SOURCE + number]
            labels = tags({"tenant": "a", "source": source, "entry_id": key})
            expiry = time.time() + 86400
            records.append(Record(key, "entry", ANSWER.encode(), labels, expiry, "7", vector))
        store.write(list(map(Write, records)))

    print_head("Invalidating 100 entries, ms", *(f"Among {size:,}" for size in SIZES))
    for name in ("embedded", "Redis"):
        stores = [
            open_store(folder / f"{size}.db")
            if name == "embedded"
            else open_store(url, namespace=str(size))
            for size in SIZES
        ]
        caches = [SemanticCache(store, policy=Policy.exact()) for store in stores]
        for store, size in zip(stores, SIZES, strict=True):
            for source in range(size // PER_SOURCE):
                add(store, source)
        times = np.zeros((rounds, len(SIZES)))
        for source, place in np.ndindex(times.shape):
            started = time.perf_counter()
            assert caches[place].invalidate(tenant="a", source=source) == PER_SOURCE
            times[source, place] = 1000 * (time.perf_counter() - started)
            add(stores[place], source)
        print_row([name, *(f"{median:.1f}" for median in np.median(times, axis=0))])


@cache
def blended(data: Path) -> Vector:
    model, rng = MiniLM(MINILM.locate()), np.random.default_rng(0)
    real = np.array([model(row.text) for row in datasets.banking77(data, "train")[: SIZES[0]]])
    first, second = rng.integers(len(real), size=(2, SIZES[1] - len(real)))
    weights = rng.uniform(0.2, 0.7, (len(first), 1)).astype(np.float32)
    vectors = np.concatenate([real, real[first] + weights * real[second]])
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def lookups(data: Path, url: str, folder: Path) -> None:
    def used(file: Path | None) -> int:
        if file:
            return file.stat().st_size
        return int(redis.Redis.from_url(url).info("memory")["used_memory"])

    vectors = blended(data)
    questions = [row.text for row in datasets.banking77(data, "test")]
    columns = "Lookup p95, ms", "True nearest found", "Bytes per entry"
    print_head("10,000 entries / 100,000", *columns)
    for store in ("embedded", "Redis"):
        for tenants in (1, 10_000):
            file = folder / f"{tenants}.db" if store == "embedded" else None
            layout = Layout(
                vectors, tenants, str(file or url), None if file else f"scale-{tenants}"
            )
            empty, figures = used(file), []
            for turn, size in enumerate(SIZES):
                layout.grow(size)
                each = (used(file) - empty) / size
                p95, found = layout.lookups(questions[turn::2][:: len(questions) // 2 // ASKED])
                figures.append((f"{p95:.1f}", found, f"{each:,.0f}"))
            layout.clear()
            name = f"{store}, {tenants:,} tenants" if tenants > 1 else f"{store}, one scope"
            print_row([name, *map(" / ".join, zip(*figures, strict=True))])
