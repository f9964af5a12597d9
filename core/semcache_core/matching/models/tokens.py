"""The default models' tokenizers."""

import json
import unicodedata
from array import array
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

Encode = Callable[[str], list[int]]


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
    from tokenizers import Tokenizer  # too slow for `import semcache_core`

    plain: dict[str, object] = {"padding": None, "truncation": None, "added_tokens": []}
    tokenizer: Any = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | plain))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
    return lambda text: list(encoder.encode(text, add_special_tokens=False).ids)
