"""Weighs the tuned model's output against distance, on pairs that it was not tuned on.

pip install scikit-learn
python -m training.weigh_verifier DATA
"""

import argparse
import json
import random
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from benchmarks import datasets
from semcache_core.matching.guards import veto
from semcache_core.matching.models.defaults import FAR
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import DEBERTA, MINILM
from semcache_core.matching.models.sameness import WEIGHTS, Sameness
from training.pairs import families, family_pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    rng = random.Random(0)
    pairs = [pair for family in families(tuning=False) for pair in family_pairs(family, rng)]
    public = datasets.redis_pairs(parser.parse_args().data)
    pairs = rng.sample(pairs, 2000) + [p for p in public if datasets.in_fitted_part(p.a, 50)]
    model = Sameness(DEBERTA.locate(), MiniLM(MINILM.locate()))
    rows = [(model.signals(a, b), same) for a, b, same in tqdm(pairs) if not veto(a, b)]
    rows = [(signals, same) for signals, same in rows if signals["distance"] <= FAR]
    fit = LogisticRegression(C=10, fit_intercept=False).fit(
        [list(signals.values()) for signals, _ in rows], [same for _, same in rows]
    )
    weights = dict(zip(rows[0][0], fit.coef_[0], strict=True))
    WEIGHTS.write_text(json.dumps({k: round(w, 3) for k, w in weights.items()}) + "\n", "utf-8")


if __name__ == "__main__":
    main()
