"""Tunes the entailment model to tell whether two questions take one answer.

pip install torch transformers
python -m training.tune_verifier DATA
"""

import argparse
import random
from pathlib import Path

from safetensors.numpy import save_file

from semcache_core.matching.models.files import VERIFIER_TUNING
from training.pairs import tuning_pairs
from training.tuning import batches, tuned

EPOCHS, BATCH, LEARNING_RATE, MAX_TOKENS = 2, 32, 8e-4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    rng = random.Random(0)
    draws = tuning_pairs(parser.parse_args().data, EPOCHS, rng)
    steps = [batch for pairs in draws for batch in batches(pairs, BATCH, rng)]
    save_file(tuned(steps, {}, MAX_TOKENS, LEARNING_RATE), VERIFIER_TUNING)


if __name__ == "__main__":
    main()
