"""Token ids from either generation of the `tokenizers` library."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

Encode = Callable[[str], list[int]]


def load_tokenizer(path: Path) -> Encode:
    """Return a function from text to ids, with no padding, truncation or special tokens."""
    plain: dict[str, object] = {"padding": None, "truncation": None, "added_tokens": []}
    tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | plain))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
    return lambda text: list(encoder.encode(text, add_special_tokens=False).ids)
