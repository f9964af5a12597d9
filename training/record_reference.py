"""Records what `transformers` computes, for the tests to hold our own inference against.

pip install torch transformers
python -m training.record_reference
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from semcache_core.matching.models.files import DEBERTA, MINILM, VERIFIER_TUNING

REFERENCE = Path(__file__).parent.parent / "tests/models/reference.json"
PAIRS = [
    ("How do I mute a channel?", "way to silence one channel"),
    ("Convert 10 € to ¥", "Convert 10 ¥ to €"),
    ("a", "Où est le café?"),
    ("Why is the sky blue by day and red at dusk? " * 5, "What makes the sky change colour? " * 8),
]


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(DEBERTA.repo, revision=DEBERTA.revision)
    model = AutoModelForSequenceClassification.from_pretrained(
        DEBERTA.repo, revision=DEBERTA.revision
    )

    def logits() -> list[Any]:
        inputs = [tokenizer([a, b], [b, a], return_tensors="pt") for a, b in PAIRS]
        return [model(**pair).logits.double().round(decimals=4).tolist() for pair in inputs]

    reference = {"pairs": PAIRS, "published": logits()}
    tuning = load_file(VERIFIER_TUNING)
    for name, weight in model.named_parameters():
        if f"{name}.up" in tuning:
            weight += tuning[f"{name}.up"].float() @ tuning[f"{name}.down"].float()
    reference["tuned"] = logits()

    tokenizer = AutoTokenizer.from_pretrained(MINILM.repo, revision=MINILM.revision)
    model = AutoModel.from_pretrained(MINILM.repo, revision=MINILM.revision)
    vectors = [
        [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in pair]
        for pair in PAIRS
    ]
    reference["distances"] = [
        round(1 - torch.cosine_similarity(a, b, 0).item(), 5) for a, b in vectors
    ]
    REFERENCE.write_text(json.dumps(reference) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
