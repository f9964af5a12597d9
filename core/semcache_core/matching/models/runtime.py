"""Loads a tokenizer and an ONNX session, as both default models need them."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Encode = Callable[[str], list[int]]


@cache  # the verifier and the judge share theirs
def load_tokenizer(path: Path) -> Encode:
    """Return a function from text to ids, with no padding, truncation or special tokens."""
    from tokenizers import Tokenizer  # like the runtime below, too slow for `import semcache_core`

    plain: dict[str, object] = {"padding": None, "truncation": None, "added_tokens": []}
    tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | plain))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
    return lambda text: list(encoder.encode(text, add_special_tokens=False).ids)


def load_session(graph: Path, weights: Mapping[str, np.ndarray]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # A question is too short to gain from more, and a pool would not survive a fork.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # it only grows, and has a lock that a fork could copy
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values()))
    options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(graph.read_bytes(), options, ["CPUExecutionProvider"])
