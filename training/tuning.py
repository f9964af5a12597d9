"""Tunes the entailment model on pairs. Low-rank updates are small enough to ship."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.datasets import Pair
from semcache_core.matching.models.deberta import MAX_OFFSET
from semcache_core.matching.models.files import DEBERTA

RANK = 16


def load_model(reach: int) -> Any:
    model = AutoModelForSequenceClassification.from_pretrained(
        DEBERTA.repo, revision=DEBERTA.revision
    ).requires_grad_(False)
    # Offsets past the reach count as the reach, and cutting the table halves the time.
    encoder = model.deberta.encoder
    table = encoder.rel_embeddings.weight
    table.data = table.data[256 - reach : 256 + reach]
    for layer in encoder.layer:
        layer.attention.self.pos_ebd_size = reach
    return model


def add_updates(model: Any, start: Mapping[str, Any]) -> dict[str, Any]:
    updates = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "classifier":
            down = torch.randn(RANK, module.in_features) / module.in_features**0.5
            up = torch.zeros(module.out_features, RANK)
            if start:
                down, up = (
                    torch.tensor(start[f"{name}.weight.{p}"]).float() for p in ("down", "up")
                )
            updates[f"{name}.weight.down"] = down.requires_grad_()
            updates[f"{name}.weight.up"] = up.requires_grad_()
            module.register_forward_hook(lambda _, x, y, d=down, u=up: y + x[0] @ d.T @ u.T)
    return updates


def batches(pairs: list[Pair], size: int, rng: random.Random) -> list[list[Pair]]:
    """Batches of like length, in a random order, each pair in a random direction."""
    turned = [pair if rng.random() < 0.5 else Pair(pair.b, pair.a, pair.same) for pair in pairs]
    turned.sort(key=lambda pair: len(pair.a + pair.b) * rng.uniform(0.85, 1.15))
    result = [turned[start : start + size] for start in range(0, len(turned), size)]
    rng.shuffle(result)
    return result


def tuned(
    steps: list[list[Pair]], start: Mapping[str, Any], tokens: int, rate: float
) -> dict[str, Any]:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(DEBERTA.repo, revision=DEBERTA.revision)
    model = load_model(min(tokens, MAX_OFFSET))
    updates = add_updates(model, start)
    optimizer = torch.optim.AdamW(updates.values(), rate, fused=True)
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
            max_length=tokens,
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
    return {name: update.detach().numpy().astype(np.float16) for name, update in updates.items()}
