"""The default models on ONNX Runtime: the published weights, rounded to bytes at load."""

import json
import mmap
import os
import sys
import unicodedata
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from semcache_core._runtime.vectors import Vector, unit
from semcache_core.matching.models.files import CHECKPOINT, FITTED, TOKENIZER, fingerprint

Encode = Callable[[str], list[int]]
Dense = tuple[Vector, Vector]  # a weight and a bias
Weights = dict[str, np.ndarray]  # under the names that a graph knows them by
_LEVELS = 63  # with 127, sums overflow on processors without VNNI


class MiniLM:
    """all-MiniLM-L6-v2, the embedder."""

    GRAPH = FITTED / "minilm.onnx"  # from training/build_graph.py
    LAYERS, HEADS, HEAD_SIZE = 6, 12, 32
    _START, _END = 101, 102
    _MAX_TOKENS = 254

    def __init__(self, folder: Path) -> None:
        self.name = f"all-MiniLM-L6-v2@{fingerprint(folder / CHECKPOINT)}"
        self._encode = load_tokenizer(folder / TOKENIZER)
        self._session = _load_session(self.GRAPH, self.prepared(folder))
        self._words = _Words(folder, "embeddings.word_embeddings.weight")

    def __call__(self, text: str) -> Vector:
        words = self._words([[self._START, *self._encode(text)[: self._MAX_TOKENS], self._END]])
        return unit(self._session.run(None, {"words": words})[0][0].mean(axis=0))

    @classmethod
    def prepared(cls, folder: Path) -> Weights:
        file = _opened(folder)

        def dense(name: str, factor: float = 1) -> Dense:
            return file.get_tensor(f"{name}.weight") * factor, file.get_tensor(
                f"{name}.bias"
            ) * factor

        weights = {name: file.get_tensor(name) for name in set(file.keys()) if "LayerNorm" in name}
        weights["positions"] = file.get_tensor("embeddings.position_embeddings.weight")
        weights["positions"] += file.get_tensor("embeddings.token_type_embeddings.weight")[0]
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

    GRAPH = FITTED / "deberta.onnx"
    LAYERS, HEADS, HEAD_SIZE = 12, 6, 64
    MAX_OFFSET = 128  # up to here, the model's position buckets are plain offsets
    _START, _END = 1, 2

    def __init__(self, folder: Path, tuning: Mapping[str, Vector]) -> None:
        self._session = _load_session(self.GRAPH, self.prepared(folder, tuning))
        self.tokens = load_unigram(folder / TOKENIZER)  # typed text never gives a marker
        self._words = _Words(folder, "deberta.embeddings.word_embeddings.weight")

    def logits(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Vector:
        """Contradiction, entailment and neutral, for one pair of texts in one order or in both."""
        texts = [[self._START, *a, self._END, *b, self._END] for a, b in pairs]
        reach = min(length := len(texts[0]), self.MAX_OFFSET)
        i, j = np.indices((length, length), np.int64)
        offsets = np.clip(i - j, -reach, reach - 1) + reach
        inputs = {
            "words": self._words(texts),
            "offsets": np.tile(offsets, (len(texts), self.HEADS, 1, 1)),
            "flipped_offsets": np.tile(offsets.T, (len(texts), self.HEADS, 1, 1)),
        }
        logits: Vector = self._session.run(None, inputs)[0]
        return logits

    @classmethod
    def prepared(cls, folder: Path, tuning: Mapping[str, Vector]) -> Weights:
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
            for part, (weight, bias) in {"query": query, "key": key}.items():
                projected = weight @ offsets.T + bias[:, None]
                weights[f"{attention}.{part}_offsets"] = projected.reshape(
                    cls.HEADS, cls.HEAD_SIZE, -1
                )
            weights |= _rounded(attention, query, key, value)
            for part in ("attention.output", "intermediate", "output"):
                weights |= _rounded(f"{layer}.{part}.dense", dense(f"{layer}.{part}.dense"))
        return weights


def same_odds(logits: Vector) -> float:
    """The log odds of entailment, which the tuning makes mean "the same"; the mean over orders."""
    return float((logits[:, 1] - np.logaddexp(logits[:, 0], logits[:, 2])).mean())


class Unigram:
    """DeBERTa's tokenizer. That of `tokenizers` gives the same ids, in 100 MB more of memory."""

    _UNKNOWN, _LONGEST, _MOST_CHARACTERS = 3, 32, 10_000

    def __init__(self, path: Path) -> None:
        # As text, since scattered survivors would keep the memory of the whole parse from reuse.
        pieces, self._scores = _pieces_in(path)
        self._ids = {piece: id_ for id_, piece in enumerate(pieces.split("\n"))}
        self._of_word = lru_cache(16_384)(self._likeliest)

    def __call__(self, text: str) -> list[int]:
        words = unicodedata.normalize("NFKC", text[: self._MOST_CHARACTERS]).split()
        return [token for word in words for token in self._of_word(f"\u2581{word}")]

    def rank(self, word: str) -> int | None:
        """Its id, if the word is one token. The ids are sorted by how often they are written."""
        return self._ids.get(f"\u2581{word}")

    def _likeliest(self, word: str) -> tuple[int, ...]:
        """Viterbi's algorithm. For each end: the best score, its last piece's start and its id."""
        best = [(0.0, 0, 0)]
        for end in range(1, len(word) + 1):
            ways = [
                (best[start][0] + self._scores[id_], -start, id_)
                for start in range(max(end - self._LONGEST, 0), end)
                if (id_ := self._ids.get(word[start:end], 0)) > self._UNKNOWN
            ]
            best.append(max(ways, default=(best[-1][0] - 30, 1 - end, self._UNKNOWN)))
        tokens, end = [0], len(word)
        while end:
            _, start, id_ = best[end]
            tokens += [] if id_ == tokens[-1] == self._UNKNOWN else [id_]
            end = -start
        return tuple(tokens[:0:-1])


def _pieces_in(path: Path) -> tuple[str, "array[float]"]:
    pieces, scores = zip(*json.loads(path.read_bytes())["model"]["vocab"], strict=True)
    return "\n".join(pieces), array("d", scores)


load_unigram = cache(Unigram)  # all tunings share theirs


def load_tokenizer(path: Path) -> Encode:
    """Return a function from text to ids, with no padding, truncation or special tokens."""
    from tokenizers import Tokenizer  # like the runtime below, too slow for `import semcache_core`

    plain: dict[str, object] = {"padding": None, "truncation": None, "added_tokens": []}
    tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | plain))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
    return lambda text: list(encoder.encode(text, add_special_tokens=False).ids)


def _load_session(graph: Path, weights: Mapping[str, np.ndarray]) -> Any:
    # It reports to Microsoft, from a thread that aborts a forked child.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # A question is too short to gain from more, and a pool would not survive a fork.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # it only grows, and has a lock that a fork could copy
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

    def __call__(self, texts: Sequence[list[int]]) -> Vector:
        words: Vector = self._table[np.array(texts)]
        if sys.platform != "win32":  # or every row that was ever read would count as our memory
            self._file.madvise(mmap.MADV_DONTNEED)
        return words


def _rounded(name: str, *side_by_side: Dense) -> Weights:
    weight, bias = map(np.concatenate, zip(*side_by_side, strict=True))
    scale = abs(weight).max(1) / _LEVELS
    levels = np.ascontiguousarray(np.round(weight.T / scale), np.int8)
    return {f"{name}.bytes": levels, f"{name}.scale": scale, f"{name}.bias": bias}
