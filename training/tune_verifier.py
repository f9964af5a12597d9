"""Tunes the entailment model to tell whether two questions take one answer.

    pip install torch transformers
    python -m training.tune_verifier DATA

Only low-rank updates are learned, so they are small enough to ship in the package.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.datasets import Pair
from semcache_core.models.files import DEBERTA, FITTED
from training.pairs import tuning_pairs

RANK, EPOCHS, BATCH, LEARNING_RATE, MAX_TOKENS = 16, 2, 32, 8e-4, 64


def load_model() -> Any:
    model = AutoModelForSequenceClassification.from_pretrained(
        DEBERTA.repo, revision=DEBERTA.revision
    ).requires_grad_(False)
    # Short pairs use only the middle of the position table; cutting the rest halves the time.
    encoder = model.deberta.encoder
    table = encoder.rel_embeddings.weight
    table.data = table.data[256 - MAX_TOKENS : 256 + MAX_TOKENS]
    for layer in encoder.layer:
        layer.attention.self.pos_ebd_size = MAX_TOKENS
    return model


def add_updates(model: Any) -> dict[str, Any]:
    updates = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "classifier":
            down = torch.randn(RANK, module.in_features) / module.in_features**0.5
            up = torch.zeros(module.out_features, RANK)
            updates[f"{name}.weight.down"] = down.requires_grad_()
            updates[f"{name}.weight.up"] = up.requires_grad_()
            module.register_forward_hook(lambda _, x, y, d=down, u=up: y + x[0] @ d.T @ u.T)
    return updates


def batches(pairs: list[Pair], rng: random.Random) -> list[list[Pair]]:
    """Batches of like length, in a random order, each pair in a random direction."""
    turned = [pair if rng.random() < 0.5 else Pair(pair.b, pair.a, pair.same) for pair in pairs]
    turned.sort(key=lambda pair: len(pair.a + pair.b) * rng.uniform(0.85, 1.15))
    result = [turned[start : start + BATCH] for start in range(0, len(turned), BATCH)]
    rng.shuffle(result)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    rng = random.Random(0)
    torch.manual_seed(0)
    draws = tuning_pairs(parser.parse_args().data, EPOCHS, rng)
    steps = [batch for pairs in draws for batch in batches(pairs, rng)]
    tokenizer = AutoTokenizer.from_pretrained(DEBERTA.repo, revision=DEBERTA.revision)
    model = load_model()
    updates = add_updates(model)
    optimizer = torch.optim.AdamW(updates.values(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1 - step / len(steps))
    )
    mean_loss = 0.5
    for batch in (progress := tqdm(steps, mininterval=10)):
        a, b, same = zip(*batch, strict=True)
        inputs = tokenizer(
            list(a),
            list(b),
            padding=True,
            truncation=True,
            max_length=MAX_TOKENS,
            return_tensors="pt",
        )
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(**inputs).logits.float()
        log_odds = logits[:, 1] - logits[:, [0, 2]].logsumexp(1)
        target = torch.tensor(same) * 0.98 + 0.01  # some labels are wrong
        loss = torch.nn.functional.binary_cross_entropy_with_logits(log_odds, target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(updates.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        mean_loss += (loss.item() - mean_loss) / 100
        progress.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
    arrays = {name: update.detach().numpy().astype(np.float16) for name, update in updates.items()}
    save_file(arrays, FITTED / "verifier.safetensors")


if __name__ == "__main__":
    main()
