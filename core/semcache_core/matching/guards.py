"""Deterministic vetoes: differences between two questions that no model may overrule."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import TypeVar

from semcache_core.matching import vocabulary as known
from semcache_core.matching.wording import canonical, standardised

T = TypeVar("T")
_NUMBER = r"(?:(?<![\w)])-)?(?:\d+(?:[.,:/]\d+)*|(?<!\w)\.\d+)"
_WORD = re.compile(rf"{_NUMBER}|°[cf]\b|[^\W\d_]+|[%$£€¥₹]")
_IDENTIFIER = re.compile(
    r"""(?<!\S)--?[A-Za-z][\w-]*    # a flag
    | \b\w+(?:[_@:\\][\w.-]*\w)+    # snake_case, an address, author:name
    | (?<!\w)\.[A-Za-z]\w+ | \b\w{2,}(?:\.[A-Za-z]\w*)+ | (?<!\S)[/~$@#][A-Za-z][\w/.-]*
    | \b(?!\d+[A-Za-z]{1,3}\b)(?=\w*\d)(?=\w*[A-Za-z])\w{5,}\b | \b[A-Za-z]\d+\w*""",
    re.VERBOSE,
)
_SYMBOL = re.compile(
    r"\((?=[\d.]+ ?[-+*/])|&&|[+^<>=#|~!]=?"
    r"|(?<!\*)\*(?!\*)|(?<=[\d )])(?:[/-]|\*\*)(?=[\d (])|[^\0-\x7f]"
)
_QUOTED = re.compile(r"`([^`]+)`|\"([^\"]+)\"|(?<!\w)'([^']+)'(?!\w)")
_NAME = re.compile(r"(?<![.?!:] )(?<!^)\b[A-Z][A-Za-z]*\b")
_SEARCH_FILTER = re.compile(r"\b[a-z]+:\S+")  # may stand anywhere in a query
_SENTENCE_END = re.compile(r"(?<=[.?!]) ")
_NO_SUPERLATIVE = "(?:re)?quest|interest|forest|guest|manifest|harvest|contest|protest|digest"
_SUPERLATIVE = rf"(?!{_NO_SUPERLATIVE})\w{{2,}}est|best|worst|(?:most|least) \w+"
_OF_THE_MOST = re.compile(rf"\b(\w+) of (?=((?:{_SUPERLATIVE}) \w+))")
_NO_CONTENT = known.FUNCTION_WORDS | known.NEGATIONS
_DIRECTIONS = {"from": "from", "to": "to", "into": "to", "than": "than"}


@dataclass(frozen=True)
class _Question:
    text: str
    form: str
    words: tuple[str, ...]
    names: frozenset[str]
    number_places: tuple[int, ...]  # among the words


def veto(a: str, b: str) -> str | None:
    """Name the kind of thing that the two questions differ in, if a guard sees one."""
    return _difference(standardised(a), standardised(b))


@lru_cache(1024)  # the default verifier asks again, mostly about the same texts
def _difference(a: str, b: str) -> str | None:
    first, second = _read(a), _read(b)
    return next((kind for kind, differs in _GUARDS.items() if differs(first, second)), None)


def stems(words: Sequence[str]) -> list[str]:
    """Roughly, and only of the words that say what a question is about."""
    return [word.removesuffix("s")[:4] for word in words if word not in _NO_CONTENT]


@lru_cache(1024)
def _read(text: str) -> _Question:
    form = canonical(text)
    names = [] if text.isupper() or text.istitle() else _NAME.findall(text)
    words = _words(form)
    places = [i for i, word in enumerate(words) if word in known.NUMBERS or word[-1].isnumeric()]
    return _Question(text, form, words, frozenset(names) - {"I", "Im"}, tuple(places))


def _words(text: str) -> tuple[str, ...]:
    spelled_out = re.sub(r"n't\b", " not", text.lower())
    return tuple(_WORD.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", spelled_out)))


def _numbers(a: _Question, b: _Question) -> bool:
    def of(q: _Question, skip: tuple[str, ...]) -> list[str]:
        return [known.NUMBERS.get(w, w) for i in q.number_places if (w := q.words[i]) not in skip]

    # These two seldom count anything, so they may go unmatched.
    return all(of(a, skip) != of(b, skip) for skip in [(), ("one", "first")])


def _bounds(a: _Question, b: _Question) -> bool:
    def of(q: _Question) -> list[str]:
        before = [word for i in q.number_places for word in q.words[max(0, i - 3) : i]]
        return [known.BOUNDS[word] for word in before if word in known.BOUNDS]

    return bool(of(a) and of(b)) and of(a) != of(b)


def _units(a: _Question, b: _Question) -> bool:
    def of(q: _Question) -> set[str]:
        counted = (word for i in q.number_places for word in q.words[i + 1 : i + 2])
        named = {known.UNITS[w] for w in q.words if w in known.UNITS}
        return named | {known.COUNTED_UNITS[w] for w in counted if w in known.COUNTED_UNITS}

    def measured(q: _Question) -> set[str]:
        return {
            known.UNITS[w] for n, w in pairwise(q.words) if n[-1].isdigit() and w in known.UNITS
        }

    return of(a) != of(b) or bool(measured(a) and measured(b) and measured(a) != measured(b))


def _dates(a: _Question, b: _Question) -> bool:
    def of(q: _Question) -> set[str]:
        return {known.DATES[w] for w in q.words if w in known.DATES} | {
            f"{first} {second}"
            for first, second in pairwise(q.words)
            if (first in ("last", "next") and second in known.PERIODS)
            or (second == "may" and first in ("in", "of", "for", "since", "until"))
        }

    return of(a) != of(b)


def _symbols(a: _Question, b: _Question) -> bool:
    def of(q: _Question) -> list[str]:
        # Accents are spelling; other scripts and emoji are invisible to the default models.
        text = unicodedata.normalize("NFD", re.sub(r"(?<=[^\W\d])!+(?!=)| - (?=\D)", " ", q.form))
        found = _SYMBOL.findall(text)
        return [
            s for s in found if unicodedata.category(s[0]) not in ("Mn", "Sc", "Pd") or s == "-"
        ]

    return [s for s in of(a) if s != "°"] != [s for s in of(b) if s != "°"]


def _identifiers(a: _Question, b: _Question) -> bool:
    quoted = ["".join(groups) for groups in _QUOTED.findall(a.form)]
    return any(
        not re.search(rf"(?<!\w){re.escape(token)}(?!\w)", b.form)
        for token in _IDENTIFIER.findall(a.form)
    ) or any(phrase.lower() not in b.form.lower() for phrase in quoted)


def _letter_case(a: _Question, b: _Question) -> bool:
    if a.form.islower():
        return False
    cased = {word for word in re.findall(r"\w+", a.form) if word != word.lower()}
    theirs = set(re.findall(r"\w+", b.text))
    return any(word.lower() in map(str.lower, theirs) for word in cased - theirs)


def _negation(a: _Question, b: _Question) -> bool:
    """A sentence of a has more negations than b, which has no word that could stand for one."""

    def negations(words: Sequence[str]) -> int:
        return sum(word in known.NEGATIONS for word in words)

    if not negations(a.words):
        return False
    # A sentence of background that b lacks is for the verifier to weigh.
    ours, theirs = (_SENTENCE_END.split(q.form) for q in (a, b))
    sentences = map(_words, ours) if len(ours) > len(theirs) else [a.words]
    return any(
        negations(words) > negations(b.words) and {*stems(b.words)} <= {*stems(words)}
        for words in sentences
    )


def _opposites(a: _Question, b: _Question) -> bool:
    ours, theirs = Counter(a.words), Counter(b.words)
    only_theirs = set(theirs - ours)
    return any(only_theirs & _opposites_of(word) for word in ours - theirs)


@lru_cache(8192)
def _opposites_of(word: str) -> frozenset[str]:
    listed = [other for one, others in known.OPPOSITES if word in one for other in others]
    prefixes = known.REVERSING_PREFIXES if len(word) > 2 else ()
    return frozenset([*listed, *(prefix + word for prefix in prefixes)])


def _entities(a: _Question, b: _Question) -> bool:
    missing = _names_missing(a, b) if a.names else set()
    # An acronym alone is often a common noun ("ATM"), so it counts only against another name.
    return any(not name.isupper() for name in missing) or bool(missing and _names_missing(b, a))


def _names_missing(a: _Question, b: _Question) -> set[str]:
    def initials(q: _Question) -> str:
        return "".join(word[0] for word in q.words if word not in ("of", "the", "and"))

    def present(name: str) -> bool:
        word = name.lower()
        return (
            (word in known.FUNCTION_WORDS and len(word) > 1)
            or word in known.UNITS
            or word in known.DATES
            or any(_may_be_one_name(word, other) for other in unmatched)
            or word in b.words
            or any(word == one + two for one, two in pairwise(b.words))
            or (name.isupper() and len(word) > 1 and word in initials(b))
            or any(word[0] in n.lower() and n.lower() in initials(a) for n in acronyms)
        )

    unmatched = {
        word for word in set(b.words) - set(a.words) if word.isalpha()
    } - known.FUNCTION_WORDS
    acronyms = [n for n in b.names - a.names if n.isupper() and len(n) > 1]
    return {name for name in a.names if not present(name)}


def _may_be_one_name(a: str, b: str) -> bool:
    """A plural, an adjective ("Rome", "Roman") or a short form ("JavaScript", "JS")."""
    for one, other in [(a, b), (b, a)]:
        stem = re.sub(r"(?:i?an|ese|ish|k)$", "", one)
        if (
            one == f"{other}s"
            or (2 < len(stem) < len(one) and re.fullmatch(rf"{stem}.{{0,3}}", other))
            or (1 < len(one) < 4 < len(other) and re.match(".*".join(one), other))
        ):
            return True
    return False


def _persons(a: _Question, b: _Question) -> bool:
    def unnamed(q: _Question) -> set[str]:
        """Third persons that come before anything that they could refer to."""
        opening = takewhile(lambda w: w in known.FUNCTION_WORDS or w in known.PERSONS, q.words)
        return {known.PERSONS.get(word, "") for word in opening} & known.THIRD_PERSONS

    def before(q: _Question) -> dict[str, str]:
        persons = {
            then: known.PERSONS[w] for w, then in pairwise([*q.words, ""]) if w in known.PERSONS
        }
        # In "how do you reset your password", that is anyone's, and so the asker's.
        anyone = any(pair in pairwise(q.words) for pair in [("do", "you"), ("can", "you")])
        generic = anyone and q.words[0] == "how"
        return {then: "my" if generic and who == "your" else who for then, who in persons.items()}

    ours, theirs = before(a), before(b)
    return unnamed(a) != unnamed(b) or any(
        ours[word] != theirs[word] for word in ours.keys() & theirs.keys()
    )


def _roles(a: _Question, b: _Question) -> bool:
    ours, theirs = (
        [known.UNITS.get(w, w) for w in _WORD.findall(text) if w not in known.ARTICLES]
        for text in (_SEARCH_FILTER.sub("", q.form.lower()) for q in (a, b))
    )
    kinds = _reversed_direction, _swapped, _other_superlative
    return any(_either_way(differs)(ours, theirs) for differs in kinds)


def _other_superlative(a: list[str], b: list[str]) -> bool:
    """Whether a has "the owner of the oldest car", where b has "the oldest car owner"."""
    if "of" not in a:
        return False
    found, theirs = _OF_THE_MOST.findall(" ".join(a)), " ".join([*b, ""])
    return any(f"{phrase} {noun} " in theirs for noun, phrase in found)


def _reversed_direction(a: list[str], b: list[str]) -> bool:
    ours, theirs = (
        {(_DIRECTIONS[p], w) for p, w in pairwise(words) if p in _DIRECTIONS} for words in (a, b)
    )
    return any(("to", w) in theirs - ours for way, w in ours - theirs if way == "from")


def _swapped(a: list[str], b: list[str]) -> bool:
    """Whether a reads "X link Y" where b reads "Y link X", and all else is equal."""
    if a == b or sorted(a) != sorted(b):
        return False
    differing = [i for i, (ours, theirs) in enumerate(zip(a, b, strict=True)) if ours != theirs]
    a, b = (words[differing[0] : differing[-1] + 1] for words in (a, b))
    return any(
        a[end:] + a[start:end] + a[:start] == b and not known.SYMMETRIC_LINKS & {*a[start:end]}
        for start in range(1, len(a))
        for end in range(start + 1, len(a))
    )


def _either_way(differs: Callable[[T, T], bool]) -> Callable[[T, T], bool]:
    return lambda a, b: differs(a, b) or differs(b, a)


_GUARDS: dict[str, Callable[[_Question, _Question], bool]] = {
    "numbers": _numbers,
    "limits": _bounds,
    "units": _units,
    "dates": _dates,
    "symbols": _symbols,
    "identifiers": _either_way(_identifiers),
    "letter case": _either_way(_letter_case),
    "negation": _either_way(_negation),
    "opposite words": _either_way(_opposites),
    "names": _either_way(_entities),
    "who is meant": _persons,
    "who does what to whom": _roles,
}
