"""Measures the local judge, and the reported false-hit rate, on a real model's answers."""

import argparse
import random
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.quality import PATIENT, print_head, print_row, share
from semcache_core import Policy, Request, SemanticCache
from semcache_core.matching.models.agreement import AGREE, CERTAIN, DIFFER
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.request.audit import Judge

HITS = 200  # semantic ones in each run, beside as many exact ones


class Prompt(NamedTuple):
    text: str
    draws: list[str]  # two, then one under another system prompt
    neighbour: str  # the answer to the nearest other prompt


Audit = tuple[str, str, str]  # a question, the cached answer and the fresh one


def nearest(texts: Sequence[str], labels: Sequence[str]) -> list[int]:
    embed = default_embedder(None)
    assert embed
    vectors, kinds = np.array([embed(text) for text in texts]), np.array(labels)
    return list(np.where(kinds[:, None] == kinds, -1, vectors @ vectors.T).argmax(axis=1))


def real_prompts(data: Path) -> list[Prompt]:
    """The second half: the thresholds of likeness were set on the first."""
    rows = list(datasets.json_rows(data / "people/real-answers.jsonl"))
    texts = [row["text"] for row in rows]
    return [
        Prompt(row["text"], row["answers"], rows[other]["answers"][0])
        for row, other in zip(rows, nearest(texts, texts), strict=True)
        if not datasets.in_fitted_part(row["text"], 50)
    ]


def with_the_fact_changed(data: Path) -> Iterator[Audit]:
    """Prompts that ask for one fact. Our file says what to replace in each second draw."""
    rows = list(datasets.json_rows(data / "people/real-answers.jsonl"))
    for number, fact, other in datasets.tab_rows(datasets.HELD_OUT / "changed-facts.tsv"):
        question, (first, second, _) = rows[int(number)]["text"], rows[int(number)]["answers"]
        changed = re.sub(fact, other, second)
        assert changed != second, number
        yield question, first, changed


def audits(data: Path, prompts: Sequence[Prompt]) -> Iterator[tuple[str, list[Audit]]]:
    yield "Real: a second draw", [(p.text, p.draws[0], p.draws[1]) for p in prompts]
    yield "Real: under another system prompt", [(p.text, p.draws[0], p.draws[2]) for p in prompts]
    yield "Real: the nearest other question's", [(p.text, p.neighbour, p.draws[1]) for p in prompts]
    yield "Real: the fact changed", list(with_the_fact_changed(data))

    rows = datasets.json_rows(datasets.HELD_OUT / "facts.jsonl")
    facts = [row for row in rows if not datasets.in_fitted_part(row["question"], 50)]
    yield "Short: reworded", [(r["question"], r["answer"], r["reworded"]) for r in facts]
    yield "Short: the fact changed", [(r["question"], r["answer"], r["changed"]) for r in facts]
    for kind in dict.fromkeys(row["kind"] for row in facts):
        chosen = [row for row in facts if row["kind"] == kind]
        yield f"... {kind}", [(r["question"], r["answer"], r["changed"]) for r in chosen]

    rows = datasets.json_rows(datasets.HELD_OUT / "second-answers.jsonl")
    asked = [row for row in rows if not datasets.in_fitted_part(row["question"], 50)]
    for kind, name in {"second": "with other details", "changed": "the fact changed"}.items():
        yield f"Second answer: {name}", [(r["question"], r["answer"], r[kind]) for r in asked]

    paragraphs = list(datasets.json_rows(datasets.HELD_OUT / "answers.jsonl"))
    kinds = {"reworded": "reworded", "subtle": "any one detail changed", "related": "a neighbour's"}
    for kind, name in kinds.items():
        yield f"Paragraph: {name}", [("", row["answer"], row[kind]) for row in paragraphs]
    for name in ("banking77", "bitext"):
        support = datasets.json_rows(datasets.HELD_OUT / f"{name}-answers.jsonl")
        pairs = (row["answers"][:2] for row in support)
        yield f"Support, {name}: reworded", [("", first, second) for first, second in pairs]

    queries = list(datasets.json_rows(data / "people/stream-spider.jsonl"))[:500]
    sql = [row["label"].split(": ", 1)[1] for row in queries]
    others = nearest([row["text"] for row in queries], sql)
    yield "Spider: the nearest other query", [("", sql[i], sql[n]) for n, i in enumerate(others)]


def verdicts(rows: Sequence[Audit]) -> list[str]:
    judge = Judge(None, None)
    scores = np.array([judge.score(*row) for row in tqdm(rows, leave=False, disable=None)])
    unsure = (scores >= DIFFER) & (scores <= AGREE)
    kinds = scores > AGREE, unsure, scores < DIFFER, scores <= CERTAIN
    return [str(len(rows)), *(share(kind.tolist()) for kind in kinds)]


@cache
def embed(question: str) -> list[float]:
    """Puts a question and its rewordings, which only add "x" and some letters, at one point."""
    seed = zlib.crc32(" ".join(re.findall(r"\b(?!x)\w+", question.lower())).encode())
    return list(np.random.default_rng(seed).normal(size=32))


def new_cache() -> SemanticCache:
    return SemanticCache(
        ":memory:",
        policy=Policy.unscreened(far=0.1),
        embedder=embed,
        verifier=lambda stored, asked: True,
        audit_rate=1,
        timeout=PATIENT,
    )


def matchable(prompts: Sequence[Prompt]) -> list[Prompt]:
    with new_cache() as cache:
        for prompt in prompts:
            cache.store(Request(prompt.text), prompt.draws[0])
        return [p for p in prompts if cache.lookup(Request(f"{p.text} xa")).outcome == "semantic"]


class Run(NamedTuple):
    covered: bool
    reported: tuple[float, float, float]
    good_blocked: list[bool]
    wrong_blocked: list[bool]


def run(prompts: Sequence[Prompt], wrong_share: float, seed: int) -> Run:
    """A wrong hit is one whose entry holds the answer to the nearest other question."""
    rng, asked = random.Random(f"{seed} {wrong_share}"), []
    with new_cache() as cache:
        for prompt in prompts:
            cache.store(Request(prompt.text, model="good"), prompt.draws[0])
            cache.store(Request(prompt.text, model="wrong"), prompt.neighbour)
        for prompt, letter in rng.sample([(p, c) for p in prompts for c in "abc"], HITS):
            model = "wrong" if rng.random() < wrong_share else "good"
            asked.append(Request(f"{prompt.text} x{letter}", model=model))
            cache.get_or_call(asked[-1], lambda p=prompt: p.draws[1])  # type: ignore[misc]
            repeated = rng.choice(prompts)
            cache.get_or_call(
                Request(repeated.text, model="good"),
                lambda p=repeated: p.draws[1],  # type: ignore[misc]
            )
            if len(asked) % 20 == 0:  # a stand-in model leaves the judge no time
                cache.flush()
        stats = cache.stats()
        rate = stats.false_hit_rate
        assert rate and stats.semantic_share
        low, value, high = (x / stats.semantic_share for x in (rate.low, rate.value, rate.high))
        good, wrong = (
            [not cache.explain(request).hit for request in asked if request.model == model]
            for model in ("good", "wrong")
        )
    return Run(low <= wrong_share <= high, (value, low, high), good, wrong)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    prompts = real_prompts(arguments.data)

    print_head("The answers", "Pairs", "Right", "Cannot tell", "Wrong", "Blocked")
    for name, rows in audits(arguments.data, prompts):
        print_row([name, *verdicts(rows)])

    prompts = matchable(prompts)
    columns = "Interval covers it", "Mean report", "Good matches blocked", "Wrong matches blocked"
    print_head(f"Wrong share, on {len(prompts)} prompts", *columns)
    for wrong_share in (0, 0.02, 0.05, 0.1):
        runs = [run(prompts, wrong_share, seed) for seed in range(arguments.seeds)]
        means = map(fmean, zip(*(one.reported for one in runs), strict=True))
        good = [blocked for one in runs for blocked in one.good_blocked]
        wrong = [blocked for one in runs for blocked in one.wrong_blocked]
        covered = f"{sum(one.covered for one in runs)} of {len(runs)}"
        cells = (
            "{:.1%} ({:.1%} to {:.1%})".format(*means),
            share(good),
            share(wrong) if wrong else "",
        )
        print_row([f"{wrong_share:.0%}", covered, *cells])


if __name__ == "__main__":
    main()
