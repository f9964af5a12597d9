"""Labelled pairs of questions, and what the matcher sees in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from semcache_core._runtime.vectors import distance
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.guards import veto
from semcache_core.matching.verifiers import Verifier
from semcache_core.matching.wording import canonical, trim
from semcache_core.policy import MAX_QUESTION_CHARACTERS, chance_of_foreign, has_secret
from semcache_core.tools.tables import BadFile, read_rows, refuse, unify

Label = Literal["same", "trap", "unrelated"]
_LABELS: dict[Label, str] = {
    "same": "true yes y t 1 1.0 same",
    "trap": "false no n f 0 0.0 different related trap",
    "unrelated": "unrelated",
}
_COLUMNS = {
    "a": ["a", "sentence1", "question1", "text1"],
    "b": ["b", "sentence2", "question2", "text2"],
    "same": ["same", "label", "similar", "is_duplicate"],
}
NEVER = 3.0  # the distance of a pair that no setting serves


@dataclass(frozen=True)
class Pair:
    a: str
    b: str
    label: Label
    intent: str | None = None
    language: str | None = None


def read_pairs(
    path: Path, columns: Sequence[str] | None = None, language: str | None = None
) -> list[Pair]:
    if columns and len(columns) != 3:
        raise BadFile("Name three columns: the first question, the second, and the label.")
    names = dict(zip(_COLUMNS, ([name] for name in columns), strict=True)) if columns else _COLUMNS
    rows = read_rows(path, names, {"intent": ["intent"], "language": ["language", "lang"]})
    unify(rows, "intent")
    meanings = {word: label for label, words in _LABELS.items() for word in words.split()}
    meanings["related but different"] = "trap"
    refuse(
        [
            f"{row.where}: the label {row.cells['same']!r} is not true/false, yes/no, 1/0 or "
            "same/related/unrelated."
            for row in rows
            if row.cells["same"].lower() not in meanings
        ]
    )
    cells = [row.cells for row in rows]
    language = language or _guess_language([c["a"] for c in cells if "language" not in c])
    return [
        Pair(
            c["a"],
            c["b"],
            meanings[c["same"].lower()],
            c.get("intent"),
            c.get("language", "").lower() or language,
        )
        for c in cells
    ]


def is_exact(pair: Pair) -> bool:
    return canonical(pair.a) == canonical(pair.b) if _matchable(pair) else False


def distance_of(pair: Pair, embedder: Embedder) -> float:
    if not _matchable(pair):
        return NEVER
    return distance(embedder(trim(pair.a)), embedder(trim(pair.b)))


def confidence_of(pair: Pair, verifier: Verifier) -> float:
    """0 where a guard vetoes."""
    return 0.0 if veto(pair.a, pair.b) else verifier.confidence(pair.a, pair.b)


def _matchable(pair: Pair) -> bool:
    return all(len(q) <= MAX_QUESTION_CHARACTERS and not has_secret(q) for q in (pair.a, pair.b))


def _guess_language(questions: list[str]) -> str:
    sample = questions[:: len(questions) // 300 + 1]
    foreign = sum(chance_of_foreign(text) for text in sample)
    return "not English" if foreign > 0.25 * len(sample) else "en"
