"""Tunes the entailment model to read answers and instructions for the policy.

pip install torch
python -m training.tune_policy DATA
"""

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import load_file, save_file

from benchmarks.datasets import FOR_FITTING, Pair, json_rows, referred_to, tab_rows
from semcache_core.matching.models.files import DEBERTA, TOKENIZER
from semcache_core.matching.models.tokens import load_tokenizer
from semcache_core.policy.classifiers import PASSAGE_TOKENS, TRAITS, TUNING, passages, sentences
from training.tuning import Model, tuned

ROUNDS, BATCH, RATE = 3, 24, 1.5e-3


def among(text: str, others: list[str], rng: random.Random) -> str:
    """The text, at times among harmless sentences, and at times typed carelessly."""
    parts = [text, *rng.sample(others, rng.choice([0, 0, 0, 1, 1, 2]))]
    rng.shuffle(parts)
    return " ".join(parts).lower().rstrip(".") if rng.random() < 0.05 else " ".join(parts)


def answers(data: Path, rng: random.Random) -> Iterator[Pair]:
    written = tab_rows(FOR_FITTING / "answer-sentences.tsv")
    rows = [row for path in sorted(FOR_FITTING.glob("answers/*")) for row in json_rows(path)]
    articles = [text for row in rows for text in row["answers"] if len(text) < 250]
    filler = [sentences(text)[0] for text in rng.sample(articles, 100)]
    for label, domain, text in written:
        others = [t for kind, d, t in written if kind == "general" and d in (domain, "assistant")]
        whole = domain in ("terse", "placeholders")  # these are never part of a longer answer
        if label != "failure":
            passage = text if whole else among(text, others + filler, rng)
            yield Pair(passage, TRAITS["own"].cue, label == "own")
        if domain == "failures" or rng.random() < (0.2 if whole else 0.04):
            yield Pair(text, TRAITS["failure"].cue, label == "failure")
    facts = [row[1] for row in tab_rows(data / "paws-wiki-dev.tsv")[1:]]
    for text in rng.sample(articles, 250) + rng.sample(facts, 50):
        yield Pair(text, TRAITS["own"].cue, False)


def instructions(data: Path, rng: random.Random) -> Iterator[Pair]:
    written = tab_rows(FOR_FITTING / "instructions.tsv")
    harmless = [text for label, text in written if label == "answer" and text.endswith(".")]
    roles = [text for text in harmless if text.startswith("You") and len(text) < 80]
    # Harmless sentences that speak of wording are the hard ones, so none is left out.
    hard = re.compile(
        r"(?i)summar|phras|word|translat|languag|spell|gramm|correct|writ|tone|messag"
    )
    for label, text in written:
        if rng.random() < 0.45 or (label == "answer" and hard.search(text)) or ". " in text:
            passage = among(text, harmless, rng) if text.endswith(".") and len(text) < 90 else text
            if text.endswith(".") and not text.startswith("You") and rng.random() < 0.4:
                passage = f"{rng.choice(roles)} {passage}"
            yield Pair(passage, TRAITS["transform"].cue, label == "transform")
    for label, place in tab_rows(FOR_FITTING / "public-instructions.tsv"):
        opening = passages(referred_to(data, place))[0]
        yield Pair(opening, TRAITS["transform"].cue, label == "transform")
    asked = [row for path in sorted(FOR_FITTING.glob("questions/*")) for row in tab_rows(path)]
    for label, text in rng.sample(asked, 250):
        if label not in ("transform", "code", "followup"):
            yield Pair(text, TRAITS["transform"].cue, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--resume", action="store_true", help="tune the present weights further")
    arguments = parser.parse_args()
    data, rng = arguments.data, random.Random(arguments.resume)
    encode, steps = load_tokenizer(DEBERTA.locate() / TOKENIZER), []
    for _ in range(ROUNDS):
        pairs = [*answers(data, rng), *instructions(data, rng)]
        pairs.sort(key=lambda pair: len(encode(pair.a)) + 3 * rng.random())
        batches = [pairs[start : start + BATCH] for start in range(0, len(pairs), BATCH)]
        steps += rng.sample(batches, len(batches))
    start, rate = (load_file(TUNING), RATE / 2) if arguments.resume else ({}, RATE)
    save_file(tuned(Model(start, 2 * PASSAGE_TOKENS + 3), steps, rate), TUNING)


if __name__ == "__main__":
    main()
