"""Removes from a question only what cannot change its answer."""

import re
import unicodedata
from functools import lru_cache

from semcache_core.matching.vocabulary import FUNCTION_WORDS, NUMBERS

_REMEMBERED = 4096  # questions, which the policy keeps short
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_ID = r"(?:(?:request|req|trace|correlation)[ _-]?id\b[ :=#]*[\w-]*\d[\w-]*|req[_-]\w*\d\w*)"
_OPENER = r"(?:how|what|when|where|why|which|who|can|could|would|do|does|is|are|i|my|please)\b"
_GREETING = r"(?:hi|hello|hey|good (?:morning|afternoon|evening))(?: there| team)?"
_THANKS = r"(?:(?:many )?thanks|thank you|thx|cheers)(?: a lot| (?:so|very) much| in advance)?"
# After these words, "please" is what the question is about.
_MENTIONS = "".join(
    rf"(?<!\b{word})"
    for word in ["say", "for", "word", "spell", "of", "to", "is", "use", "define", "and", "or"]
)
_NOISE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf" ?[\[(]{_ID}[\])]|^{_ID}[ :,;.-]+(?={_OPENER})|(?<=[?.!]) {_ID}$",
        rf"^ ?(?:{_GREETING}|excuse me)(?:[,.!]+ | (?={_OPENER}))",
        r"^ ?(?:please|pls|kindly),? (?!please)",
        r"^(?:can|could|would) you (?:please |kindly )?tell me,? (?=how |wh[a-z]+ )",
        rf"(?:,|(?<=[?.!])) ?(?:{_THANKS}|please)[.!?]*$",
        rf",?{_MENTIONS} (?:please|pls)(?=[.!?]*$)",
    )
]
# Most questions have none of these, and are spared the patterns above.
_HINT_OF_NOISE = re.compile(r"req|trace|correl|plea|pls|kindl|thank|thx|cheers|tell me")
_NOISY_OPENINGS = ("hi", "he", "good", "excuse")
_CONTRACTED = re.compile(r"^(what|where|who|how|when)'s ", re.IGNORECASE)
# Not the "!" of "5!" or "n!", nor a mark that stands alone as the subject.
_END_MARKS = re.compile(r"(?:(?<=\w[^\W\d])[.?!]+|(?<=[\w\"')%+#!])[.?]+|(?<=\w) \?)$")
_PIECES = re.compile(r"(`[^`]*`|\"[^\"]*\"|(?<!\w)'[^']*'(?!\w)|\S+)")
_CODE = re.compile(
    r"^[`\"'$-]|[%\\]\w|\w[_/=@\\]\w|\w\.\w\w|\w\(|^[a-z]{2,}[A-Z][a-z]|\d[a-z]+\d?[A-Z]"
)
_CASED_UNIT = re.compile(r"[\d.]*(?:[kmgt](?:b|b/s|bps|w|wh|v|hz|pa|j)|mm|ms|nm)", re.IGNORECASE)
_TWO_MEANINGS = frozenset(
    """us it who aids sad led ram sat act cat pet gap ice add polish turkey china march may
    august apple amazon shell windows word excel mercury nice reading mobile jersey chad bill
    mark""".split()
)
_CASELESS = FUNCTION_WORDS - {"a", "m", "s", "d"}
_COUNT = rf"(?:\d+|{'|'.join(NUMBERS)})"
_CLOCK = rf"\b({_COUNT})(?::00| o'?clock)? ?"
_INTRODUCTION = re.compile(
    r"(?:^|(?<=[.!?]) |,? and |, )[Mm]y (?:full )?name is(?: [A-Z][a-z-]+){1,3}(?:[,.]| and\b|$)"
)
_ABOUT_THE_NAME = re.compile(r"\b(?:names?|it|its|that)\b", re.IGNORECASE)
# Other ways to write one thing.
_STANDARD = [
    (re.compile(pattern, re.IGNORECASE), standard)
    for pattern, standard in {
        r"(?<=[^\W\d]{3}) (?:\?+!|!+\?)[?!]*$": "?",
        rf"{_CLOCK}(?:a\.m\.|am\b|in the morning)": r"\1 am",
        rf"{_CLOCK}(?:p\.m\.|pm\b|in the (?:afternoon|evening))": r"\1 pm",
        rf"\b({_COUNT}) or more\b": r"at least \1",
        rf"\b({_COUNT}) or (?:fewer|less)\b": r"at most \1",
    }.items()
]


@lru_cache(_REMEMBERED)
def trim(question: str) -> str:
    """The question without extra spacing, politeness and request ids, and "What's" spelled out."""
    plain = question.isascii()
    text = question if plain else unicodedata.normalize("NFC", question).translate(_QUOTES)
    lower = (text := " ".join(text.split())).lower()
    if not plain or lower.startswith(_NOISY_OPENINGS) or _HINT_OF_NOISE.search(lower):
        for noise in _NOISE:
            text = noise.sub("", text) or text
    contracted = _CONTRACTED.match(text := text.strip())
    return f"{contracted[1]} is {text[contracted.end() :]}" if contracted else text


@lru_cache(_REMEMBERED)
def canonical(question: str) -> str:
    """The form on which the exact tier matches: trimmed, without end marks or idle capitals."""
    text = trim(question)
    if marks := _END_MARKS.search(text, max(len(text.rstrip(".?!")) - 1, 0)):
        text = text[: marks.start()]
    shouted = text.isupper() and len(text.split()) > 2
    pieces = _PIECES.split(text)  # every other one is a space, or nothing
    for place in range(1, len(pieces), 2):
        if (piece := pieces[place]) != (lower := piece.lower()):
            word = piece.strip(",.;:?!()").removesuffix("'s")
            if not (_CODE.search(word) or (not shouted and _case_matters(word, place == 1))):
                pieces[place] = lower
    return "".join(pieces)


@lru_cache(_REMEMBERED)
def standardised(question: str) -> str:
    """The form that the guards and the default verifier read. No key depends on it."""
    text = trim(question)
    for pattern, standard in _STANDARD:
        text = pattern.sub(standard, text)
    return text


def without_introduction(question: str, stored: str) -> str:
    """Without "My name is ...", which an answer that was made for no name cannot depend on."""
    rest, found = _INTRODUCTION.subn(" ", trim(question))
    idle = found and not (_ABOUT_THE_NAME.search(rest) or _INTRODUCTION.search(trim(stored)))
    return (rest.strip() if idle else "") or question


def _case_matters(word: str, first: bool) -> bool:
    if word.lower() in _TWO_MEANINGS:
        return not first or word.isupper()
    if _CASED_UNIT.fullmatch(word):
        return True
    if first or word == "I" or word.lower() in _CASELESS:
        return False
    # Symbols: "G" and "g", "Co" and "CO", "Cm7" and "CM7".
    mixed = word not in (word.lower(), word.upper())
    return len(word) == 1 or (mixed and (len(word) == 2 or any(map(str.isdigit, word))))
