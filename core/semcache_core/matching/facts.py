"""What a distance cannot see in an answer: its values, its yes or no, its JSON and its SQL."""

import json
import math
import re
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import permutations
from typing import NamedTuple

from semcache_core.matching import vocabulary as known

_FENCED = re.compile(r"```\w*\s(.*?)```", re.DOTALL)
_MOST_AROUND = 60  # words around a block of code, for the block to be the answer
_MOST_VALUES = 40  # each is compared with all of the other answer's
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<![A-Z]\.)(?<![ap]\.m\.)\s+|\n+")
_MARKUP = re.compile(r"^\s*(?:#+|[-*•>]|\d+[.)])\s+|\*\*|`|^[=-]{3,}$", re.MULTILINE)
_YES = r"yes|yeah|yep|correct|true|you can[.!]|we do[.!]|it is[.!]"
_NO = r"no|nope|false|not (?:really|quite|at all|yet)|(?:unfortunately|sadly|afraid),? not?"
_POLAR = re.compile(
    rf"\W*(?:(?:the )?(?:short )?answer(?: is|:) )?(?:({_YES})|{_NO})"
    r"(?:(?<=[.!])|\s*(?:[,.!:;—-]|$))",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"(?:(?:I'm )?sorry, (?:but )?)?"
    r"I(?: can'?(?:no)?t| won't|'m not going to) (?:help|assist|provide|answer)",
    re.IGNORECASE,
)
_NAME = re.compile(r"\b[A-Z]\w*")
_TOKEN = re.compile(r"\d+:\d\d|(?<![\w.])-?\d+(?:\.\d+)*|°[cf]|[^\W\d_]+\d*|[%$£€¥₹]")
_DAYS = {"second": 1 / 86400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1, "week": 7}
_DAYS |= {"month": 365 / 12, "year": 365}
_SCALES = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_SELDOM_COUNT = ("one", "first", "second", "half")
_UNITS = known.COUNTED_UNITS | known.UNITS | {"nights": "day", "night": "day"}


class Value(NamedTuple):
    kind: str  # a unit, or "duration", "time", "year", "weekday", "month" or "number"
    amount: float | str
    written: float | str  # before it was converted


def sentences(text: str) -> list[str]:
    parts = _SENTENCE_END.split(_MARKUP.sub("", text))
    return [sentence for part in parts if (sentence := part.strip())] or [text]


def stems(text: str) -> set[str]:
    words = (known.NUMBERS.get(word, word) for word in re.findall(r"\w+", text.lower()))
    return {
        word.removesuffix("s")[:5] if word.isalpha() else word
        for word in words
        if word not in known.FUNCTION_WORDS
    }


def says_yes(text: str) -> bool | None:
    """None unless it opens with a plain yes or no."""
    return bool(found[1]) if (found := _POLAR.match(text.replace("*", ""))) else None


def changed_values(parts: tuple[str, str], wholes: tuple[str, str], question: str) -> set[str]:
    """The kinds of which each part gives a value that the other answer has nowhere."""
    ours, theirs = (
        {value.kind for value in _lacking(_values(part), _values(other) + _values(question))}
        for part, other in zip(parts, reversed(wholes), strict=True)
    )
    return ours & theirs


def negated(text: str) -> bool:
    words = re.findall(r"\w+", re.sub(r"n['\u2019]t\b", " not", text.lower()))
    return not known.NEGATIONS.isdisjoint(words)


def other_names(parts: tuple[str, str], wholes: tuple[str, str], question: str) -> bool:
    """Whether each part has a name that the other answer has nowhere."""
    return all(
        any(not stems(name) <= stems(f"{other} {question}") for name in _NAME.findall(part, 1))
        for part, other in zip(parts, reversed(wholes), strict=True)
    )


def other_numbers(a: str, b: str) -> bool:
    """Whether each has a number that the other lacks, in whatever unit."""
    ours, theirs = ([Value("", v.written, v.written) for v in _values(text)] for text in (a, b))
    return bool(_lacking(ours, theirs) and _lacking(theirs, ours))


def swapped(a: str, b: str) -> bool:
    """Whether they are alike but for a few words on each side."""
    ours, theirs = stems(a) - stems(b), stems(b) - stems(a)
    alike = SequenceMatcher(None, a.split(), b.split(), autojunk=False).ratio() >= 0.8
    return bool(ours and theirs) and (alike or max(len(ours), len(theirs)) <= 2)


def refuses(text: str) -> bool:
    return bool(_REFUSAL.match(text))


def share_a_fact(a: str, b: str, question: str) -> bool:
    """Whether both give a value or a name that the question does not."""
    ours, theirs = (stems(" ".join(_NAME.findall(text, 1))) - stems(question) for text in (a, b))
    values = new_values(a, question)
    return bool(ours & theirs) or _lacking(values, _values(b)) != values[:_MOST_VALUES]


def opens_with_value(text: str, terse: str) -> bool:
    """Whether a bare value, such as "$8", is the first that a fuller answer gives."""
    bare = len(terse.split()) <= 2 and len(_values(terse)) == 1
    return bare and negated(text) == negated(terse) and same_first_value(text, terse, "")


def same_first_value(a: str, b: str, question: str) -> bool:
    """A date counts whole. What follows the first value is a side detail."""
    ours, theirs = new_values(a, question), new_values(b, question)
    count = 3 if {"month", "weekday"} & {value.kind for value in ours[:2]} else 1
    return bool(ours) and not _lacking(ours[:count], theirs[:count])


def new_values(text: str, question: str) -> list[Value]:
    given = set(_values(question))
    return [value for value in _values(text) if value not in given]


def _values(text: str) -> list[Value]:
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|\bdegrees? ", "", text.lower())
    text = re.sub(r"\b([ap])\.m\.", r"\1m", text)
    text = re.sub(r"\b(?:business|working|calendar) |(?<=\d)(?:st|nd|rd|th)\b", "", text)
    text = re.sub(r"\b(?:an?|one)[ -](?=(?:minute|hour|day|week|month|year)\b)", "1 ", text)
    text = re.sub(r"\b(?:half|quarters?(?: of)?) 1 \w+|\S+ and a half", "", text)  # too hard
    words = ["", *_TOKEN.findall(text), "", ""]
    found = []
    for before, word, after, then in zip(words, words[1:], words[2:], words[3:], strict=False):
        if name := known.DATES.get(word):
            found.append(Value("weekday" if name.endswith("day") else "month", name, name))
        elif word not in (*_SELDOM_COUNT, *_SCALES):
            digits = known.NUMBERS.get(word, word)
            if re.match(r"-?\d", digits):
                unit = then if after in _SCALES else after
                unit = before if before in tuple("$£€¥₹") else unit
                found.append(_value(digits, _SCALES.get(after, 1), _UNITS.get(unit)))
    return found


def _value(digits: str, scale: float, unit: str | None) -> Value:
    if digits.count(".") > 1:
        return Value("number", digits, digits)
    hours, _, minutes = digits.partition(":")
    number = float(hours) * scale
    if minutes or unit in ("am", "pm"):
        hour = number % 12 + 12 * (unit == "pm") if unit in ("am", "pm") else number
        return Value("time", hour + int(minutes or 0) / 60, number + int(minutes or 0) / 60)
    if unit in _DAYS:
        return Value("duration", number * _DAYS[unit], number)
    year = re.fullmatch(r"1\d{3}|20\d\d", digits)
    return Value(unit or ("year" if year else "number"), number, number)


def _lacking(values: list[Value], others: list[Value]) -> list[Value]:
    return [one for one in values[:_MOST_VALUES] if not any(_same(one, v) for v in others)]


def _same(a: Value, b: Value) -> bool:
    if a.kind != b.kind or isinstance(a.amount, str) or isinstance(b.amount, str):
        return a.written == b.written
    # Measures are rounded, and a month is 30 days. Years, times and small counts are exact.
    exact = a.kind in ("year", "time") or (a.kind == "number" and a.amount < 10_000)
    whole = a.kind in ("dollar", "euro", "pound") and a.amount < 10_000
    if math.isclose(a.amount, b.amount, rel_tol=0 if exact or whole else 0.02):
        return True
    rounded = ((round(x, n), y) for x, y in permutations((a.amount, b.amount)) for n in (1, 2))
    return not whole and any(x == y and y % 1 for x, y in rounded)  # 3.14 for 3.14159


def _code(text: str) -> str:
    blocks = _FENCED.findall(text)
    alone = len(blocks) == 1 and len(_FENCED.sub("", text).split()) <= _MOST_AROUND
    return str(blocks[0] if alone else text).strip()


def as_json(text: str) -> object:
    """The object or array that the answer consists of, if it does."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(_code(text)), dict | list):
            return value
    return None


_QUERY = re.compile(r"select\b.+\bfrom\b|with \w+ as ?\(|insert into|update \w+ set|delete from")
_SQL_TOKEN = re.compile(r"'[^']*'|\d+(?:\.\d+)?|\w+|[<>!=]+|[*/+-]")
_SQL_NOISE = frozenset("as asc inner outer".split())
_SQL_SHAPE = frozenset(
    """select from where join left right on group order by having limit distinct in exists is null
    union intersect except with between like case when then else end *""".split()
)
_SQL_CLASSES = [
    frozenset(words.split())
    for words in ("count sum avg min max", "< > <= >= = !=", "and or", "+ - /", "desc not")
]


def as_sql(text: str) -> list[str] | None:
    """The tokens of the query that the answer consists of, without its aliases."""
    query = " ".join(re.sub(r"--.*", "", _code(text)).split())
    prose = re.search(r"\b(?:the|your)\b|\w\.$", re.sub(r"'[^']*'", "", query.lower()))
    if prose or not _QUERY.match(query.lower()):
        return None
    query = re.sub(r"'[^']*'|[^']+", lambda m: m[0] if m[0][0] == "'" else m[0].lower(), query)
    query = re.sub(r'["`]', "", query).replace("<>", "!=")
    aliases = {*re.findall(r"(?=(?:\bas|\)|\b(?:from|join) \w+) (\w+))", query)} - _SQL_SHAPE
    aliases -= {*re.findall(r"\b(?:from|join) (\w+)", query)}.union(*_SQL_CLASSES)
    tokens = _SQL_TOKEN.findall(re.sub(r"\b[a-z_]\w*\.(?=[a-z_*])", "", query))
    return [token for token in tokens if token not in aliases | _SQL_NOISE]


def same_sql(a: list[str], b: list[str]) -> bool | None:
    """None where one query may be the other, written in another way."""
    ours, theirs = set(a) - set(b), set(b) - set(a)
    first, second = (
        {*tokens[: tokens.index("from")]} if "from" in tokens else {*tokens} for tokens in (a, b)
    )
    keywords = _SQL_SHAPE.union(*_SQL_CLASSES)
    if not ours | theirs and first == second:
        return True
    swapped = any(ours & kind and theirs & kind for kind in _SQL_CLASSES[:4])
    renamed = ours - keywords and theirs - keywords
    other_columns = first - second - keywords and second - first - keywords
    same_shape = not (ours | theirs) & (_SQL_SHAPE - {"*", "distinct"})
    narrowed = same_shape and (ours | theirs) & {"desc", "not", "and", "or", *_SQL_CLASSES[0]}
    return False if swapped or renamed or other_columns or narrowed else None
