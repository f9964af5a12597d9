"""Tunes the entailment model to tell whether two questions take one answer.

It goes on from the present tuning, if there is one.

pip install torch
python -m training.tune_verifier DATA
"""

import argparse
import random
from functools import cache
from pathlib import Path

from safetensors.numpy import load_file, save_file

from semcache_core.matching.models.encoders import EarlyExit, MiniLM
from semcache_core.matching.models.files import MINILM, VERIFIER_TUNING
from training.distillation import Student, odds_of, trained_teacher
from training.pairs import peoples_pairs, unlabelled_pairs, written_pairs
from training.tuning import batches, tuned

BATCH, LEARNING_RATE, TEACHER_PAIRS = 32, 8e-4, 40_000
KEPT = 0.4  # of the weights from before, which keeps the model wary in fields that the pairs lack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    data, embed, rng = parser.parse_args().data, cache(MiniLM(MINILM.locate())), random.Random(2)
    written, unlabelled = written_pairs(rng), unlabelled_pairs(data, embed, rng)
    peoples = peoples_pairs(data, embed, rng)
    teacher = trained_teacher(rng.sample(written + peoples, TEACHER_PAIRS), rng)
    start = load_file(VERIFIER_TUNING) if VERIFIER_TUNING.exists() else {}
    student = Student(start, odds_of(teacher, written + unlabelled, rng), unlabelled)
    steps = batches(written + unlabelled + peoples, BATCH, rng)
    end = tuned(student, steps, LEARNING_RATE, student.losses)
    kept = start.keys() - EarlyExit.prepared(start).keys()
    save_file(end | {n: (1 - KEPT) * end[n] + KEPT * start[n] for n in kept}, VERIFIER_TUNING)


if __name__ == "__main__":
    main()
