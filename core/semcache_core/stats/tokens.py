"""Counts tokens where the provider gave no count. Nothing here ever downloads."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import tiktoken
from tiktoken.registry import ENCODINGS

from semcache_core.types import Request, Usage

_URL = "https://openaipublic.blob.core.windows.net/encodings/{}.tiktoken"
_HASHES = {
    "o200k_base": "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d",
    "cl100k_base": "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7",
}
_CHARACTERS_PER_TOKEN = 4
_MOST_COUNTED = 100_000  # characters; more would hold up the response


def load_vocabularies() -> None:
    """Load those that tiktoken has on disk. For any other it would download, with no timeout."""
    default = Path(tempfile.gettempdir()) / "data-gym-cache"
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR", default))
    if folder:
        _load_from(Path(folder))


def count(request: Request, answers: Sequence[str]) -> Usage:
    texts = ["\n".join(request.texts()), "\n".join(answers)]
    try:
        encoding = ENCODINGS.get(tiktoken.encoding_name_for_model(request.model or ""))
    except KeyError:
        encoding = None
    if encoding and sum(map(len, texts)) <= _MOST_COUNTED:
        read, written = (len(encoding.encode_ordinary(text)) for text in texts)
        return Usage(read, written, counted_by="tiktoken")
    read, written = (-(-len(text) // _CHARACTERS_PER_TOKEN) for text in texts)
    return Usage(read, written, counted_by="estimate")


@cache
def _load_from(folder: Path) -> None:
    for name, expected in _HASHES.items():
        path = folder / hashlib.sha1(_URL.format(name).encode(), usedforsecurity=False).hexdigest()
        if os.access(path, os.R_OK) and hashlib.sha256(path.read_bytes()).hexdigest() == expected:
            tiktoken.get_encoding(name)
