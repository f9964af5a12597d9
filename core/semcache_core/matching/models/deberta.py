"""DeBERTa-v3-xsmall on ONNX Runtime: the published weights, tuned and rounded to bytes at load."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from semcache_core._runtime.vectors import Vector
from semcache_core.matching.models.checkpoint import Dense, Weights, Words, opened, rounded
from semcache_core.matching.models.files import FITTED, TOKENIZER
from semcache_core.matching.models.runtime import load_session, load_tokenizer

GRAPH = FITTED / "deberta.onnx"  # from training/build_graph.py
LAYERS, HEADS, HEAD_SIZE = 12, 6, 64
MAX_OFFSET = 128  # up to here, the model's position buckets are plain offsets
_START, _END, _UNKNOWN = 1, 2, 3


class Deberta:
    def __init__(self, folder: Path, tuning: Mapping[str, Vector]) -> None:
        self._session = load_session(GRAPH, prepared(folder, tuning))
        # Second, so that it reuses the memory which preparing the weights has freed.
        self._encode = load_tokenizer(folder / TOKENIZER)
        self._words = Words(folder, "deberta.embeddings.word_embeddings.weight")

    def tokens(self, text: str) -> list[int]:
        # The lowest ids are markers, which typed text such as "[SEP]" must not produce.
        return [max(token, _UNKNOWN) for token in self._encode(text)]

    def logits(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Vector:
        """Contradiction, entailment and neutral, for one pair of texts in one order or in both."""
        texts = [[_START, *a, _END, *b, _END] for a, b in pairs]
        reach = min(length := len(texts[0]), MAX_OFFSET)
        i, j = np.indices((length, length), np.int64)
        offsets = np.clip(i - j, -reach, reach - 1) + reach
        inputs = {
            "words": self._words(texts),
            "offsets": np.tile(offsets, (len(texts), HEADS, 1, 1)),
            "flipped_offsets": np.tile(offsets.T, (len(texts), HEADS, 1, 1)),
        }
        logits: Vector = self._session.run(None, inputs)[0]
        return logits


def same_odds(logits: Vector) -> float:
    """The log odds of entailment, which the tuning makes mean "the same"; the mean over orders."""
    return float((logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2])).mean())


def prepared(folder: Path, tuning: Mapping[str, Vector]) -> Weights:
    file = opened(folder)

    def dense(name: str, factor: float = 1) -> Dense:
        weight = file.get_tensor(f"{name}.weight")
        if (up := tuning.get(f"{name}.weight.up")) is not None:
            weight += up.astype(np.float32) @ tuning[f"{name}.weight.down"]
        return weight * factor, file.get_tensor(f"{name}.bias") * factor

    names = [n for n in set(file.keys()) if "LayerNorm" in n or not n.startswith("deberta")]
    weights = {name: file.get_tensor(name) for name in names}
    weights["pooler.dense.weight"] = dense("pooler.dense")[0]
    weights["classifier.weight"] = dense("classifier")[0]
    table = file.get_tensor("deberta.encoder.rel_embeddings.weight")
    table = table[len(table) // 2 - MAX_OFFSET :][: 2 * MAX_OFFSET]
    offsets = (table - table.mean(1, keepdims=True)) / np.sqrt(table.var(1, keepdims=True) + 1e-7)
    offsets *= weights.pop("deberta.encoder.LayerNorm.weight")
    offsets += weights.pop("deberta.encoder.LayerNorm.bias")
    for layer in (f"deberta.encoder.layer.{n}" for n in range(LAYERS)):
        attention = f"{layer}.attention.self"
        query = dense(f"{attention}.query_proj", (3 * HEAD_SIZE) ** -0.5)
        key, value = dense(f"{attention}.key_proj"), dense(f"{attention}.value_proj")
        for part, (weight, bias) in {"query": query, "key": key}.items():
            projected = weight @ offsets.T + bias[:, None]
            weights[f"{attention}.{part}_offsets"] = projected.reshape(HEADS, HEAD_SIZE, -1)
        weights |= rounded(attention, query, key, value)
        for part in ("attention.output", "intermediate", "output"):
            weights |= rounded(f"{layer}.{part}.dense", dense(f"{layer}.{part}.dense"))
    return weights
