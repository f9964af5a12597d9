"""The pairs that the verifier is tuned on, and those kept back to weigh its output."""

import random
from itertools import combinations, product
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Labelled, Pair
from semcache_core.matching.guards import veto
from semcache_core.matching.models.files import MINILM
from semcache_core.matching.models.minilm import MiniLM
from semcache_core.matching.wording import canonical

FAMILIES = Path(__file__).parent / "data/families"
OPENINGS = ["", "", "", "so", "ok", "i want to know", "quick question,", "just wondering", "help,"]
Family = list[list[str]]  # meanings that look alike, each in several wordings


def families(*, tuning: bool) -> list[Family]:
    blocks = [
        block.strip()
        for path in sorted(FAMILIES.glob("*.txt"))
        for block in path.read_text(encoding="utf-8").split("\n\n")
    ]
    return [
        [line.split(" | ") for line in block.splitlines()]
        for block in blocks
        if block and datasets.in_fitted_part(block, 88) == tuning
    ]


def family_pairs(family: Family, rng: random.Random) -> list[Pair]:
    """Paraphrases within each meaning, and as many traps: half the most alike, half at random."""
    same = [Pair(a, b, True) for wordings in family for a, b in combinations(wordings, 2)]
    same = rng.sample(same, min(len(same), 4 * len(family) if len(same) < 100 else 20))
    traps = [Pair(a, b, False) for x, y in combinations(family, 2) for a, b in product(x, y)]
    traps.sort(key=lambda pair: _overlap(pair) + 0.3 * rng.random(), reverse=True)
    half = len(same) // 2
    return same + traps[:half] + rng.sample(traps[half:], min(half, len(traps) - half))


def retyped(text: str, rng: random.Random) -> str:
    """The question with a slip or an idle opening, lest near-identity be learned as a trap."""
    words = canonical(text).split()
    place = rng.randrange(len(words))
    if rng.random() < 0.4 and len(word := words[place]) > 5 and word.isalpha():
        cut = rng.randrange(1, len(word) - 2)
        words[place] = word[:cut] + word[cut + 1] + word[cut] + word[cut + 2 :]
        return " ".join(words)
    return " ".join(
        [rng.choice(OPENINGS), *(w for w in words if w not in ("a", "an", "the"))]
    ).strip()


def neighbour_pairs(questions: list[Labelled], count: int, rng: random.Random) -> list[Pair]:
    """What a cache meets in dense traffic: near questions, of the same intent or of another."""
    embed = MiniLM(MINILM.locate())
    vectors = np.array([embed(question.text) for question in questions])
    found: dict[bool, set[Pair]] = {True: set(), False: set()}
    for question, vector in zip(questions, vectors, strict=True):
        for row in np.argsort(-vectors @ vector)[1:6]:
            other = questions[row]
            a, b = sorted([question.text, other.text])
            if not veto(a, b):
                found[other.label == question.label].add(Pair(a, b, other.label == question.label))
    return rng.sample(sorted(found[True]), count) + rng.sample(sorted(found[False]), count * 2 // 3)


def tuning_pairs(data: Path, epochs: int, rng: random.Random) -> list[list[Pair]]:
    """A fresh draw for each epoch."""
    banking = [q for q in datasets.banking77(data, "train") if datasets.in_fitted_part(q.text, 70)]
    neighbours = neighbour_pairs(banking, 3600, rng)
    draws = []
    for _ in range(epochs):
        pairs = [pair for family in families(tuning=True) for pair in family_pairs(family, rng)]
        pairs += [Pair(p.a, retyped(p.a, rng), True) for p in rng.sample(pairs, 1500)]
        pairs += [p._replace(b=retyped(p.b, rng)) for p in rng.sample(pairs, 1000)]
        pairs += rng.sample(datasets.ambigqa_traps(data, fitted=True), 700)
        pairs += rng.sample(neighbours, 4500)
        draws.append([Pair(canonical(a), canonical(b), same) for a, b, same in pairs])
    return draws


def _overlap(pair: Pair) -> float:
    a, b = (set(canonical(text).split()) for text in pair[:2])
    return len(a & b) / len(a | b)
