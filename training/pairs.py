"""The pairs that the verifier is tuned on, and those kept back to weigh its output."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations, product
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Labelled, Pair
from semcache_core._runtime.vectors import Vector, distance
from semcache_core.matching.guards import veto
from semcache_core.matching.models.defaults import FAR
from semcache_core.matching.wording import canonical, trim
from training import variants
from training.variants import Family

FAMILIES = Path(__file__).parent / "data/families"
T = TypeVar("T")
Embed = Callable[[str], Vector]


def families(*, tuning: bool) -> list[Family]:
    return [
        family
        for path in sorted(FAMILIES.glob("*.txt"))
        for family in variants.read_families(path)
        if datasets.in_fitted_part("\n".join(map(" | ".join, family)), 88) == tuning
    ]


def family_pairs(family: Family, rng: random.Random, most: int = 1000) -> list[Pair]:
    """Paraphrases within each meaning, and as many traps: half the most alike, half at random."""
    same = [Pair(a, b, True) for wordings in family for a, b in combinations(wordings, 2)]
    same = _some(same, min(most, 4 * len(family) if len(same) < 100 else 20), rng)
    traps = [Pair(a, b, False) for x, y in combinations(family, 2) for a, b in product(x, y)]
    traps.sort(key=lambda pair: _overlap(pair) + 0.3 * rng.random(), reverse=True)
    half = len(same) // 2
    return same + traps[:half] + _some(traps[half:], half, rng)


def neighbours(scopes: Iterable[list[Labelled]], embed: Embed, count: int) -> list[Pair]:
    """What a cache meets in dense traffic: near questions, with the same answer or another."""
    found = set()
    for questions in scopes:
        vectors = np.array([embed(trim(question.text)) for question in questions])
        for question, vector in zip(questions, vectors, strict=True):
            for row in np.argsort(-(vectors @ vector))[1 : count + 1]:
                a, b = sorted([question.text, questions[row].text])
                found.add(Pair(a, b, questions[row].label == question.label))
    return sorted(found)


def written_pairs(rng: random.Random) -> list[Pair]:
    written = families(tuning=True)
    ours = [pair for family in written for pair in family_pairs(family, rng)]
    tasks = re.findall(r"(?im)^how (?:do|can) i ([\w ]+)\??$", "\n".join(p.a for p in ours))
    framed = [variants.about_a_subject(rng) for _ in range(500)]
    framed += [variants.about_a_task(task, rng) for task in _some(sorted({*tasks}), 300, rng)]
    framed += [variants.narrowed(rng) for _ in range(100)]
    pairs = _some(ours, 40_000, rng)
    pairs += [pair for family in framed for pair in family_pairs(family, rng, most=6)]

    # Near-identity must not be learned as a trap, so half of these start from a question itself.
    short = [pair for pair in pairs if len(pair.a + pair.b) < 130]
    bases = ours + [Pair(p.a, p.a, True) for p in _some(short, len(ours) // 3, rng)]
    pairs += [variants.with_background(pair, rng) for pair in _some(bases, 10_000, rng)]
    pairs += [p._replace(b=variants.with_a_slip(p.b, rng)) for p in _some(bases, 3000, rng)]
    pairs += _some([q for p in ours if (q := variants.with_another_owner(p.a, rng))], 400, rng)
    named = [pair for pair in pairs if pair.same and variants.names_in(pair.b)]
    names = sorted({name for pair in named for name in variants.names_in(pair.b)})
    pairs += [variants.with_another_name(pair, names, rng) for pair in _some(named, 2000, rng)]
    pairs += [variants.with_an_occasion(pair, rng) for pair in _some(bases, 4000, rng)]
    same = [pair for pair in bases if pair.same]
    pairs += [variants.with_a_telling_remark(pair, rng) for pair in _some(same, 1500, rng)]
    return _as_read(pairs)


def unlabelled_pairs(data: Path, embed: Embed, rng: random.Random) -> list[Pair]:
    """Near questions that nobody has compared, for a teacher to label. `same` means nothing."""
    messages = [row["text"] for row in datasets.people(data, "messages-nlupp")]
    asked = [row["a"] for row in datasets.people(data, "pairs-disfl-qa")]
    asked += [row["rewrite"] for row in datasets.people(data, "turns")]
    asked += [text for pair in datasets.ambigqa_traps(data, fitted=True) for text in pair[:2]]
    # One wording of each family, so that its neighbours are of other families.
    ours = families(tuning=True)
    written = [[rng.choice(rng.choice(family)) for family in ours] for _ in range(5)]
    scopes = [[Labelled(t, t) for t in sorted({*texts})] for texts in (messages, asked, *written)]
    found = [
        pair
        for pair in neighbours(scopes, embed, 4)
        if distance(embed(trim(pair.a)), embed(trim(pair.b))) < FAR and _may_be_read(pair)
    ]
    return _as_read(_some(found, 20_000, rng))


def peoples_pairs(data: Path, embed: Embed, rng: random.Random) -> list[Pair]:
    def balanced(pairs: list[Pair], same: int, different: int) -> list[Pair]:
        kept = [p for p in pairs if _may_be_read(p)]
        return _some([p for p in kept if p.same], same, rng) + _some(
            [p for p in kept if not p.same], different, rng
        )

    banking = [q for q in datasets.banking77(data, "train") if datasets.in_fitted_part(q.text, 70)]
    # Thinned out, the questions have the farther neighbours that a young cache offers.
    thinned = [banking, *(banking[start::6] for start in range(6))]
    spider = datasets.spider(data, fitted=True).values()
    reworded = [
        Pair(row["text"], row["synonyms"], True)
        for row in datasets.people(data, "stream-spider")
        if row["text"] != row["synonyms"] and datasets.is_fitted_database(row["scope"])
    ]
    by_label: defaultdict[str, list[str]] = defaultdict(list)
    for questions in spider:
        for text, label in questions:
            by_label[label].append(text)
    asked_twice = [
        Pair(a, b, True) for texts in by_label.values() for a, b in combinations(texts, 2)
    ]
    traps = [pair for pair in neighbours(spider, embed, 4) if not pair.same]
    corrected = [Pair(**row) for row in datasets.people(data, "pairs-disfl-qa")]
    pairs = [
        *balanced(neighbours(thinned, embed, 5), 16_000, 9000),
        *balanced(asked_twice + traps, 2500, 4500),
        *balanced(asked_twice, 1000, 0),
        *balanced(reworded, 700, 0),
        *balanced(neighbours(datasets.dstc11(data, fitted=True).values(), embed, 10), 1500, 1200),
        *balanced(corrected, 400, 0),
        *datasets.ambigqa_traps(data, fitted=True),
    ]
    return _as_read(pairs)


def _may_be_read(pair: Pair) -> bool:
    """A vetoed paraphrase would teach the model to overlook names and numbers."""
    return len(pair.a + pair.b) < 260 and not veto(pair.a, pair.b)


def _as_read(pairs: list[Pair]) -> list[Pair]:
    return [Pair(canonical(a), canonical(b), same) for a, b, same in pairs]


def _some(items: list[T], most: int, rng: random.Random) -> list[T]:
    return rng.sample(items, min(most, len(items)))


def _overlap(pair: Pair) -> float:
    a, b = (set(canonical(text).split()) for text in pair[:2])
    return len(a & b) / len(a | b)
