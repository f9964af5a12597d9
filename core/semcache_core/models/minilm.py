"""all-MiniLM-L6-v2 on ONNX Runtime."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime

from semcache_core.models.tokens import load_tokenizer
from semcache_core.vectors import Vector, unit

_START, _END = 101, 102
_MAX_TOKENS = 254


class MiniLM:
    def __init__(self, folder: Path) -> None:
        weights = folder / "onnx/model.onnx"
        with weights.open("rb") as file:
            self.name = f"all-MiniLM-L6-v2@{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a question is too short to gain from more
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._encode = load_tokenizer(folder / "tokenizer.json")

    def __call__(self, text: str) -> Vector:
        ids = np.array([[_START, *self._encode(text)[:_MAX_TOKENS], _END]], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return unit(self._session.run(None, inputs)[0][0].mean(axis=0))
