"""Memory and import time, each in a process of its own. Memory is read as Linux reports it."""

import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import datasets
from semcache_core import Policy, SemanticCache

STORED, LOOKUPS, STEP = 10_000, 100_000, 25_000


def import_seconds(module: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return time.perf_counter() - started


def megabytes() -> str:
    kilobytes = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text("ascii"))[0]
    return f"{int(kilobytes) * 1024 / 1e6:.0f}"


def memory(data: Path, place: str) -> list[str]:
    """Lookups are drawn from the stored questions and 3,000 others."""
    rng, cache = random.Random(0), SemanticCache(place, policy=Policy.unscreened(), timeout=30)
    stored = datasets.banking77(data, "train")[:STORED]
    for text, label in stored:
        cache.store(text, label)
    questions, readings = stored + datasets.banking77(data, "test"), [megabytes()]
    for _ in range(LOOKUPS // STEP):
        for text, _ in rng.choices(questions, k=STEP):
            cache.lookup(text)
        readings.append(megabytes())
    return readings


def run(data: Path, url: str, folder: Path) -> None:
    from benchmarks.quality import print_head, print_row  # kept out of the measured process

    print_head(
        "Resident MB after this many lookups", *(f"{n:,}" for n in range(0, LOOKUPS + 1, STEP))
    )
    for name, place in {"embedded": folder / "memory.db", "Redis": url}.items():
        command = [sys.executable, "-m", __name__, str(data), str(place)]
        print_row([name, *subprocess.check_output(command, text=True).split()])
    modules = "semcache_core", "redisvl.index"
    runs = [list(map(import_seconds, modules)) for _ in range(9)]
    print_head("", *modules)
    medians = map(statistics.median, zip(*runs, strict=True))
    print_row(["Seconds to start Python and import", *(f"{s:.2f}" for s in medians)])


if __name__ == "__main__":
    print(*memory(Path(sys.argv[1]), sys.argv[2]))
