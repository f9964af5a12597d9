"""Measures the default settings beside plain distance limits, on data that was not fitted on.

Every figure for the cache comes from its public methods.
"""

import argparse
import random
import re
import string
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.datasets import Labelled, Pair
from semcache_core import Policy, Request, SemanticCache
from semcache_core._runtime.digests import digest
from semcache_core._runtime.vectors import Vector
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.tools.tables import BadFile

STREAM_LENGTH = 3000
PROMPT = "You are a helpful support assistant."
PATIENT = 30  # seconds: a busy machine must not turn a hit into a miss


class Contender(Protocol):
    def ask(self, question: str, answer: str) -> str | None:
        """Return a stored answer, or keep this one."""

    def clear(self) -> None: ...


class Ours:
    def __init__(self, policy: Policy, **options: Any) -> None:
        self._cache = SemanticCache(
            ":memory:", policy=policy, timeout=PATIENT, audit_rate=0, **options
        )

    def ask(self, question: str, answer: str) -> str | None:
        result = self._cache.get_or_call(Request(question, system=PROMPT), lambda: answer)
        return result.answer if result.hit else None

    def clear(self) -> None:
        self._cache.clear()


@lru_cache(50_000)  # every distance is tried on the same questions
def _vector_of(question: str) -> Vector:
    return (default_embedder(None) or sys.exit("The default embedder is needed."))(question)


class PlainDistance:
    """Serves the nearest entry within a limit, with the same embedder."""

    def __init__(self, limit: float, room: int = STREAM_LENGTH) -> None:
        self._limit = limit
        self._vectors = np.empty((room, 384), np.float32)
        self._answers: list[str] = []

    def ask(self, question: str, answer: str) -> str | None:
        vector = _vector_of(question)
        distances = 1 - self._vectors[: len(self._answers)] @ vector
        if len(distances) and distances.min() <= self._limit:
            return self._answers[int(distances.argmin())]
        self._vectors[len(self._answers)] = vector
        self._answers.append(answer)
        return None

    def clear(self) -> None:
        self._answers.clear()


def share(outcomes: Sequence[bool]) -> str:
    return f"{np.mean(outcomes):.1%}" if outcomes else "-"


def is_served(pair: Pair, cache: Contender) -> bool:
    cache.clear()
    cache.ask(pair.a, "An answer.")
    return cache.ask(pair.b, "Another.") is not None


def on_pairs(pairs: list[Pair], cache: Contender) -> str:
    served: dict[bool, list[bool]] = {True: [], False: []}
    for pair in tqdm(pairs, leave=False, disable=None):
        served[pair.same].append(is_served(pair, cache))
    return f"{share(served[True])} / {share(served[False])}"


def on_stream(scopes: Iterable[list[Labelled]], cache: Contender) -> str:
    """Each scope starts cold. An answer says nothing of its question but which label it has."""
    wrong, total = [], 0
    for questions in scopes:
        cache.clear()
        total += len(questions)
        answers = {label: f"See the page on {_code(label)}." for _, label in questions}
        for text, label in tqdm(questions, leave=False, disable=None):
            if served := cache.ask(text, answers[label]):
                wrong.append(served != answers[label])
    return f"{len(wrong) / total:.1%} / {share(wrong)}"


def _code(label: str) -> str:
    """Letters only, since the write gate would notice a number that the question has too."""
    return digest(label)[:12].translate(str.maketrans(string.digits, "ghjkmnpqrs"))


def with_a_perfect_judge(scopes: list[list[Labelled]]) -> list[str]:
    """A ceiling: `escalate` is answered from the labels, which no real model knows."""
    labels: dict[str, str] = {}
    asked = []

    def same(stored: str, question: str) -> bool:
        asked.append(question)
        return labels[stored] == labels[question]

    def in_turn() -> Iterator[list[Labelled]]:
        for questions in scopes:
            labels.update(questions)
            yield questions

    ceiling = on_stream(in_turn(), Ours(Policy.unscreened(), escalate=same))
    return [f"{len(asked) / sum(map(len, scopes)):.1%}", ceiling]


def mistyped(text: str, rng: random.Random) -> str:
    """One letter of one word is dropped, doubled, replaced, or swapped with the next."""
    if not (words := list(re.finditer(r"\b[a-z]{4,}\b", text))):
        return text
    word = rng.choice(words)
    place = rng.randrange(word.start() + 1, word.end() - 1)
    this, following = text[place], text[place + 1]
    other = rng.choice(string.ascii_lowercase.replace(this, ""))
    slips = [following, this * 2 + following, other + following, following + this]
    return text[:place] + rng.choice(slips) + text[place + 2 :]


def on_retyping(pairs: list[Pair], cache: Contender) -> dict[str, str]:
    """The paraphrases that are served, once more as people would type them."""
    rng, lead_ins = random.Random(0), datasets.written_labels(datasets.HELD_OUT / "lead-ins.tsv")

    def led_in(kind: str, text: str) -> str:
        return f"{rng.choice([lead.text for lead in lead_ins if lead.label == kind])} {text}"

    changes: dict[str, Callable[[str], str]] = {
        "one typing error": partial(mistyped, rng=rng),
        "no capitals": str.lower,
        "an idle lead-in": partial(led_in, "idle"),
        "a lead-in that states a condition": partial(led_in, "condition"),
    }
    served = [pair for pair in pairs if pair.same and is_served(pair, cache)]
    return {
        name: f"{share([is_served(p._replace(b=change(p.b)), cache) for p in served])} "
        f"of {len(served)}"
        for name, change in changes.items()
    }


def on_follow_ups(rows: list[dict[str, Any]], key: str) -> str:
    """The share of these questions that a conversation would be served from outside it."""
    cache = SemanticCache(
        ":memory:", policy=Policy(share_across_conversations=True), timeout=PATIENT
    )
    served = []
    for row in tqdm(rows, leave=False, disable=None):
        cache.clear()
        cache.store(Request(row[key]), "An answer.")
        history = [{"role": "assistant", "content": "\n".join(row["history"])}]
        served.append(cache.lookup(Request(row[key], history=history)).hit)
    return f"{share(served)} of {len(served)}"


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def contenders() -> dict[str, Contender]:
    return {
        "SemCache, unscreened": Ours(Policy.unscreened()),
        "SemCache, default policy": Ours(Policy()),
        "distance 0.1": PlainDistance(0.1),
        "distance 0.2": PlainDistance(0.2),
    }


def pair_sets(data: Path) -> dict[str, list[Pair]]:
    redis, probe = datasets.redis_pairs(data), datasets.probe_pairs(data)
    return {
        "redis-sample-pairs": redis,
        "its unfitted half": [p for p in redis if not datasets.in_fitted_part(p.a, 50)],
        "pairs-medical": datasets.medical_pairs(data),
        "ambigqa-traps": datasets.ambigqa_traps(data, fitted=False),
        "COVID pairs": datasets.covid_pairs(data),
        "probe-pairs, unseen part": [p for p in probe if datasets.unseen(p.a, p.b)],
        "our harder pairs": [p for p in datasets.written_pairs() if datasets.unseen(p.a, p.b)],
        "lead-ins that change the question": datasets.written_pairs("telling-lead-ins"),
    }


def streams(data: Path) -> dict[str, list[list[Labelled]]]:
    return {
        "Spider, databases a to c": [*datasets.spider(data, fitted=False).values()],
        "Advising": [*datasets.advising(data).values()],
        "DSTC11, insurance": [*datasets.dstc11(data, fitted=False).values()],
        "BANKING77": [random.Random(0).sample(datasets.banking77(data, "test"), STREAM_LENGTH)],
        "Bitext": [random.Random(0).sample(datasets.bitext(data), STREAM_LENGTH)],
    }


def print_pairs(data: Path) -> None:
    caches = contenders()
    print_head("Paraphrases served / traps served", *caches)
    for name, rows in pair_sets(data).items():
        print_row([f"{name} ({len(rows):,})", *map(partial(on_pairs, rows), caches.values())])


def print_streams(data: Path) -> None:
    caches = contenders()
    print_head("Hit rate / wrong per hit", *caches)
    for name, scopes in streams(data).items():
        size = sum(map(len, scopes))
        print_row([f"{name} ({size:,})", *map(partial(on_stream, scopes), caches.values())])


def print_retyping(data: Path) -> None:
    cache, sets = Ours(Policy.unscreened()), pair_sets(data)
    columns = {
        "Redis and COVID pairs": on_retyping(
            sets["redis-sample-pairs"] + sets["COVID pairs"], cache
        ),
        "Medical pairs": on_retyping(datasets.medical_pairs(data), cache),
    }
    print_head("A served paraphrase is still served with", *columns)
    for change in columns["Medical pairs"]:
        print_row([change, *(column[change] for column in columns.values())])
    print_head("Traps served", "As written", "In lower case")
    for name in ("redis-sample-pairs", "ambigqa-traps"):
        traps = [pair for pair in sets[name] if not pair.same]
        lowered = [Pair(a.lower(), b.lower(), False) for a, b, _ in traps]
        print_row([name, *(share([is_served(p, cache) for p in ps]) for ps in (traps, lowered))])


def print_escalation(data: Path) -> None:
    print_head("With a perfect judge", "Lookups escalated", "Ceiling: hit rate / wrong per hit")
    for name, scopes in streams(data).items():
        print_row([name, *with_a_perfect_judge(scopes)])


def print_follow_ups(data: Path) -> None:
    follow_ups = datasets.canard(data, fitted=False)
    print_head("Taken as self-contained", "rewritten to stand alone", "follow-ups")
    print_row(["CANARD", *map(partial(on_follow_ups, follow_ups), ["rewrite", "question"])])


SECTIONS = {
    "pairs": print_pairs,
    "streams": print_streams,
    "retyping": print_retyping,
    "escalation": print_escalation,
    "follow-ups": print_follow_ups,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    try:
        for section in arguments.only:
            SECTIONS[section](arguments.data)
    except (OSError, BadFile) as error:
        sys.exit(f"{error}\ndocs/benchmarks.md lists the files and where to get them.")


if __name__ == "__main__":
    main()
