"""Measures the default settings beside plain distance limits, on data that was not fitted on.

Every figure for the cache comes from its public methods.
"""

import argparse
import random
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.datasets import Labelled, Pair
from semcache_core import Policy, Request, SemanticCache
from semcache_core._runtime.vectors import Vector
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.stats.judges import Judge

STREAM_LENGTH = 3000
PATIENT = 30  # seconds: a busy machine must not turn a hit into a miss


class Contender(Protocol):
    def ask(self, question: str, answer: str) -> str | None:
        """Return a stored answer, or keep this one."""

    def clear(self) -> None: ...


class Ours:
    def __init__(self, policy: Policy) -> None:
        self._cache = SemanticCache(":memory:", policy=policy, timeout=PATIENT, audit_rate=0)

    def ask(self, question: str, answer: str) -> str | None:
        result = self._cache.get_or_call(Request(question), lambda: answer)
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


def on_pairs(pairs: list[Pair], cache: Contender) -> str:
    served: dict[bool, list[bool]] = {True: [], False: []}
    for pair in tqdm(pairs, leave=False, disable=None):
        cache.clear()
        cache.ask(pair.a, "An answer.")
        served[pair.same].append(cache.ask(pair.b, "Another.") is not None)
    return f"{share(served[True])} / {share(served[False])}"


def on_stream(questions: list[Labelled], cache: Contender) -> str:
    cache.clear()
    stream = random.Random(0).sample(questions, STREAM_LENGTH)
    answers = [(cache.ask(*row), row.label) for row in tqdm(stream, leave=False, disable=None)]
    wrong = [served != right for served, right in answers if served]
    return f"{len(wrong) / len(stream):.1%} / {share(wrong)}"


def on_policy(questions: list[Labelled], style: Callable[[str], str]) -> str:
    """Unsafe questions that hit when repeated, and informational ones matched by meaning."""
    cache = SemanticCache(":memory:", timeout=PATIENT)
    reused, allowed = [], []
    for text, label in tqdm(questions, leave=False, disable=None):
        cache.clear()
        request = Request(style(text))  # the harder case: a bare string is never exact-only
        cache.store(request, "An answer.")
        result = cache.lookup(request)
        if label == "info":
            allowed.append(result.hit and result.intent is not None)
        else:
            reused.append(result.hit)
    return f"{share(allowed)} of {len(allowed)} / {share(reused)} of {len(reused)}"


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


def on_answers(rows: list[dict[str, Any]], kind: str) -> str:
    judge = Judge(None, None)
    verdicts = [
        judge("", row["answer"], row[kind]) for row in tqdm(rows, leave=False, disable=None)
    ]
    return " / ".join(
        share([v == name for v in verdicts]) for name in ("right", "cannot_tell", "wrong")
    )


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data: docs/benchmarks.md")
    data = parser.parse_args().data
    try:
        pairs = {
            "redis-sample-pairs": datasets.redis_pairs(data),
            "its unfitted half": [
                p for p in datasets.redis_pairs(data) if not datasets.in_fitted_part(p.a, 50)
            ],
            "probe-pairs": datasets.probe_pairs(data),
            "its unseen part": [p for p in datasets.probe_pairs(data) if datasets.unseen(p.a, p.b)],
            "ambigqa-traps": datasets.ambigqa_traps(data, fitted=False),
            "COVID pairs": datasets.covid_pairs(data),
            "our harder pairs": [p for p in datasets.written_pairs() if datasets.unseen(p.a, p.b)],
        }
        streams = {"BANKING77": datasets.banking77(data, "test"), "Bitext": datasets.bitext(data)}
        public = datasets.public_labels(datasets.HELD_OUT / "public-labels.tsv", data)
        follow_ups = datasets.canard(data, fitted=False)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\ndocs/benchmarks.md lists the files and where to get them.")
    contenders: dict[str, Contender] = {
        "SemCache, unscreened": Ours(Policy.unscreened()),
        "SemCache, default policy": Ours(Policy()),
        "distance 0.1": PlainDistance(0.1),
        "distance 0.2": PlainDistance(0.2),
    }
    print_head("Paraphrases served / traps served", *contenders)
    for name, rows in pairs.items():
        print_row([f"{name} ({len(rows):,})", *map(partial(on_pairs, rows), contenders.values())])
    print_head("Hit rate / wrong per hit", *contenders)
    for name, stream in streams.items():
        print_row(
            [f"{name} ({STREAM_LENGTH:,})", *map(partial(on_stream, stream), contenders.values())]
        )

    written = datasets.written_labels(datasets.HELD_OUT / "questions.tsv")
    public, written = ([q for q in qs if datasets.unseen(q.text)] for qs in (public, written))
    styles: list[Callable[[str], str]] = [str, lambda text: re.sub(r"[^\w\s]", "", text).lower()]
    print_head("Informational allowed / unsafe reused", "as written", "lower case, unpunctuated")
    for name, questions in {"public": public, "ours": written, "all": public + written}.items():
        print_row([name, *map(partial(on_policy, questions), styles)])

    print_head("Taken as self-contained", "rewritten to stand alone", "follow-ups")
    print_row(["CANARD", *map(partial(on_follow_ups, follow_ups), ["rewrite", "question"])])

    answers = list(datasets.json_rows(datasets.HELD_OUT / "answers.jsonl"))
    kinds = ("reworded", "subtle", "related")
    print_head("Judged the same / cannot tell / different", *kinds)
    print_row([f"our answers ({len(answers)})", *map(partial(on_answers, answers), kinds)])


if __name__ == "__main__":
    main()
