"""How long each `semcache` command takes and how much memory it needs, small input beside large.

Run as `python -m benchmarks.operating DATA [--redis URL]`. It empties that server's namespace
"benchmark". An option that is given no sizes, such as a bare `--lines`, skips its commands.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.datasets import Labelled, banking77
from semcache_core import SemanticCache, scope
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.vectors import unit
from semcache_core.records import Entry, Sample, sample_record
from semcache_core.stats.tally import Tally
from semcache_core.stores import Write, open_store

Timings = Iterator[tuple[str, str]]
ANSWER = "Open the File menu. " * 24
DISTINCT = 500  # questions in a log, so that its length shows the cost of a line


def run(*arguments: object) -> str:
    command = [str(Path(sys.executable).with_name("semcache")), *map(str, arguments)]
    started, nothing = time.perf_counter(), subprocess.DEVNULL
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=errors)
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"semcache {arguments[0]} failed: {errors.read()}")
    wall, processor = time.perf_counter() - started, used.ru_utime + used.ru_stime
    peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{wall:.1f} s ({processor:.1f}), {peak:.0f} MB"


def fill(url: str, namespace: str | None, size: int) -> str:
    """Copy one real entry, which is quicker than embedding. Returns the id of one copy.

    Each tenant has 100 entries, its counts and a sample to review. 100 copies are of model "old".
    """
    store, rng = open_store(url, namespace=namespace), np.random.default_rng(0)
    with SemanticCache(store, timeout=30, ttl=86400) as cache, scope(tenant="0"):
        cache.clear()
        cache.reset_stats()
        cache.store("How do I export a report?", ANSWER, sources=["doc"])
        (record,) = store.scan("entry")
        entry = Entry.model_validate_json(record.body)

        def copy(number: int) -> Write:
            key, model = colocated(record.key, number), "old" if number <= 100 else "new"
            changes = {"id": key, "key": key, "model": model, "question": key}
            own = entry.model_copy(update={**changes, "names": {"tenant": str(number // 100)}})
            body, vector = own.model_dump_json().encode(), unit(rng.normal(size=384))
            return Write(replace(record, key=key, body=body, tags=own.tags(), vector=vector))

        for start in range(1, size, 500):
            store.write(list(map(copy, range(start, min(start + 500, size)))))
        tally = Tally(store, time.time)
        for tenant in range(size // 100):
            labels = {"all": "", "tenant": str(tenant), "distance": f"{tenant % 8 / 20:.2f}"}
            tally.add(labels, exact=50, semantic=50, miss=100)
            sample = Sample(
                kind="match",
                a=entry.question,
                b=f"Export report {tenant}?",
                distance=0.1,
                reason="verified",
                intent=None,
                match=colocated(record.key, tenant),
                observation=None,
            )
            store.write([Write(sample_record(sample, entry, frozenset()))])
        tally.flush()
    return entry.id


def on_a_store(redis: str | None, size: int) -> Timings:
    url, namespace = (redis, "benchmark") if redis else (f"{size}.db", None)
    with ProcessPoolExecutor(1) as apart:  # a command's peak would count this process's models
        entry_id = apart.submit(fill, url, namespace, size).result()
    where = ["--store", url, *(["--namespace", namespace] if namespace else [])]
    for command in (
        "list",
        "search reports",
        "show ID",
        "stats",
        "stats --report stats.html",
        "review",
        "doctor",
        "export all.jsonl",
        "invalidate --model old",
        "invalidate --older-than 1w",
        "erase --tenant 7",
        "invalidate --all",
        "import all.jsonl",
    ):
        yield command, run(*command.replace("ID", entry_id).split(), *where)


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    with Path("input.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(head.split())
        csv.writer(file).writerows(rows)
    return file.name


def on_a_log(questions: list[Labelled], size: int) -> Timings:
    """Its lines are 10 ms apart, so that few entries expire."""
    start, pick = datetime(2026, 1, 1), partial(random.Random(0).choice, questions[:DISTINCT])
    lines = ((*pick(), start + timedelta(seconds=line / 100)) for line in range(size))
    log = table("question label time", lines)
    yield "replay", run("replay", log)
    top = "--top 100 --column answer=label --ignore time"
    yield "warm --top 100", run("warm", log, *top.split(), "--store", f"top-{size}.db")


def on_new_questions(questions: list[Labelled], size: int) -> Timings:
    faq = table("question answer", ((text, ANSWER) for text, _ in questions[:size]))
    yield "warm", run("warm", faq, "--store", f"faq-{size}.db")
    yield "replay", run("replay", table("question label", questions[:size]))
    # Neighbours in this order mostly share a label, so most pairs reach the verifier.
    ordered = sorted(questions[: size + 1], key=lambda question: question.label)
    pairs = ((a.text, b.text, a.label == b.label) for a, b in pairwise(ordered))
    yield "calibrate", run("calibrate", table("a b same", pairs))


def compare(what: str, measure: Callable[[int], Timings], sizes: Sequence[int]) -> None:
    if columns := [dict(measure(size)) for size in sizes]:
        print(f"\n| Wall (processor), peak | {' | '.join(f'{n:,} {what}' for n in sizes)} |")
        print("|---" * (len(sizes) + 1) + "|")
        for command in columns[0]:
            print(f"| `{command}` | {' | '.join(own[command] for own in columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--redis", metavar="URL")
    sizes = partial(parser.add_argument, type=int, nargs="*", metavar="SIZE")
    sizes("--entries", default=[10_000, 100_000], help="in a store")
    sizes("--lines", default=[10_000, 100_000], help=f"in a log of {DISTINCT} questions")
    sizes("--questions", default=[100, 1000], help="that all differ")
    given = parser.parse_args()
    questions = banking77(given.data, "test")
    random.Random(0).shuffle(questions)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        print(f"`--help`: {run('--help')}")
        compare("entries in a file", partial(on_a_store, None), given.entries)
        if given.redis:
            compare("entries in Redis", partial(on_a_store, given.redis), given.entries)
        compare("lines", partial(on_a_log, questions), given.lines)
        compare("questions", partial(on_new_questions, questions), given.questions)


if __name__ == "__main__":
    main()
