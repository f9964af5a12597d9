"""all-MiniLM-L6-v2 on ONNX Runtime."""

from pathlib import Path

import numpy as np

from semcache_core.models.files import fingerprint
from semcache_core.models.runtime import load_session, load_tokenizer
from semcache_core.vectors import Vector, unit

_START, _END = 101, 102
_MAX_TOKENS = 254


class MiniLM:
    def __init__(self, folder: Path) -> None:
        weights = folder / "onnx/model.onnx"
        self.name = f"all-MiniLM-L6-v2@{fingerprint(weights)}"
        self._session = load_session(weights)
        self._encode = load_tokenizer(folder / "tokenizer.json")

    def __call__(self, text: str) -> Vector:
        ids = np.array([[_START, *self._encode(text)[:_MAX_TOKENS], _END]], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return unit(self._session.run(None, inputs)[0][0].mean(axis=0))
