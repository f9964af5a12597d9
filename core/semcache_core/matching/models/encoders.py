"""The default models on ONNX Runtime: the published weights, rounded to bytes at load."""

import json
import mmap
import os
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from semcache_core._runtime.batches import Batcher
from semcache_core._runtime.vectors import Vector, unit
from semcache_core.matching.models.files import CHECKPOINT, FITTED, TOKENIZER, fingerprint
from semcache_core.matching.models.tokens import load_tokenizer, load_unigram

Dense = tuple[Vector, Vector]  # a weight and a bias
Weights = dict[str, np.ndarray]  # under the names that a graph knows them by
_LEVELS = 63  # with 127, sums overflow on processors without VNNI
_BATCH_TOKENS = 80  # past this, attention over all of them costs more than the batch saves


class MiniLM:
    """all-MiniLM-L6-v2, the embedder."""

    GRAPH = FITTED / "minilm.onnx"  # from training/build_graph.py
    LAYERS, HEADS, HEAD_SIZE = 6, 12, 32
    _START, _END = 101, 102
    _MAX_TOKENS = 254

    def __init__(self, folder: Path) -> None:
        self.name = f"all-MiniLM-L6-v2@{fingerprint(folder / CHECKPOINT)}"
        self._encode = load_tokenizer(folder / TOKENIZER)
        self._run = _batched(self.GRAPH, self.prepared(folder), by_token=True)
        self._words = _Words(folder, "embeddings.word_embeddings.weight")

    def __call__(self, text: str) -> Vector:
        words = self._words([self._START, *self._encode(text)[: self._MAX_TOKENS], self._END])
        return unit(self._run(words).sum(axis=0))

    @classmethod
    def prepared(cls, folder: Path) -> Weights:
        file = _opened(folder)

        def dense(name: str, factor: float = 1) -> Dense:
            return file.get_tensor(f"{name}.weight") * factor, file.get_tensor(
                f"{name}.bias"
            ) * factor

        weights = {name: file.get_tensor(name) for name in set(file.keys()) if "LayerNorm" in name}
        weights["by_position"] = file.get_tensor("embeddings.position_embeddings.weight")
        weights["by_position"] += file.get_tensor("embeddings.token_type_embeddings.weight")[0]
        for layer in (f"encoder.layer.{n}" for n in range(cls.LAYERS)):
            attention = f"{layer}.attention.self"
            query = dense(f"{attention}.query", cls.HEAD_SIZE**-0.5)
            weights |= _rounded(
                attention, query, dense(f"{attention}.key"), dense(f"{attention}.value")
            )
            for part in ("attention.output", "intermediate", "output"):
                weights |= _rounded(f"{layer}.{part}.dense", dense(f"{layer}.{part}.dense"))
        return weights


class Deberta:
    """DeBERTa-v3-xsmall, which reads two texts together, with a low-rank tuning added."""

    GRAPHS = FITTED / "deberta-lower.onnx", FITTED / "deberta-upper.onnx"
    LAYERS, LOWER_LAYERS, HEADS, HEAD_SIZE = 12, 8, 6, 64
    MAX_OFFSET = 128  # up to here, the model's position buckets are plain offsets
    _START, _END = 1, 2

    def __init__(self, folder: Path, tuning: Mapping[str, Vector]) -> None:
        lower, upper = zip(self.GRAPHS, self.prepared(folder, tuning), strict=True)
        self._lower, self._upper = _batched(*lower, by_token=True), _batched(*upper, by_token=False)
        self.tokens = load_unigram(folder / TOKENIZER)  # typed text never gives a marker
        self._words = _Words(folder, "deberta.embeddings.word_embeddings.weight")

    def logits(self, a: list[int], b: list[int]) -> Vector:
        """Contradiction, entailment and neutral."""
        return self.finished(self.partway(a, b))

    def partway(self, a: list[int], b: list[int]) -> Vector:
        """Each token's state after the lower layers."""
        return self._lower(self._words([self._START, *a, self._END, *b, self._END]))

    def finished(self, states: Vector) -> Vector:
        return self._upper(states)

    @classmethod
    def prepared(cls, folder: Path, tuning: Mapping[str, Vector]) -> tuple[Weights, Weights]:
        """Those of the lower layers, and of the upper ones."""
        file = _opened(folder)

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
        table = table[len(table) // 2 - cls.MAX_OFFSET :][: 2 * cls.MAX_OFFSET]
        offsets = (table - table.mean(1, keepdims=True)) / np.sqrt(
            table.var(1, keepdims=True) + 1e-7
        )
        offsets *= weights.pop("deberta.encoder.LayerNorm.weight")
        offsets += weights.pop("deberta.encoder.LayerNorm.bias")
        for layer in (f"deberta.encoder.layer.{n}" for n in range(cls.LAYERS)):
            attention = f"{layer}.attention.self"
            query = dense(f"{attention}.query_proj", (3 * cls.HEAD_SIZE) ** -0.5)
            key, value = dense(f"{attention}.key_proj"), dense(f"{attention}.value_proj")
            projected = np.stack([offsets @ weight.T + bias for weight, bias in (key, query)], 1)
            by_head = projected.reshape(-1, 2, cls.HEADS, cls.HEAD_SIZE)
            weights[f"{attention}.offsets"] = by_head.astype(np.float16)
            weights |= _rounded(attention, query, key, value)
            for part in ("attention.output", "intermediate", "output"):
                weights |= _rounded(f"{layer}.{part}.dense", dense(f"{layer}.{part}.dense"))
        parts = ("deberta.emb", *(f"deberta.encoder.layer.{n}." for n in range(cls.LOWER_LAYERS)))
        lower = {name: weights.pop(name) for name in list(weights) if name.startswith(parts)}
        return lower, weights


class EarlyExit:
    """Estimates a tuned DeBERTa's log odds from its lower layers."""

    GRAPH = FITTED / "exit.onnx"

    def __init__(self, tuning: Mapping[str, Vector]) -> None:
        self._session = _load_session(self.GRAPH, self.prepared(tuning))

    def __call__(self, states: Vector) -> float:
        return float(self._session.run(None, {"states": states})[0].item())

    @staticmethod
    def prepared(tuning: Mapping[str, Vector]) -> Weights:
        return {n: w.astype(np.float32) for n, w in tuning.items() if n.startswith("exit.")}


def same_odds(logits: Vector) -> float:
    """The log odds of entailment, which the tuning makes mean "the same"."""
    return float(logits[1] - np.logaddexp(logits[0], logits[2]))


def _batched(graph: Path, weights: Weights, *, by_token: bool) -> Batcher[Vector, Vector]:
    """A graph reads texts end to end, with no padding. It answers for each token, or each text."""
    session = _load_session(graph, weights)

    def run(texts: list[Vector]) -> Sequence[Vector]:
        lengths = list(map(len, texts))
        positions = np.fromiter(chain.from_iterable(map(range, lengths)), np.int64)
        (found,) = session.run(None, {"states": np.concatenate(texts), "positions": positions})
        ends = accumulate(lengths, initial=0)
        return [found[start:end] for start, end in pairwise(ends)] if by_token else list(found)

    return Batcher(run, _BATCH_TOKENS)


def _load_session(graph: Path, weights: Mapping[str, np.ndarray]) -> Any:
    # It reports to Microsoft, from a thread that aborts a forked child.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # A question is too short to gain from more, and a pool would not survive a fork.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # it only grows, and has a lock that a fork could copy
    options.enable_mem_pattern = False  # one large block for each run, which costs page faults
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values()))
    options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(
        graph.read_bytes(),
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["SkipLayerNormFusion"],  # slower than the two steps that it fuses
    )


def _opened(folder: Path) -> Any:
    return safe_open(folder / CHECKPOINT, "np")


class _Words:
    """The table of word vectors is half of a file or more, so it stays mapped."""

    def __init__(self, folder: Path, name: str) -> None:
        with (folder / CHECKPOINT).open("rb") as file:
            table = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            start = file.tell() + table["data_offsets"][0]
            self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._table: Vector = np.ndarray(table["shape"], np.float32, self._file, start)

    def __call__(self, ids: list[int]) -> Vector:
        words: Vector = self._table.take(ids, axis=0)
        if sys.platform != "win32":  # or every row that was ever read would count as our memory
            self._file.madvise(mmap.MADV_DONTNEED)
        return words


def _rounded(name: str, *side_by_side: Dense) -> Weights:
    weight, bias = map(np.concatenate, zip(*side_by_side, strict=True))
    scale = abs(weight).max(1) / _LEVELS
    levels = np.ascontiguousarray(np.round(weight.T / scale), np.int8)
    return {f"{name}.bytes": levels, f"{name}.scale": scale, f"{name}.bias": bias}
