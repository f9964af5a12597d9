"""Tunes the entailment model to tell whether two questions take one answer.

It goes on from the present tuning, if there is one.

pip install torch
python -m training.tune_verifier DATA
"""

import argparse
import random
from functools import cache, partial
from pathlib import Path

from safetensors.numpy import load_file, save_file

from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import MINILM, VERIFIER_TUNING
from training.pairs import tuning_pairs
from training.tuning import batches, tuned

BATCH, LEARNING_RATE, MAX_TOKENS = 32, 1e-3, 128
KEPT = 0.25  # of the weights from before, which keeps the model wary in fields that the pairs lack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    rng = random.Random(0)
    pairs = tuning_pairs(parser.parse_args().data, cache(MiniLM(MINILM.locate())), rng)
    save = partial(save_file, filename=VERIFIER_TUNING)
    start = load_file(VERIFIER_TUNING) if VERIFIER_TUNING.exists() else {}
    end = tuned(batches(pairs, BATCH, rng), start, MAX_TOKENS, LEARNING_RATE, save)
    save({name: (1 - KEPT) * end[name] + KEPT * (start or end)[name] for name in end})


if __name__ == "__main__":
    main()
