"""Tunes the verifier further, to tell whether two answers say the same.

pip install torch transformers
python -m training.tune_judge
"""

import random
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.datasets import FOR_FITTING, Pair, json_rows
from semcache_core.matching.models.agreement import READ_TOKENS
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import JUDGE_TUNING, MINILM, VERIFIER_TUNING
from training.tuning import Model, batches, tuned

EPOCHS, BATCH, LEARNING_RATE = 3, 16, 6e-4
_RIVALS = 6  # the answers to other questions that an answer is most easily taken for
_SPELLED = "two three four five six seven eight ten twelve twenty thirty".split()
_POLES = """before/after can/can't will/won't is/isn't does/doesn't always/never more/less
    first/last left/right top/bottom hot/cold warm/cool high/low higher/lower days/weeks
    minutes/hours months/years daily/monthly free/paid add/remove open/close with/without
    above/below increase/decrease enable/disable old/new same/different north/south east/west
    inside/outside automatically/manually email/post maximum/minimum allowed/forbidden"""
_OPPOSITE = {a: b for pair in _POLES.split() for a, b in permutations(pair.split("/"))}


def reworded(rows: list[dict[str, Any]], rng: random.Random) -> Iterator[list[Pair]]:
    """For each epoch: every answer with a rewording, and with a near answer that differs."""
    embed = MiniLM(MINILM.locate())
    answers = [(text, row) for row in rows for text in row["answers"]]
    vectors = np.array([embed(text) for text, _ in answers])
    rivals = [
        [answers[i][0] for i in nearest[:20] if answers[i][1] is not row][:_RIVALS]
        for (_, row), nearest in zip(answers, np.argsort(-vectors @ vectors.T), strict=True)
    ]
    for _ in range(EPOCHS):
        pairs = []
        for (text, row), near in zip(answers, rivals, strict=True):
            twin = rng.choice([other for other in row["answers"] if other != text])
            rival = row["other"] if rng.random() < 0.25 else rng.choice(near)
            pairs += [Pair(text, twin, True), Pair(text, rival, False)]
            if rng.random() < 0.45 and (changed := _with_one_fact_changed(text, twin, rng)):
                pairs.append(Pair(text, changed, False))
            if rng.random() < 0.05:
                pairs.append(Pair(text, rng.choice(answers)[0], False))
        yield [_with_shared_sentence(pair, rng) for pair in pairs]


def _with_one_fact_changed(text: str, twin: str, rng: random.Random) -> str | None:
    """The twin with another number, or the opposite word, where the two had the same."""
    shared = sorted({*re.findall(r"\w+", text)} & {*re.findall(r"\w+", twin)})
    changes = [(w, str(int(w) * rng.choice([2, 3, 5]) or 4)) for w in shared if w.isdecimal()]
    changes += [(w, rng.choice([n for n in _SPELLED if n != w])) for w in shared if w in _SPELLED]
    changes += [(w, _OPPOSITE[w]) for w in shared if w in _OPPOSITE]
    if not changes:
        return None
    word, other = rng.choice(changes)
    return re.sub(rf"\b{word}\b", other, twin)


def _with_shared_sentence(pair: Pair, rng: random.Random) -> Pair:
    """Now and then both end alike, as answers with a stock sign-off do."""
    sentences = re.split(r"(?<=[.!?]) ", pair.a)
    if pair.same or len(sentences) < 3 or rng.random() > 0.1:
        return pair
    return pair._replace(b=f"{pair.b} {sentences[-1]}")


def main() -> None:
    rng = random.Random(0)
    files = sorted(FOR_FITTING.glob("answers/*.jsonl"))
    altered = [
        Pair(row["answer"], row[kind], kind == "reworded")
        for row in json_rows(FOR_FITTING / "altered-answers.jsonl")
        for kind in ("reworded", "subtle")
    ]
    draws = zip(*(reworded(list(json_rows(file)), rng) for file in files), strict=True)
    steps = [
        batch
        for parts in draws
        for batch in batches(
            [pair for part in (*parts, altered, altered) for pair in part], BATCH, rng
        )
    ]
    start = load_file(VERIFIER_TUNING)
    save_file(tuned(Model(start, 2 * READ_TOKENS), steps, LEARNING_RATE), JUDGE_TUNING)


if __name__ == "__main__":
    main()
