"""Tunes the entailment model on pairs. Low-rank updates are small enough to ship."""

import random
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional
from tqdm import tqdm

from benchmarks.datasets import Pair
from semcache_core.matching.models.encoders import Deberta
from semcache_core.matching.models.files import CHECKPOINT, DEBERTA, TOKENIZER, ModelFiles
from semcache_core.matching.models.tokens import Encode, load_unigram

RANK = 16
LAYERS, HEAD_SIZE, MAX_OFFSET = Deberta.LAYERS, Deberta.HEAD_SIZE, Deberta.MAX_OFFSET
Updates = dict[str, Any]


class Model:
    """DeBERTa's forward pass in bfloat16, which a CPU trains faster than that of `transformers`.

    The lowest layers are `frozen`, since they gain least from tuning.
    """

    def __init__(
        self, start: Mapping[str, Any], tokens: int, files: ModelFiles = DEBERTA, frozen: int = 3
    ) -> None:
        torch.manual_seed(0)
        published = safetensors.torch.load_file(files.locate() / CHECKPOINT)
        self._weights = {name: weight.bfloat16() for name, weight in published.items()}
        self._heads = len(published["pooler.dense.bias"]) // HEAD_SIZE
        self._most = (tokens - 3) // 2
        self.updates: Updates = {}
        fixed = tuple(f"deberta.encoder.layer.{n}." for n in range(frozen))
        for name, weight in published.items():
            if name.endswith(("dense.weight", "proj.weight")):
                rows, columns = weight.shape
                down, up = torch.randn(RANK, columns) / columns**0.5, torch.zeros(rows, RANK)
                for part, fresh in {f"{name}.down": down, f"{name}.up": up}.items():
                    update = torch.tensor(start[part]).float() if start else fresh
                    self.updates[part] = update.requires_grad_(not name.startswith(fixed))

    def __call__(self, pairs: Iterable[Pair]) -> Any:
        """The log odds of entailment."""
        return self.finished(*self.partway(pairs))

    def partway(self, pairs: Iterable[Pair]) -> tuple[Any, Any]:
        """The states after the lower layers, and which of them are padding."""
        texts = [
            torch.tensor([1, *_encode(a)[: self._most], 2, *_encode(b)[: self._most], 2])
            for a, b, _ in pairs
        ]
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        words = self._weights["deberta.embeddings.word_embeddings.weight"][ids]
        x = self._norm("deberta.embeddings", words)
        return self._through(range(Deberta.LOWER_LAYERS), x, ids == 0), ids == 0

    def finished(self, states: Any, padding: Any) -> Any:
        x = self._through(range(Deberta.LOWER_LAYERS, LAYERS), states, padding)
        logits = self._dense("classifier", functional.gelu(self._dense("pooler.dense", x))).float()
        return logits[:, 1] - logits[:, [0, 2]].logsumexp(1)

    def _through(self, layers: range, x: Any, padding: Any) -> Any:
        length, mask = x.shape[1], (padding * -1e4).bfloat16()[None, :, None, :]
        table = self._weights["deberta.encoder.rel_embeddings.weight"]
        reach = (torch.arange(2 * length) - length + 1).clamp(-MAX_OFFSET, MAX_OFFSET - 1)
        rows = len(table) // 2 + torch.stack([(-reach).clamp(max=MAX_OFFSET - 1), reach])
        offsets = self._norm("deberta.encoder", table[rows])
        for layer in layers:
            name = f"deberta.encoder.layer.{layer}"
            attended = self._attend(f"{name}.attention.self", x, offsets, mask)
            if layer == LAYERS - 1:  # only the first token is read from here on
                x, attended = x[:, 0], attended[:, 0]
            attended = self._dense(f"{name}.attention.output.dense", attended)
            x = self._norm(f"{name}.attention.output", x + attended)
            inner = functional.gelu(self._dense(f"{name}.intermediate.dense", x))
            x = self._norm(f"{name}.output", x + self._dense(f"{name}.output.dense", inner))
        return x

    def _attend(self, name: str, x: Any, offsets: Any, mask: Any) -> Any:
        count, length, _ = x.shape

        def heads(part: str, y: Any) -> Any:
            projected = self._dense(f"{name}.{part}_proj", y)
            return projected.view(-1, self._heads, HEAD_SIZE).transpose(0, 1).contiguous()

        def by_offset(content: Any, table: Any) -> Any:
            # Reading the rows one shorter than they are shifts each by one: a free gather.
            flat = (content @ table.mT).view(self._heads, count, -1)[..., length - 1 : -1]
            return flat.unflatten(-1, (length, -1))[..., :length]

        query, key, value = (heads(part, x) for part in ("query", "key", "value"))
        shape = (self._heads, count, length, HEAD_SIZE)
        scores = (
            query.view(shape) @ key.view(shape).mT
            + by_offset(query, heads("key", offsets[0]))
            + by_offset(key, heads("query", offsets[1])).mT
        )
        mixed = (scores * (3 * HEAD_SIZE) ** -0.5 + mask).softmax(-1) @ value.view(shape)
        return mixed.permute(1, 2, 0, 3).flatten(2)

    def _dense(self, name: str, x: Any) -> Any:
        rows = x.flatten(0, -2)
        y = functional.linear(rows, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])
        if (down := self.updates.get(f"{name}.weight.down")) is not None:
            y.addmm_(rows @ down.bfloat16().T, self.updates[f"{name}.weight.up"].bfloat16().T)
        return y.view(*x.shape[:-1], -1)

    def _norm(self, name: str, x: Any) -> Any:
        weight, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, weight.shape, weight, bias, 1e-7)

    def saved(self) -> Updates:
        return {name: u.detach().numpy().astype(np.float16) for name, u in self.updates.items()}


def batches(pairs: list[Pair], size: int, rng: random.Random) -> list[list[Pair]]:
    """Batches of like length, in a random order, each pair in a random direction."""
    turned = [pair if rng.random() < 0.5 else Pair(pair.b, pair.a, pair.same) for pair in pairs]
    turned.sort(key=lambda pair: len(_encode(f"{pair.a} {pair.b}")) + rng.random())
    result = [turned[start : start + size] for start in range(0, len(turned), size)]
    rng.shuffle(result)
    return result


def label_losses(log_odds: Any, batch: list[Pair]) -> Any:
    target = torch.tensor([pair.same for pair in batch]) * 0.98 + 0.01  # some labels are wrong
    return functional.binary_cross_entropy_with_logits(log_odds, target, reduction="none")


def tuned(
    model: Model,
    steps: list[list[Pair]],
    rate: float,
    losses: Callable[[list[Pair]], Any] | None = None,
) -> Updates:
    trained = [update for update in model.updates.values() if update.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1 - step / len(steps))
    )
    mean_loss = 0.5
    for batch in (progress := tqdm(steps, mininterval=10)):
        loss = (losses(batch) if losses else label_losses(model(batch), batch)).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        mean_loss += (loss.item() - mean_loss) / 100
        progress.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
    return model.saved()


def _encode(text: str) -> list[int]:
    return _tokenizer()(text)


@cache
def _tokenizer() -> Encode:
    return load_unigram(DEBERTA.locate() / TOKENIZER)  # every size of the model has the same
