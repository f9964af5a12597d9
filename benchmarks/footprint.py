"""Memory and import time, each in a process of its own. Memory is read as Linux reports it."""

import random
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import datasets
from semcache_core import Policy, Request, SemanticCache

REQUESTS, STEP = 3000, 1000
POLICIES = {"The default settings": Policy(), "Policy.exact()": Policy.exact()}


def import_seconds(module: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return time.perf_counter() - started


def megabytes() -> str:
    kilobytes = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text("ascii"))[0]
    return f"{int(kilobytes) * 1024 / 1e6:.0f}"


def memory(data: Path, place: str, policy: str) -> list[str]:
    """Answers are reworded, so that audits need the judge's models."""
    rng, cache = random.Random(0), SemanticCache(place, policy=POLICIES[policy], timeout=30)
    rows = datasets.json_rows(datasets.HELD_OUT / "banking77-answers.jsonl")
    answers = {row["intent"]: row["answers"] for row in rows}
    questions, readings = rng.sample(datasets.banking77(data, "train"), REQUESTS), [megabytes()]
    for start in range(0, REQUESTS, STEP):
        for text, label in questions[start : start + STEP]:
            cache.get_or_call(Request(text), partial(rng.choice, answers[label]))
        cache.flush()
        readings.append(megabytes())
    return [*readings, str(sum(cache.stats().audits.values()))]


def run(data: Path, url: str, folder: Path) -> None:
    from benchmarks.quality import print_head, print_row  # kept out of the measured process

    steps = (f"{n:,}" for n in range(0, REQUESTS + 1, STEP))
    print_head("Resident MB after this many requests", *steps, "Audits")
    for number, policy in enumerate(POLICIES):
        command = [sys.executable, "-m", __name__, str(data), str(folder / f"{number}.db"), policy]
        print_row([policy, *subprocess.check_output(command, text=True).split()])
    modules = "semcache_core", "redisvl.index"
    runs = [list(map(import_seconds, modules)) for _ in range(9)]
    print_head("", *modules)
    medians = map(statistics.median, zip(*runs, strict=True))
    print_row(["Seconds to start Python and import", *(f"{s:.2f}" for s in medians)])


if __name__ == "__main__":
    print(*memory(Path(sys.argv[1]), *sys.argv[2:]))
