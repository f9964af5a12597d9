"""Weighs the audit judge's signals, on our own reworded and altered answers.

pip install scikit-learn
python -m training.weigh_judge
"""

import json
import sys
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from benchmarks import datasets
from semcache_core.models.agreement import WEIGHTS
from semcache_core.models.defaults import default_judge


def main() -> None:
    judge = default_judge(None) or sys.exit("The default models are needed.")
    rows = list(datasets.json_rows(Path(__file__).parent / "data/answers.jsonl"))
    kinds = ("reworded", "subtle", "related")
    signals = [judge.signals(row["answer"], row[kind]) for row in tqdm(rows) for kind in kinds]
    fit = LogisticRegression(C=10, fit_intercept=False).fit(
        [list(row.values()) for row in signals], [kind != "reworded" for kind in kinds] * len(rows)
    )
    weights = {name: round(w, 3) for name, w in zip(signals[0], fit.coef_[0], strict=True)}
    WEIGHTS.write_text(json.dumps(weights) + "\n", "utf-8")


if __name__ == "__main__":
    main()
