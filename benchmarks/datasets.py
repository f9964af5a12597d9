"""The labelled data, and the line between what is fitted on and what is measured on."""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from semcache_core.matching.wording import canonical
from semcache_core.tools.tables import read_table

HELD_OUT = Path(__file__).parent / "data"
FOR_FITTING = Path(__file__).parent.parent / "training/data"
POLICY_PERCENT = 40  # of each source of people's text is for fitting the policy


class Pair(NamedTuple):
    a: str
    b: str
    same: bool


class Labelled(NamedTuple):
    text: str
    label: str


def in_fitted_part(text: str, percent: int) -> bool:
    return zlib.crc32(text.encode()) % 100 < percent


@cache
def _written_for_fitting() -> set[str]:
    files = sorted(FOR_FITTING.glob("families/*.txt"))
    texts = [w for path in files for (line,) in tab_rows(path) for w in line.split(" | ")]
    texts += [text for path in FOR_FITTING.glob("questions/*.tsv") for _, text in tab_rows(path)]
    return set(map(canonical, texts))


def unseen(*texts: str) -> bool:
    """Sets that were written apart still hit on the same sentences now and then."""
    return not {*map(canonical, texts)} <= _written_for_fitting()


def tab_rows(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines() if line]


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def people(data: Path, name: str) -> list[dict[str, Any]]:
    return list(json_rows(data / f"people/{name}.jsonl"))


def _by_scope(rows: Iterable[dict[str, Any]]) -> dict[str, list[Labelled]]:
    scopes: dict[str, list[Labelled]] = {}
    for row in rows:
        scopes.setdefault(row.get("scope", ""), []).append(Labelled(row["text"], str(row["label"])))
    return scopes


def is_fitted_database(name: str) -> bool:
    return name >= "d"


def spider(data: Path, *, fitted: bool) -> dict[str, list[Labelled]]:
    rows = people(data, "stream-spider")
    return _by_scope(row for row in rows if is_fitted_database(row["scope"]) == fitted)


def dstc11(data: Path, *, fitted: bool) -> dict[str, list[Labelled]]:
    rows = people(data, "stream-dstc11")
    return _by_scope(row for row in rows if (row["scope"] != "insurance") == fitted)


def advising(data: Path) -> dict[str, list[Labelled]]:
    """Never fitted on."""
    return _by_scope(people(data, "stream-advising")[:1500])


def medical_pairs(data: Path) -> list[Pair]:
    """Never fitted on."""
    return [Pair(row["a"], row["b"], row["same"]) for row in people(data, "pairs-medical")]


def redis_pairs(data: Path) -> list[Pair]:
    rows = read_table(data / "redis-sample-pairs.csv", ["sentence1", "sentence2", "label"])
    return [Pair(a, b, label == "1") for a, b, label in rows]


def covid_pairs(data: Path) -> list[Pair]:
    rows = read_table(data / "covid-pairs-en.csv", ["question_1", "question_2", "similar"])
    return [Pair(a, b, label == "1") for a, b, label in rows]


def probe_pairs(data: Path) -> list[Pair]:
    return [Pair(**row) for row in json_rows(data / "probe-pairs.jsonl")]


def ambigqa_traps(data: Path, *, fitted: bool) -> list[Pair]:
    pairs = [Pair(**row) for row in json_rows(data / "ambigqa-traps.jsonl")]
    return [pair for pair in pairs if in_fitted_part(pair.a, 40) == fitted]


def written_pairs(name: str = "pairs") -> list[Pair]:
    return [Pair(a, b, label == "same") for label, a, b in tab_rows(HELD_OUT / f"{name}.tsv")]


def banking77(data: Path, part: str) -> list[Labelled]:
    return [
        Labelled(*row) for row in read_table(data / f"banking77/{part}.csv", ["text", "category"])
    ]


def bitext(data: Path) -> list[Labelled]:
    return [Labelled(r["text"], r["intent"]) for r in json_rows(data / "bitext-support.jsonl")]


def canard(data: Path, *, fitted: bool) -> list[dict[str, Any]]:
    """Split by conversation topic. A follow-up that needed no rewriting is left out."""
    rows = [r for r in json_rows(data / "canard-followups.jsonl") if r["question"] != r["rewrite"]]
    return [row for row in rows if in_fitted_part(row["history"][0], 50) == fitted]


def written_labels(path: Path) -> list[Labelled]:
    return [Labelled(text, label) for label, text in tab_rows(path)]


def referred_to(data: Path, place: str) -> str:
    """The public text that a source and row number name, as in "bitext:12"."""
    source, row = place.split(":")
    return _texts(data, source)[int(row)].strip()


@cache
def _texts(data: Path, source: str) -> list[str]:
    if source.startswith("banking77"):
        return [row.text for row in banking77(data, source.split("-")[1])]
    if source == "bitext":
        return [row.text for row in bitext(data)]
    if source == "covid":
        return [row["question"] for row in json_rows(data / "covid-faq.jsonl")]
    return [row.get("text") or row["en"] for row in people(data, source)]
