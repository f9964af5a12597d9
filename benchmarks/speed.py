"""Times lookups beside the peers', with 10,000 real questions stored, and then at scale."""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from benchmarks import bursts, datasets, footprint, scale
from benchmarks.datasets import Labelled
from benchmarks.peers import Ask, filled_peers
from benchmarks.quality import PATIENT, print_head, print_row, share
from semcache_core import Request, Result, SemanticCache
from stand_ins.redis_server import redis_with_search

T = TypeVar("T")
STORED, ASKED, CALLERS, STREAM = 10_000, 400, 64, 450
TURN, SPIN_SECONDS = 40, 0.02  # PyTorch's threads keep a core busy for a moment after its turn
CASES = REPEAT, SEEN, FAR, VERIFIED = (
    "A repeat that is new to the process",
    "A paraphrase seen before",
    "A new question with no near entry",
    "A new wording that needs the verifier",
)
LOADS: list[tuple[str, int, int, dict[str, Any]]] = [  # callers, repeats and our options
    ("One caller, new wordings", 1, 0, {}),
    (f"{CALLERS} callers, new wordings", CALLERS, 0, {}),
    ("The same, with timeout=2", CALLERS, 0, {"timeout": 2}),
    (f"{CALLERS} callers, half repeats", CALLERS, STREAM, {}),
]
Times = dict[str, dict[str, list[float]]]  # contender -> case -> milliseconds


def timed(ask: Callable[[str], T], question: str) -> tuple[T, float]:
    started = time.perf_counter()
    return ask(question), 1000 * (time.perf_counter() - started)


def visible(question: str) -> Request:
    """As an adapter would describe the call."""
    return Request(question, model="model")


def fill(url: str, stored: Sequence[Labelled], export: Path) -> list[Labelled]:
    """Returns those that the policy kept."""
    with SemanticCache(url, timeout=PATIENT) as cache:
        kept = [row for row in stored if cache.store(visible(row.text), row.label).stored]
        cache.export(export)
    return kept


def case_of(result: Result) -> str | None:
    if result.outcome == "exact":
        return REPEAT
    if any(candidate.confidence is not None for candidate in result.candidates):
        return VERIFIED
    return SEEN if result.hit else FAR if "near enough" in result.reason else None


def race(
    name: str, cache: SemanticCache, peers: dict[str, Ask], asked: list[str], times: Times
) -> None:
    """Every contender gets the questions that the default policy lets us look up.

    They take turns of a few questions, so that a slow spell of the machine falls on all alike.
    """
    for _ in ("new", "seen before"):
        paraphrases = []
        for start in tqdm(range(0, len(asked), TURN), name, leave=False, disable=None):
            cases = []
            for question in asked[start : start + TURN]:
                result, milliseconds = timed(lambda text: cache.lookup(visible(text)), question)
                if case := case_of(result):
                    times[name][case].append(milliseconds)
                    cases.append((question, case))
                if result.outcome == "semantic":
                    paraphrases.append(question)
            cache.flush()
            for peer, ask in peers.items():
                for question, case in cases:
                    times[peer][case].append(timed(ask, question)[1])
            time.sleep(SPIN_SECONDS)
        asked = paraphrases


def print_times(times: Times) -> None:
    def cell(name: str, case: str) -> str:
        own, usual = (np.percentile(times[who][case], [50, 95]) for who in (name, "RedisVL"))
        ratios = "" if name == "RedisVL" else " ({:.1f}x / {:.1f}x)".format(*usual / own)
        return f"{own[0]:.2f} / {own[1]:.2f}{ratios}"

    names = sorted(times, key=lambda name: "SemCache" not in name)
    print_head("Milliseconds, p50 / p95 (times as fast as RedisVL)", *names)
    for case in CASES:
        print_row([case, *(cell(name, case) for name in names)])


def under_load(ask: Ask, asked: Sequence[Labelled], callers: int) -> str:
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        answers = list(pool.map(ask, [row.text for row in asked]))
    pace = len(asked) / (time.perf_counter() - started)
    wrong = [answer != row.label for answer, row in zip(answers, asked, strict=True) if answer]
    return f"{pace:,.0f} / {len(wrong) / len(asked):.1%} / {share(wrong)}"


def beside_peers(data: Path, url: str, folder: Path) -> None:
    rng = random.Random(0)
    stored = datasets.banking77(data, "train")[:STORED]
    new = rng.sample(unseen := datasets.banking77(data, "test"), len(unseen))
    unrelated = list(dict.fromkeys(pair.a for pair in datasets.ambigqa_traps(data, fitted=False)))
    peers = filled_peers(url, stored)
    times: Times = defaultdict(lambda: defaultdict(list))
    places = {
        "SemCache, Redis": url,
        "SemCache, file": str(folder / "speed.db"),
        "SemCache, memory": ":memory:",
    }
    # In another process, so that this one has seen none of the questions.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        kept = process.submit(fill, url, stored, folder / "entries.jsonl").result()
    print(f"The default policy stored {len(kept):,} of {len(stored):,} questions.")
    for turn, (name, place) in enumerate(places.items()):
        # Each store gets its own questions, since a process remembers its models' results.
        rows = rng.sample(kept[turn::3], ASKED) + [new.pop() for _ in range(ASKED)]
        asked = [row.text for row in rows] + unrelated[turn::3][: ASKED // 3]
        with SemanticCache(place) as cache:
            if place != url:
                cache.import_(folder / "entries.jsonl")
            race(name, cache, peers, asked, times)
    print_times(times)

    print_head("Lookups a second / hit rate / wrong per hit", "SemCache", *peers)
    for name, callers, repeats, options in LOADS:
        stream = [new.pop() for _ in range(STREAM)] + rng.sample(kept, repeats)
        rng.shuffle(stream)
        with SemanticCache(url, **options) as cache:
            asks: list[Ask] = [lambda q: cache.lookup(visible(q)).answer, *peers.values()]
            print_row([name, *(under_load(ask, stream, callers) for ask in asks)])


def main() -> None:
    parts = {
        "peers": beside_peers,
        "bursts": bursts.run,
        "invalidation": scale.invalidation,
        "scale": scale.lookups,
        "footprint": footprint.run,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name, part in parts.items():
        if name in arguments.only:
            with redis_with_search() as url, tempfile.TemporaryDirectory() as folder:
                part(arguments.data, url, Path(folder))


if __name__ == "__main__":
    main()
