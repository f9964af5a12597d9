"""Fits the policy's classifiers, and prints their cross-validated figures.

pip install scikit-learn
python -m training.fit_policy DATA
"""

import argparse
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from tqdm import tqdm

from benchmarks import datasets
from benchmarks.datasets import Labelled
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import FITTED, MINILM
from semcache_core.matching.wording import trim
from semcache_core.policy.classifier import BUCKETS, KINDS, word_features
from semcache_core.policy.screen import UNSAFE
from semcache_core.tools.tables import read_table

WRITTEN = Path(__file__).parent / "data"
FRAMES = """What are the steps to, what's the way to, Is there a way to, tell me how to, steps to,
    I want to know how to, What is the process to, Where do I go to, is it possible to""".split(",")
EMBEDDING_WEIGHT = 0.7


def word_matrix(texts: list[str]) -> Any:
    rows = [word_features(text) for text in texts]
    values = [len(row) ** -0.5 for row in rows for _ in row]
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((values, np.concatenate(rows), starts), (len(rows), BUCKETS))


def fit(features: Any, labels: Any, groups: Any) -> tuple[Any, Any]:
    """The model, and each row's probabilities from a fit that left its group out."""
    model = LogisticRegression(C=30, max_iter=300)
    unseen = cross_val_predict(
        model, features, labels, groups=groups, cv=GroupKFold(4), method="predict_proba"
    )
    return model.fit(features, labels), unseen


def head(name: str, model: Any) -> dict[str, Any]:
    return {f"{name}.words": model.coef_.T[:BUCKETS], f"{name}.bias": model.intercept_}


def reframed(question: Labelled) -> list[Labelled]:
    """A how-to question in a second frame too, so that its verb is not taken for an order."""
    how_to = re.match(r"(?i)how (?:do|can) i (.*)", question.text)
    if not (how_to and question.label == "info"):
        return [question]
    frame = FRAMES[zlib.crc32(question.text.encode()) % len(FRAMES)]
    return [question, Labelled(f"{frame.strip()} {how_to[1]}", "info")]


def fit_questions(questions: list[Labelled]) -> dict[str, Any]:
    embed = MiniLM(MINILM.locate())
    # The embedding sees end marks, which say nothing of the kind, so both forms are fitted.
    texts = [trim(q.text) for q in questions]
    texts += [
        re.sub(r"[?.!,]", "", t) if t[-1] in "?.!" else t + "?."[i % 2] for i, t in enumerate(texts)
    ]
    labels = np.array([KINDS.index(q.label) for q in questions] * 2)
    groups = np.tile(np.arange(len(questions)) // 25, 2)  # neighbouring lines share a subject
    words = word_matrix(texts)
    vectors = EMBEDDING_WEIGHT * np.array([embed(text) for text in tqdm(texts, mininterval=10)])
    unsafe = [KINDS.index(kind) for kind in UNSAFE]
    weights: dict[str, Any] = {}
    for name, features in [("words", words), ("both", sparse.hstack([words, vectors]).tocsr())]:
        model, unseen = fit(features, labels, groups)
        doubt = unseen[:, unsafe].sum(axis=1)
        for limit in (0.05, 0.1, 0.2, 0.5):
            reused = np.mean(doubt[np.isin(labels, unsafe)] <= limit)
            passed = np.mean(doubt[labels == 0] <= limit)
            print(
                f"{name}, doubt {limit}: {reused:.1%} of unsafe pass, {passed:.1%} of informational"
            )
        weights |= head(name, model)
    return weights | {"both.embedding": EMBEDDING_WEIGHT * model.coef_.T[BUCKETS:]}


def fit_instructions(instructions: list[Labelled], data: Path) -> dict[str, Any]:
    # System prompts often hold retrieved documents, whose sentences order nothing.
    prose = [row[1] for row in datasets.tab_rows(data / "paws-wiki-dev.tsv")[1::8]]
    texts = [row.text for row in instructions] + prose
    labels = np.array([row.label == "transform" for row in instructions] + [False] * len(prose))
    model, unseen = fit(word_matrix(texts), labels, np.arange(len(texts)) // 5)
    written = np.arange(len(texts)) < len(instructions)
    for limit in (0.5, 0.6, 0.85):
        flagged = unseen[:, 1] > limit
        print(
            f"instructions, limit {limit}: {flagged[labels].mean():.1%} of transforming ones "
            f"flagged, {flagged[~labels & written].mean():.1%} of others"
        )
    return head("instructions", model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    data = parser.parse_args().data
    files = sorted((WRITTEN / "questions").glob("*.tsv"))
    questions = [row for path in files for row in datasets.written_labels(path)]
    questions += datasets.public_labels(WRITTEN / "public-labels.tsv", data)
    german = read_table(data / "covid-pairs-de.csv", ["question_1"])
    foreign = sorted({text for (text,) in german})[::2]
    foreign += [row["a"] for row in datasets.json_rows(data / "pawsx-sample.jsonl")][::6]
    questions += [Labelled(text[:200], "foreign") for text in foreign]
    for row in datasets.canard(data, fitted=True):
        questions += [Labelled(row["question"], "followup"), Labelled(row["rewrite"], "info")]
    weights = fit_questions([same for question in questions for same in reframed(question)])
    weights |= fit_instructions(datasets.written_labels(WRITTEN / "instructions.tsv"), data)
    arrays = {name: np.ascontiguousarray(array, np.float16) for name, array in weights.items()}
    save_file(arrays, FITTED / "policy.safetensors")


if __name__ == "__main__":
    main()
