"""What a new process serves and keeps when 200 requests come at once, under default settings."""

import asyncio
import multiprocessing
import random
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import datasets
from benchmarks.quality import PATIENT, print_head, print_row, share
from benchmarks.scale import ANSWER
from semcache_core import Request, Result, SemanticCache

AT_ONCE, STORED, MODEL_SECONDS = 200, 2000, 0.5


def _in_threads(cache: SemanticCache, asked: list[str]) -> list[Result]:
    start = threading.Barrier(len(asked))

    def model() -> str:
        time.sleep(MODEL_SECONDS)
        return ANSWER

    def ask(question: str) -> Result:
        start.wait()
        return cache.get_or_call(Request(question), model)

    with ThreadPoolExecutor(len(asked)) as pool:
        return list(pool.map(ask, asked))


def _in_tasks(cache: SemanticCache, asked: list[str]) -> list[Result]:
    async def ask_all() -> list[Result]:
        calls = (
            cache.aget_or_call(Request(q), lambda: asyncio.sleep(MODEL_SECONDS, ANSWER))
            for q in asked
        )
        return await asyncio.gather(*calls)

    return asyncio.run(ask_all())


def burst(place: str, asked: list[str], way: str) -> tuple[str, str]:
    """The share that is served, and the share of paid answers that are there afterwards."""
    with SemanticCache(place) as cache:
        results = {"threads": _in_threads, "tasks": _in_tasks}[way](cache, asked)
    paid = [q for q, result in zip(asked, results, strict=True) if result.outcome == "miss"]
    with SemanticCache(place, timeout=PATIENT) as cache:
        after = [cache.explain(Request(question)) for question in paid]
    # The policy may have bypassed it, had there been time to ask.
    kept = [result.outcome == "exact" for result in after if result.outcome != "bypass"]
    return share([result.hit for result in results]), share(kept)


def run(data: Path, url: str, folder: Path) -> None:
    rng, spawn = random.Random(0), multiprocessing.get_context("spawn")
    stored = [row.text for row in rng.sample(datasets.banking77(data, "train"), STORED)]
    new = [row.text for row in datasets.banking77(data, "test")]
    rng.shuffle(new)
    columns = "Stored questions served", "New wordings served", "Their paid answers stored"
    print_head(f"{AT_ONCE} at once", *columns)
    for name, place in {"Redis": url, "A file": str(folder / "bursts.db")}.items():
        with SemanticCache(place, timeout=PATIENT) as cache:
            kept = [text for text in stored if cache.store(Request(text), ANSWER).stored]
        for way in ("threads", "tasks"):
            repeats, wordings = rng.sample(kept, AT_ONCE), [new.pop() for _ in range(AT_ONCE)]
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process:
                (served, _), cells = process.map(burst, [place] * 2, [repeats, wordings], [way] * 2)
            print_row([f"{name}, {way}", served, *cells])
