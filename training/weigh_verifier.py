"""Weighs the tuned model's output against the other signals, on pairs that it was not tuned on.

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
from benchmarks.datasets import Pair
from semcache_core.matching.guards import veto
from semcache_core.matching.models.defaults import FAR
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import DEBERTA, MINILM
from semcache_core.matching.models.sameness import WEIGHTS, Sameness, Signals
from training.pairs import families, family_pairs

CAUTION = 0.75  # log odds: other fields have harder traps than these pairs


def weighing_pairs(data: Path) -> list[Pair]:
    """Half are in lower case, where the guards see no names and leave more to the model."""
    rng = random.Random(0)
    pairs = [pair for family in families(tuning=False) for pair in family_pairs(family, rng)]
    public = [p for p in datasets.redis_pairs(data) if datasets.in_fitted_part(p.a, 50)]
    pairs = rng.sample(pairs, 2000) + public
    return pairs[::2] + [Pair(a.lower(), b.lower(), same) for a, b, same in pairs[1::2]]


def fitted(model: Sameness, pairs: list[Pair]) -> Signals:
    rows, labels = [], []
    for stored, asked, same in tqdm(pairs, disable=None):
        a, b = model.as_meant(stored, asked)
        signals = model.signals(a, b)
        if signals and signals["distance"] <= FAR and not veto(stored, asked):
            *_, odds = model.estimates(a, b)
            rows.append(signals | {"log_odds": odds})
            labels.append(same)
    fit = LogisticRegression(C=10, fit_intercept=False).fit([[*r.values()] for r in rows], labels)
    fit.coef_[0][list(rows[0]).index("constant")] -= CAUTION
    return {
        name: round(float(weight), 3) for name, weight in zip(rows[0], fit.coef_[0], strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    model = Sameness(DEBERTA.locate(), MiniLM(MINILM.locate()))
    weights = fitted(model, weighing_pairs(parser.parse_args().data))
    WEIGHTS.write_text(json.dumps(weights) + "\n", "utf-8")


if __name__ == "__main__":
    main()
