"""Measures the error budget on streams of questions, beside the best fixed distance."""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.datasets import Labelled, Pair
from benchmarks.quality import PATIENT, PlainDistance, print_head, print_row, share
from semcache_core import Policy, SemanticCache
from semcache_core.matching.wording import canonical

LENGTH, RECOVERY = 10_000, 2000
COLD_START = 2000, 3000
DISTANCES = [step / 100 for step in (0.5, 1, 2, 3, 4, 5, 7, 10, 13, 16, 20, 25, 30)]
_BETWEEN_FLUSHES = 100  # a stand-in model takes no time, which would leave the learner none


class Asked(NamedTuple):
    question: str
    answer: str
    meaning: str  # equal for answers that say the same


class Served(NamedTuple):
    question: str
    hit: bool
    wrong: bool


@dataclass(frozen=True)
class Traffic:
    questions: list[Labelled]
    answers: Path
    real: bool = False  # each intent borrows a real model's draws for some prompt
    reworded: bool = False
    split: bool = False

    def stream(self, seed: int) -> list[Asked]:
        rng = random.Random(seed)
        found = list(datasets.json_rows(self.answers))
        if self.real:
            draws = [row for row in found if not datasets.in_fitted_part(row["text"], 50)]
            intents = sorted({label for _, label in self.questions})
            rows = dict(zip(intents, rng.sample(draws, len(intents)), strict=True))
        else:
            rows = {row["intent"]: row for row in found}
        splitting = rng.sample(sorted(rows), len(rows) // 5) if self.split else []
        stream: list[Asked] = []
        for text, intent in rng.sample(self.questions, min(LENGTH, len(self.questions))):
            answers = rows[intent]["answers"]
            # By a coin's toss, so that nothing in a question tells which half it is in.
            moved = intent in splitting and datasets.in_fitted_part(f"{seed}{canonical(text)}", 50)
            if moved and len(stream) >= LENGTH // 2:
                stream.append(Asked(text, rows[intent]["other"], f"{intent}, changed"))
            else:
                stream.append(
                    Asked(text, rng.choice(answers) if self.reworded else answers[0], intent)
                )
        return stream


def new_cache(budget: float | None) -> SemanticCache:
    policy = Policy.unscreened()
    return SemanticCache(":memory:", policy=policy, error_budget=budget, timeout=PATIENT, ttl=1e6)


def through(ask: Callable[[Asked], str | None], stream: Sequence[Asked]) -> list[Served]:
    meanings = {row.answer: row.meaning for row in stream}
    answers = [(row, ask(row)) for row in tqdm(stream, leave=False, disable=None)]
    return [
        Served(row.question, bool(got), bool(got and meanings[got] != row.meaning))
        for row, got in answers
    ]


def ours(cache: SemanticCache, stream: Sequence[Asked]) -> list[Served]:
    countdown = iter(range(len(stream), 0, -1))

    def ask(row: Asked) -> str | None:
        if next(countdown) % _BETWEEN_FLUSHES == 0:
            cache.flush()
        result = cache.get_or_call(row.question, lambda: row.answer)
        return result.answer if result.hit else None

    return through(ask, stream)


def rates(served: Sequence[Served]) -> tuple[float, float]:
    hits = sum(one.hit for one in served)
    return hits / len(served), sum(one.wrong for one in served) / max(hits, 1)


def shown(runs: Sequence[Sequence[Served]]) -> str:
    hits, wrong = zip(*map(rates, runs), strict=True)
    return f"{fmean(hits):.1%} ({min(hits):.1%}) / {fmean(wrong):.2%} ({max(wrong):.2%})"


def fixed_distances(streams: Sequence[Sequence[Asked]]) -> dict[float, tuple[float, float]]:
    def run(limit: float, stream: Sequence[Asked]) -> tuple[float, float]:
        cache = PlainDistance(limit, LENGTH)
        return rates(through(lambda row: cache.ask(row.question, row.answer), stream))

    runs = {limit: np.mean([run(limit, s) for s in streams], axis=0) for limit in DISTANCES}
    return {limit: (hits, wrong) for limit, (hits, wrong) in runs.items()}


def with_hindsight(fixed: dict[float, tuple[float, float]], budget: float) -> str:
    inside = [limit for limit, (_, wrong) in fixed.items() if wrong <= budget]
    best = max(inside) if inside else min(fixed, key=lambda limit: fixed[limit][1])
    text = f"{fixed[best][0]:.1%} / {fixed[best][1]:.2%} at {best:g}"
    return text if inside else f"none; the safest: {text}"


def traps_served(cache: SemanticCache, traps: Sequence[Pair]) -> str:
    """Each pair in turn, among whatever the cache holds, which may answer in the twin's place."""
    results = []
    for number, (a, b, _) in enumerate(tqdm(traps, leave=False, disable=None)):
        entry = cache.store(a, f"See article {number}.").entry_id
        results.append((cache.lookup(b).answer, f"See article {number}."))
        if entry:
            cache.invalidate(entry_id=entry)
    twins, any_ = [got == own for got, own in results], [bool(got) for got, _ in results]
    return f"{share(twins)} / {share(any_)}"


def traffic(data: Path, name: str, **kind: bool) -> Traffic:
    questions = datasets.bitext(data)
    if name == "BANKING77":
        questions = datasets.banking77(data, "train") + datasets.banking77(data, "test")
    written = datasets.HELD_OUT / f"{name.lower()}-answers.jsonl"
    answers = data / "people/real-answers.jsonl" if kind.get("real") else written
    return Traffic(questions, answers, **kind)


def real_draws(data: Path, seeds: range) -> None:
    print_head("Real draws, a 1% budget", *(f"The first {n:,} questions" for n in COLD_START))
    for name in ("Bitext", "BANKING77"):
        streams = map(traffic(data, name, real=True, reworded=True).stream, seeds)
        runs = [ours(new_cache(0.01), stream[: COLD_START[-1]]) for stream in streams]
        print_row([name, *(shown([run[:n] for run in runs]) for n in COLD_START)])


def written_answers(data: Path, seeds: range) -> None:
    fixed = {
        name: fixed_distances([traffic(data, name).stream(seed) for seed in seeds])
        for name in ("Bitext", "BANKING77")
    }
    tuned = {
        q.text for q in datasets.banking77(data, "train") if datasets.in_fitted_part(q.text, 70)
    }
    columns = "Error budget", "Questions not tuned on", "Best fixed distance"
    print_head("Hit rate (least) / wrong per hit (most)", *columns)
    for name, reworded, budget in [
        *((name, reworded, 0.01) for name in fixed for reworded in (False, True)),
        *(("BANKING77", False, budget) for budget in (0.005, 0.02, 0.05)),
    ]:
        streams = map(traffic(data, name, reworded=reworded).stream, seeds)
        runs = [ours(new_cache(budget), stream) for stream in streams]
        untuned = rates([one for run in runs for one in run if one.question not in tuned])
        cells = shown(runs), "{:.1%} / {:.2%}".format(*untuned), with_hindsight(fixed[name], budget)
        print_row([f"{name}{', reworded answers' * reworded}, {budget:.1%}", *cells])


def changed_answers(data: Path, seeds: range) -> None:
    streams, half = map(traffic(data, "BANKING77", split=True).stream, seeds), LENGTH // 2
    runs = [ours(new_cache(0.01), stream) for stream in streams]
    print_head("A fifth of the intents split at request 5,000", "Hit rate / wrong per hit")
    for start, end in [(0, half), (half, half + RECOVERY), (half + RECOVERY, LENGTH)]:
        print_row([f"requests {start:,} to {end:,}", shown([run[start:end] for run in runs])])


def traps(data: Path, seeds: range) -> None:
    ours(trained := new_cache(0.01), traffic(data, "BANKING77").stream(seeds[0]))
    columns = "No budget", "Budget, cold", "Budget, after BANKING77"
    print_head("Traps served by their twin / by any entry", *columns)
    for name, pairs in {
        "redis-sample-pairs": datasets.redis_pairs(data),
        "probe-pairs": datasets.probe_pairs(data),
        "ambigqa-traps": datasets.ambigqa_traps(data, fitted=False),
    }.items():
        different = [pair for pair in pairs if not pair.same]
        caches = new_cache(None), new_cache(0.01), trained
        print_row([name, *(traps_served(cache, different) for cache in caches)])


def main() -> None:
    parts = {part.__name__: part for part in (real_draws, written_answers, changed_answers, traps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.data, range(arguments.seeds))


if __name__ == "__main__":
    main()
