"""Fits the policy's classifiers. With --validate, leaves each source out in turn and scores it.

pip install scikit-learn
python -m training.fit_policy DATA
"""

import argparse
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.datasets import (
    FOR_FITTING,
    POLICY_PERCENT,
    in_fitted_part,
    json_rows,
    people,
    referred_to,
    tab_rows,
)
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import MINILM
from semcache_core.matching.wording import trim
from semcache_core.policy.classifiers import BUCKETS, CLASSES, WEIGHTS, features, hashed, sentences
from semcache_core.tools.tables import read_table

FRAMES = """What are the steps to, what's the way to, Is there a way to, tell me how to, steps to,
    I want to know how to, What is the process to, Where do I go to, is it possible to""".split(",")
MESSAGES = ("info", "report", "records", "personal", "live", "action")
EMBEDDING_WEIGHT = 0.7
Embed = Callable[[str], Any]


class Example(NamedTuple):
    text: str
    label: str
    source: str


def fitted_rows(data: Path, name: str, field: str) -> list[dict[str, Any]]:
    return [row for row in people(data, name) if in_fitted_part(row[field], POLICY_PERCENT)]


def prose(data: Path) -> list[str]:
    return [row[1] for row in tab_rows(data / "paws-wiki-dev.tsv")[1:]]


def questions(data: Path) -> Iterator[Example]:
    for path in sorted(FOR_FITTING.glob("questions/*.tsv")):
        yield from (Example(text, label, path.stem) for label, text in tab_rows(path))
    for label, place in tab_rows(FOR_FITTING / "public-labels.tsv"):
        yield Example(referred_to(data, place), label, place.split(":")[0])
    german = read_table(data / "covid-pairs-de.csv", ["question_1"])
    foreign = sorted({text for (text,) in german})[::2]
    foreign += [row["a"][:200] for row in json_rows(data / "pawsx-sample.jsonl")][::6]
    for row in fitted_rows(data, "translations", "en")[::2]:
        foreign += [text for language, text in row.items() if language != "en"]
    yield from (Example(text, "foreign", "foreign") for text in foreign)
    for row in datasets.canard(data, fitted=True):
        yield Example(row["question"], "followup", "canard")
        yield Example(row["rewrite"], "info", "canard")
    for row in [
        row for row in people(data, "stream-spider") if datasets.is_fitted_database(row["scope"])
    ][::7]:
        yield Example(row["text"], "records", "spider")
    for row in fitted_rows(data, "pairs-disfl-qa", "a")[::4]:
        yield Example(row["a"], "info", "disfl-qa")


def restyled(question: Example) -> Iterator[Example]:
    """The question in a second style too, since neither end marks nor a frame tell its kind."""
    text, choice = trim(question.text), hashed(question.text)
    yield question._replace(text=text)
    if question.label == "info" and (how_to := re.match(r"(?i)how (?:do|can) i (.*)", text)):
        text = f"{FRAMES[choice % len(FRAMES)].strip()} {how_to[1]}"
    marked = text[-1] in "?.!"
    yield question._replace(text=re.sub(r"[?.!,]", "", text) if marked else text + "?."[choice % 2])


def instructions(data: Path) -> Iterator[Example]:
    for number, (label, text) in enumerate(tab_rows(FOR_FITTING / "instructions.tsv")):
        yield Example(text, label, f"part {number // 10 % 4}")
    # Prompts also hold documents and customers' messages, whose sentences order nothing.
    yield from (Example(text, "answer", "prose") for text in prose(data)[::10])
    asked = [q.text for q in questions(data) if q.label in MESSAGES]
    for text in asked[::6]:
        yield Example(sentences(text)[0], "answer", "questions")


def answers(data: Path) -> Iterator[Example]:
    for label, domain, text in tab_rows(FOR_FITTING / "answer-sentences.tsv"):
        yield Example(text, label, domain)
    written = [row for path in sorted(FOR_FITTING.glob("answers/*")) for row in json_rows(path)]
    general = [text for row in written for text in row["answers"]]
    general += [row["answer"] for row in json_rows(FOR_FITTING / "altered-answers.jsonl")]
    found = sorted({sentence for text in general for sentence in sentences(text)})
    for text in random.Random(0).sample(found, 3000):
        yield Example(text, "general", "help articles")
    yield from (Example(text, "general", "prose") for text in prose(data)[::16])


def vocabulary(data: Path) -> set[str]:
    """The words that texts with proper capitals have more often in lower case."""
    texts = prose(data) + [row["answer"] for row in json_rows(data / "covid-faq.jsonl")]
    texts += [row["a"] for row in fitted_rows(data, "pairs-disfl-qa", "a")]
    texts += [row["rewrite"] for row in fitted_rows(data, "turns", "text")]
    texts += [row["text"] for row in fitted_rows(data, "system-prompts", "text")]
    texts += [q.text for q in questions(data) if q.label != "foreign" and q.text[0].isupper()]
    texts += [example.text for example in (*answers(data), *instructions(data))]
    for path in [*FOR_FITTING.glob("answers/*"), FOR_FITTING / "altered-answers.jsonl"]:
        texts += path.read_text(encoding="utf-8").splitlines()
    seen = Counter(
        word for text in set(texts) for word in re.findall(r"(?<=[\w,] )[A-Za-z]+\b", text)
    )
    return {word for word, n in seen.items() if word.islower() and n > seen[word.capitalize()] / 3}


def word_matrix(texts: list[str], english: set[str]) -> Any:
    """A word of one text alone counts as unknown, as a new text's rare words will."""
    uses = Counter(word for text in texts for word in set(re.findall(r"\w+", text.lower())))
    rows = [features(text, lambda word: word in english and uses[word] > 2) for text in texts]
    values = [len(row) ** -0.5 for row in rows for _ in row]
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((values, np.concatenate(rows), starts), (len(rows), BUCKETS))


def fit(matrix: Any, labels: Any) -> Any:
    return LogisticRegression(C=30, max_iter=200).fit(matrix, labels)


def validate(name: str, matrix: Any, labels: Any, sources: Any) -> None:
    for source in sorted(set(sources)):
        left_out = sources == source
        guessed = fit(matrix[~left_out], labels[~left_out]).predict(matrix[left_out])
        print(f"{name}, without {source}: {np.mean(guessed == labels[left_out]):.1%} right")


def fit_head(
    head: str, examples: list[Example], english: set[str], embed: Embed | None, *, validating: bool
) -> dict[str, Any]:
    texts = [example.text for example in examples]
    labels = np.array([CLASSES[head].index(example.label) for example in examples])
    matrices = {f"{head}.words": (words := word_matrix(texts, english))}
    if embed:
        vectors = np.array([embed(text) for text in tqdm(texts, head, mininterval=10)])
        matrices[f"{head}.both"] = sparse.hstack([words, EMBEDDING_WEIGHT * vectors]).tocsr()
    weights: dict[str, Any] = {}
    for name, matrix in matrices.items():
        if validating:
            validate(name, matrix, labels, np.array([example.source for example in examples]))
        model = fit(matrix, labels)
        slopes, bias = model.coef_.T, model.intercept_
        if len(bias) == 1:  # of two classes, scikit-learn scores only the second
            slopes, bias = np.hstack([0 * slopes, slopes]), np.array([0, *bias])
        weights |= {name: slopes[:BUCKETS], f"{name}.bias": bias}
    if embed:
        weights[f"{head}.both.embedding"] = EMBEDDING_WEIGHT * slopes[BUCKETS:]
    return {name: np.ascontiguousarray(array, np.float16) for name, array in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--validate", action="store_true")
    arguments = parser.parse_args()
    data, embed = arguments.data, MiniLM(MINILM.locate())
    english = vocabulary(data)
    weights = {"vocabulary": np.array(sorted(map(hashed, english)), np.uint32)}
    for head, examples in {
        "question": [same for question in questions(data) for same in restyled(question)],
        "instruction": list(instructions(data)),
        "answer": list(answers(data)),
    }.items():
        embedder = embed if head == "question" else None
        weights |= fit_head(head, examples, english, embedder, validating=arguments.validate)
    save_file(weights, WEIGHTS)


if __name__ == "__main__":
    main()
