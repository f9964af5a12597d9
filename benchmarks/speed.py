"""Times lookups beside the peers', with 10,000 real questions stored, and then at scale."""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from benchmarks import datasets, footprint, scale
from benchmarks.datasets import Labelled
from benchmarks.peers import Ask, filled_peers
from benchmarks.quality import PATIENT, print_head, print_row, share
from semcache_core import Request, Result, SemanticCache
from semcache_core.matching.wording import canonical, trim
from stand_ins.redis_server import redis_with_search

T = TypeVar("T")
STORED, ASKED = 10_000, 400
CASES = REPEAT, SEEN, FAR, VERIFIED = (
    "A repeat that is new to the process",
    "A paraphrase seen before",
    "A new question with no near entry",
    "A new wording that needs the verifier",
)
Times = dict[str, dict[str, list[float]]]  # contender -> case -> milliseconds


def timed(ask: Callable[[str], T], question: str) -> tuple[T, float]:
    started = time.perf_counter()
    return ask(question), 1000 * (time.perf_counter() - started)


def visible(question: str) -> Request:
    """As an adapter would describe the call."""
    return Request(question, model="model")


def case_of(result: Result) -> str | None:
    if result.outcome == "exact":
        return REPEAT
    if any(candidate.confidence is not None for candidate in result.candidates):
        return VERIFIED
    return SEEN if result.hit else FAR if "near enough" in result.reason else None


def race(
    name: str, cache: SemanticCache, peers: dict[str, Ask], asked: list[str], times: Times
) -> None:
    """Every contender gets the questions that the default policy lets us look up."""
    cases: list[tuple[str, str]] = []
    for _ in ("new", "seen before"):
        paraphrases = []
        for question in tqdm(asked, name, leave=False, disable=None):
            result, milliseconds = timed(lambda text: cache.lookup(visible(text)), question)
            if case := case_of(result):
                times[name][case].append(milliseconds)
                cases.append((question, case))
            if result.outcome == "semantic":
                paraphrases.append(question)
        asked = paraphrases
        cache.flush()
    for peer, ask in peers.items():
        for question, case in tqdm(cases, peer, leave=False, disable=None):
            times[peer][case].append(timed(ask, question)[1])


def print_times(times: Times) -> None:
    def cell(name: str, case: str) -> str:
        own, usual = (np.percentile(times[who][case], [50, 95]) for who in (name, "RedisVL"))
        ratios = "" if name == "RedisVL" else " ({:.1f}x / {:.1f}x)".format(*usual / own)
        return f"{own[0]:.2f} / {own[1]:.2f}{ratios}"

    names = sorted(times, key=lambda name: "SemCache" not in name)
    print_head("Milliseconds, p50 / p95 (times as fast as RedisVL)", *names)
    for case in CASES:
        print_row([case, *(cell(name, case) for name in names)])


def quality(ask: Ask, asked: Sequence[Labelled]) -> str:
    answers = [(ask(text), label) for text, label in tqdm(asked, leave=False, disable=None)]
    wrong = [answer != label for answer, label in answers if answer]
    return f"{len(wrong) / len(asked):.1%} / {share(wrong)}"


def beside_peers(data: Path, url: str, folder: Path) -> None:
    rng = random.Random(0)
    stored = datasets.banking77(data, "train")[:STORED]
    new = rng.sample(unseen := datasets.banking77(data, "test"), len(unseen))
    unrelated = list(dict.fromkeys(pair.a for pair in datasets.ambigqa_traps(data, fitted=False)))
    peers = filled_peers(url, stored)
    times: Times = defaultdict(lambda: defaultdict(list))
    places = {"SemCache, Redis": url, "SemCache, file": str(folder / "speed.db")}
    with SemanticCache(url, timeout=PATIENT) as filling:
        kept = [
            t for t, label in tqdm(stored, disable=None) if filling.store(visible(t), label).stored
        ]
        filling.export(folder / "entries.jsonl")
    with SemanticCache(places["SemCache, file"]) as copy:
        copy.import_(folder / "entries.jsonl")
    print(f"The default policy stored {len(kept):,} of {len(stored):,} questions.")
    for turn, (name, place) in enumerate(places.items()):
        # Each store gets its own questions, since a process remembers its models' results.
        repeats = rng.sample(kept[turn::2], ASKED)
        asked = [row.text for row in new[turn::2][:ASKED]] + unrelated[turn::2][: ASKED // 3]
        trim.cache_clear()
        canonical.cache_clear()
        with SemanticCache(place, timeout=PATIENT) as cache:
            race(name, cache, peers, repeats + asked, times)
    print_times(times)
    cache = SemanticCache(url, timeout=PATIENT)
    contenders: dict[str, Ask] = {"SemCache": lambda q: cache.lookup(visible(q)).answer, **peers}
    print_head("", *contenders)
    print_row(["Hit rate / wrong per hit", *(quality(ask, new) for ask in contenders.values())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--only", choices=["peers", "scale", "footprint"])
    arguments = parser.parse_args()
    for name, part in {
        "peers": beside_peers,
        "scale": scale.run,
        "footprint": footprint.run,
    }.items():
        if arguments.only in (None, name):
            with redis_with_search() as url, tempfile.TemporaryDirectory() as folder:
                part(arguments.data, url, Path(folder))


if __name__ == "__main__":
    main()
