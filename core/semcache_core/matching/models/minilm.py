"""all-MiniLM-L6-v2 on ONNX Runtime: the published weights, rounded to bytes at load."""

from pathlib import Path

from semcache_core._runtime.vectors import Vector, unit
from semcache_core.matching.models.checkpoint import Dense, Weights, Words, opened, rounded
from semcache_core.matching.models.files import CHECKPOINT, FITTED, TOKENIZER, fingerprint
from semcache_core.matching.models.runtime import load_session, load_tokenizer

GRAPH = FITTED / "minilm.onnx"  # from training/build_graph.py
LAYERS, HEADS, HEAD_SIZE = 6, 12, 32
_START, _END = 101, 102
_MAX_TOKENS = 254


class MiniLM:
    def __init__(self, folder: Path) -> None:
        self.name = f"all-MiniLM-L6-v2@{fingerprint(folder / CHECKPOINT)}"
        self._encode = load_tokenizer(folder / TOKENIZER)
        self._session = load_session(GRAPH, prepared(folder))
        self._words = Words(folder, "embeddings.word_embeddings.weight")

    def __call__(self, text: str) -> Vector:
        words = self._words([[_START, *self._encode(text)[:_MAX_TOKENS], _END]])
        return unit(self._session.run(None, {"words": words})[0][0].mean(axis=0))


def prepared(folder: Path) -> Weights:
    file = opened(folder)

    def dense(name: str, factor: float = 1) -> Dense:
        return file.get_tensor(f"{name}.weight") * factor, file.get_tensor(f"{name}.bias") * factor

    weights = {name: file.get_tensor(name) for name in set(file.keys()) if "LayerNorm" in name}
    weights["positions"] = file.get_tensor("embeddings.position_embeddings.weight")
    weights["positions"] += file.get_tensor("embeddings.token_type_embeddings.weight")[0]
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        attention = f"{layer}.attention.self"
        query = dense(f"{attention}.query", HEAD_SIZE**-0.5)
        weights |= rounded(attention, query, dense(f"{attention}.key"), dense(f"{attention}.value"))
        for part in ("attention.output", "intermediate", "output"):
            weights |= rounded(f"{layer}.{part}.dense", dense(f"{layer}.{part}.dense"))
    return weights
