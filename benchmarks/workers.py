"""Memory for each worker of a server that forks, with the cache made before the fork or after.

Linux only. Run as `python -m benchmarks.workers DATA`.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

from benchmarks import datasets
from semcache_core import Request, SemanticCache

WORKERS, QUESTIONS = 4, 300
FORK = multiprocessing.get_context("fork")


def megabytes(pid: int | None, field: str) -> float:
    """Pss divides each shared page among the processes that share it, so it can be summed."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text("ascii")
    return sum(map(int, re.findall(rf"^{field}:\s*(\d+)", text, re.MULTILINE))) * 1024 / 1e6


def work(cache: SemanticCache | None, store: Path, questions: list[str], done: Barrier) -> None:
    cache = cache or SemanticCache(store, timeout=30)
    for question in questions:
        cache.get_or_call(Request(question), lambda: "See the help centre.")
    cache.flush()
    done.wait()
    done.wait()  # while the parent measures


def serve(questions: list[str], *, preload: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store, done = Path(folder, "answers.db"), FORK.Barrier(WORKERS + 1)
        started = time.process_time()
        cache = SemanticCache(store, timeout=30) if preload else None
        seconds = time.process_time() - started
        shares = [questions[n::WORKERS][:QUESTIONS] for n in range(WORKERS)]
        workers = [FORK.Process(target=work, args=(cache, store, own, done)) for own in shares]
        for worker in workers:
            worker.start()
        done.wait()
        pids = [worker.pid for worker in workers]
        total = sum(megabytes(pid, "Pss") for pid in (os.getpid(), *pids))
        own, resident = (
            max(megabytes(pid, field) for pid in pids) for field in ("Private_Dirty", "Rss")
        )
        done.wait()
        for worker in workers:
            worker.join()
    way = f"Before the fork, in {seconds:.1f} s of CPU" if preload else "In each worker"
    print(f"| {way} | {resident:.0f} | {own:.0f} | {total:.0f} |")


if __name__ == "__main__":
    texts = [text for text, _ in datasets.banking77(Path(sys.argv[1]), "test")]
    print(f"| The cache is made | Resident MB | A worker's own | All {WORKERS} and the parent |")
    print("|---|---|---|---|")
    for preload in (False, True):  # in this order, since a process keeps its models
        serve(texts, preload=preload)
