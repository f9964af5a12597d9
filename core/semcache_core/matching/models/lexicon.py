"""What the verifier's vocabulary knows of words: which are mistyped, rare, or names."""

import re
import unicodedata
from functools import lru_cache
from string import ascii_lowercase

from semcache_core.matching.models.tokens import Unigram

# Ranks among the model's 128,000 tokens, which are sorted by how often they are written.
_COMMON, _RARE, _UNKNOWN = 15_000, 35_000, 200_000
_NAME_RATIO = 4  # a word that ranks this many times higher with a capital is a name
_WORD = re.compile(r"(?<![\w'./@-])[^\W\d_]{3,}(?![\w/@-]|\.\w)")
_ENGLISH_ENDING = re.compile(r"(?:s|ed|ing|er|est|ly|ion|ment|able|al|y)$")


class Lexicon:
    def __init__(self, vocabulary: Unigram) -> None:
        self._vocabulary = vocabulary
        self._near_words = lru_cache(4096)(self._common_slips)

    def respelled(self, text: str, other: str) -> str:
        """The text without its typing errors. The other shows best which word was meant."""
        ours, theirs = _own_words(text, other), sorted(_own_words(other, text))

        def meant(match: re.Match[str]) -> str:
            if (typed := match[0].lower()) not in ours or self._rank(typed) < _RARE:
                return match[0]
            if shown := next((word for word in theirs if self._mistyped(typed, word)), None):
                return shown
            if typed != match[0] or self._rank(typed) < _UNKNOWN or not 4 <= len(typed) <= 20:
                return match[0]
            # A word of the other's was refused above, and would make a match of a mere guess.
            near = self._near_words(typed)
            guess = min(near, key=self._rank_as_written, default=typed)
            return guess if near.isdisjoint(theirs) else typed

        return _WORD.sub(meant, text)

    def capitalised(self, text: str) -> str:
        def written(match: re.Match[str]) -> str:
            word, rank = match[0], self._rank_as_written
            return word.title() if rank(word.title()) * _NAME_RATIO < rank(word) else word

        return _WORD.sub(lambda match: written(match) if match[0].islower() else match[0], text)

    def look_alike(self, a: str, b: str) -> bool:
        """Whether a rare word resembles one of the other text, as a cognate or another drug does.

        The model reads such words in pieces, and takes them for the same.
        """
        return any(
            self._resembles(word, twin)
            for text, other in [(a, b), (b, a)]
            for word in _own_words(text, other)
            if self._rank(word) > _RARE
            for twin in _own_words(other, text)
        )

    def _resembles(self, rare: str, twin: str) -> bool:
        unaccented = unicodedata.normalize("NFD", rare).encode("ascii", "ignore").decode()
        # Every real form of a common word is in the vocabulary.
        may_be_real = self._rank(rare) < _UNKNOWN or self._rank(twin) > _COMMON
        inflected = _inflects(twin, rare) or (may_be_real and _ENGLISH_ENDING.search(rare))
        return _shared_start(unaccented, twin) > 4 and not inflected

    def _common_slips(self, typed: str) -> set[str]:
        return {word for word in _slips(typed) if self._rank_as_written(word) < _RARE}

    def _rank_as_written(self, word: str) -> int:
        return self._vocabulary.rank(word) or _UNKNOWN

    def _rank(self, word: str) -> int:
        return min(map(self._rank_as_written, (word, word.title(), word.upper())))

    def _mistyped(self, typed: str, word: str) -> bool:
        rank, typed_rank = self._rank(word), self._rank(typed)
        if len(word) < 4 or not typed.isascii() or typed_rank < rank:
            return False
        same = _shared_start(typed, word)
        ours, theirs = typed[same:], word[same:]
        swapped = ours == theirs[1::-1] + theirs[2:]
        doubled = same > 1 and ours == word[same - 1] + theirs  # "llround" is not "lround"
        if rank == _UNKNOWN:  # both are jargon, so only the first in order counts as mistyped
            return len(word) > 5 and (doubled or (swapped and typed < word))
        if swapped or doubled:
            return typed_rank >= min(3 * rank, _UNKNOWN)
        if typed_rank < 3 * rank:
            return False
        # Words are often both real if short, or if they differ in a first or an added last letter.
        dropped = same > 0 and ours == theirs[1:]
        if rank > _COMMON or not same or len(word) < 5:
            return dropped
        letters = iter(theirs)
        two_dropped = len(typed) == len(word) - 2 > 5 and all(c in letters for c in ours)
        added_or_changed = bool(ours) and len(theirs) > 1 and ours[1:] in (theirs, theirs[1:])
        return dropped or (two_dropped and bool(ours)) or added_or_changed


def plain_words(text: str) -> list[str]:
    """In lower case, and without short words and the parts of identifiers."""
    return _WORD.findall(text.lower())


def _own_words(text: str, other: str) -> set[str]:
    return set(plain_words(text)) - set(plain_words(other))


def _slips(word: str) -> set[str]:
    """All that is one dropped, added, changed or swapped letter away, but for the first."""
    cuts = [(word[:place], word[place:]) for place in range(1, len(word) + 1)]
    return {start + rest[1::-1] + rest[2:] for start, rest in cuts} | {
        start + letter + end
        for start, rest in cuts
        for letter in ("", *ascii_lowercase)
        for end in (rest, rest[1:])
    }


def _shared_start(a: str, b: str) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _inflects(longer: str, word: str) -> bool:
    return (
        len(longer) >= len(word)
        and longer.startswith(word[:-1])
        and bool(_ENGLISH_ENDING.search(longer))
    )
