"""Finds what an answer takes up from its asker, so that it reaches nobody else.

An answer may repeat its question's subject. It may not bring another asker a name, a number or
an aside, such as "I'm getting divorced", that their own wording lacks.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from pydantic import BaseModel, Field

from semcache_core.policy.classifiers import COUNTS, GRAMMAR, is_english_word

# Words that tell nothing about anyone.
_PLAIN = GRAMMAR | frozenset(
    """hi hello hey dear good morning afternoon evening thanks thank cheers regards best sorry ok
    okay yes sure quick question ask tell know let get got go make made take give put use try see
    look find think seem happen come work keep say said show mean wonder check able possible way
    thing something anything nothing someone anyone one time today day back again also too very
    really much many more other another new first then than into over off down through right wrong
    problem issue trouble error advice advise assist assistance support explain information step
    money fix sort long soon ago don doesn didn isn wasn hasn haven couldn won ve ll re""".split()
)
# Names that are also words.
_NAMES = frozenset(
    """amber angel april art august autumn baker bill bishop bob brook brown bud buddy butler carol
    carter chase cherry chip clay cliff cook crystal daisy dale dawn dean destiny don drew duke earl
    faith fisher forest fox frank gene ginger grace grant gray green guy hall harmony hazel heather
    hill holly honey hope hunter iris ivy jack jade jasmine jay joy june king lane lily major mark
    mason max may melody miles miller olive page park pat patience pearl penny pepper porter price
    prince rain ray reed rich river rob robin rose ruby sage sandy sky stone storm sue summer sunny
    victor violet wade walker ward white will willow winter wood young""".split()
)
_WORD = re.compile(r"\d+|[^\W\d_]+")
_LIST_NUMBER = re.compile(r"(?im)^[\W_]{0,8}(?:step )?\d{1,2}[.):]")
_LONG_NUMBER = re.compile(r"\d(?:[ (),.-]{0,2}\d){3,30}")
_ASKS = (
    r"(?:how|what|whats|where|when|why|which|who|(?:is|are)\sthere"
    r"|(?:can|could|do|does|should)\s(?:i|you|we))\b"
)
_CLAUSE_END = re.compile(
    rf"""[.,;:!?()\[\]\n\u2013\u2014~|]|\s-|(?=\b{_ASKS})
    | (?=\b(?:because|since|as|so|but|and|after|before|while|thanks|thank|thx|cheers|regards|btw
            |(?<!thing\ )(?<!that\ )i|im|we|this\ is|my\ name\ is
            |(?:for|with|from|during|at)\ (?:my|our))\b)""",
    re.IGNORECASE | re.VERBOSE,
)
_ADDRESSED = re.compile(
    r"""(?:\b(?i:hi|hello|hey|dear|welcome(?:\ back)?|thanks|thank\ you|sorry|sure(?:\ thing)?
          |certainly|absolutely|of\ course|no\ problem|okay|(?:good|great)\ question
          |good\ (?:morning|afternoon|evening))(?:\ there|\ again)?,?\ [*_]*
       | \b(?i:your?)\b[^.,!?\n]{0,80}\ [a-z]+,\ )
    (?:(?:Mr|Mrs|Ms|Miss|Dr)\.?\ )?([^\W\d_][\w'-]+)(?:\ [A-Z][\w'-]+)?
    [*_]*\ ?(?:[,.!:\n\u2014-]|$)""",
    re.VERBOSE,
)
_SYMPATHY = re.compile(
    r"(?i)\b(?:condolence|congrat|sympath|your loss|happy (?:birthday|anniversary)|get well"
    r"|feel better|speedy recovery|(?:good|best of) luck|safe travels|difficult time)"
)
_REMARK = re.compile(
    r"(?i)\b(?:sorry (?:to hear )?(?:about|for|of)|hope|enjoy|given|considering|(?:since|as) you)"
    r"\b[^.,!?\n]{0,80}"
)
_IDENTIFIER = re.compile(
    r"""(?:\b(?i:iso|rfc|error|code|port|cve|kb)\W{0,2}|[$€£]|\b0x)[\w.,-]+   # public, so skipped
    | ( (?<![\w.+-])[\w.+-]{1,64}(?=@[\w-]+\.\w) | \+?\d[\d ().-]{5,20}\d | \b\w{0,40}\d\w{4,40}
      | (?<=\#)\d+ | \b\d+\ (?:[A-Z]\w+\ ){1,3}(?=(?:St|Street|Road|Rd|Ave|Avenue|Lane|Drive)\b) )
    | (?i:\bmy\ name(?:\ is|'s)|\bcall\ me)\ (\w+)""",
    re.VERBOSE,
)


class Echo(BaseModel, frozen=True):
    """What an answer repeats of the text that it answers."""

    names: list[str] = Field(default_factory=list)  # and numbers
    stems: list[str] = Field(default_factory=list)  # of all other words with a meaning of their own
    remarked: list[str] = Field(default_factory=list)  # on these: "sorry about your divorce"
    sympathy: bool = False  # it condoles or congratulates, perhaps in words of its own

    @classmethod
    def of(cls, text: str, answer: str) -> "Echo":
        written, repeated = _spellings(text), _spellings(_LIST_NUMBER.sub("", answer))
        addressed = {word for name in addressees(answer) for word in _spellings(name)}
        names = [
            word
            for word in written.keys() & repeated.keys()
            if word in addressed or _is_name(word, written[word], repeated[word])
        ]
        stems = _stems(written) & _stems(repeated)
        return cls(
            names=sorted(names),
            stems=sorted(stems),
            remarked=sorted(stems & _stems(_spellings(" ".join(_REMARK.findall(answer))))),
            sympathy=bool(_SYMPATHY.search(answer)),
        )

    def reveals(self, theirs: str, ours: str) -> bool:
        """Whether the answer to `theirs` would tell us something that `ours` does not have."""
        if not (self.names or self.stems or self.sympathy):
            return False
        words = _spellings(ours)
        known = _stems(words)
        if not words.keys() >= set(self.names) or not known >= set(self.remarked):
            return True
        asides = _asides(theirs, known)
        return bool(asides and self.sympathy) or not asides.isdisjoint(self.stems)

    def identifies(self, question: str) -> bool:
        """Whether it repeats an id, an address or a stated name, which few others will share."""
        found = _IDENTIFIER.findall(question) if self.names else ()
        return not _spellings(" ".join(map("".join, found))).keys().isdisjoint(self.names)


def takes_up(theirs: Sequence[str], answer: str, ours: Sequence[str]) -> bool:
    """Whether the answer takes up something that another asker's turns have, and ours do not."""
    shared = set(ours)
    text = "\n".join(turn for turn in theirs if turn not in shared)
    return bool(text) and Echo.of(text, answer).reveals(text, "\n".join(ours))


def addressees(answer: str) -> set[str]:
    """The names by which the answer calls its reader."""
    return {
        name
        for name in _ADDRESSED.findall(answer)
        if name.lower() in _NAMES or (name.istitle() and not _is_word(name.lower()))
    }


def mentions(texts: Iterable[str], names: Iterable[str]) -> bool:
    wanted = _spellings(" ".join(names)).keys()
    return not wanted or _spellings("\n".join(texts)).keys() >= wanted


def may_differ_in_language(a: str, b: str) -> bool:
    """A few keywords have no grammar to tell their language by, only spelling and order."""

    def seems_foreign(words: list[str], other: list[str]) -> bool:
        if not (0 < len(words) <= 3 and GRAMMAR.isdisjoint(words)):
            return False
        adjective_last = words[-1] in other[:-1] and words[-1].endswith(("ic", "al", "ive", "ble"))
        return adjective_last or not all(w.isdigit() or _is_word(w) for w in {*words} - {*other})

    ours, theirs = list(_spellings(a)), list(_spellings(b))
    return seems_foreign(ours, theirs) or seems_foreign(theirs, ours)


def _spellings(text: str) -> dict[str, bool]:
    """Each word and number without case or accents, and whether it has a capital in a sentence."""
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(letter for letter in letters if not unicodedata.combining(letter))
    words = {COUNTS.get(word, word): False for word in _WORD.findall(text.casefold())}
    capitals = re.findall(r"(?<=[a-z,] )[A-Z][a-z]+|\b[A-Z][a-z]+(?=,|['\u2019]s)", text)
    words |= {word: True for word in map(str.lower, capitals) if word in words}
    for number in _LONG_NUMBER.findall(text):  # however it is grouped, or cut to its ending
        digits = re.sub(r"\D", "", number)
        words |= {digits: False, digits[-4:]: False}
    return words


def _is_name(word: str, capital_in_question: bool, capital_in_answer: bool) -> bool:
    if word in _NAMES and capital_in_answer:
        return True
    if word in _PLAIN or (len(word) < 2 and word.isascii() and not word.isdigit()):
        return False
    return not _is_word(word) or (capital_in_question and capital_in_answer)


def _is_word(word: str) -> bool:
    root = re.sub(r"(?:ing|ed|ly)$", "", word) if len(word) > 6 else word
    return word in _PLAIN or any(map(is_english_word, (word, f"{word}s", root, f"{root}e")))


def _stems(words: Iterable[str]) -> set[str]:
    roots = ((word, re.sub(r"(?<=\w{3})(?:ing|ed|es|s|e)$", "", word)) for word in words)
    return {root[:5] for word, root in roots if len(word) > 1 and _PLAIN.isdisjoint((word, root))}


def _asides(text: str, known: set[str]) -> set[str]:
    """The stems of the statements that stand beside the subject, and have nothing known in them."""
    clauses = [(clause, _stems(_spellings(clause))) for clause in _CLAUSE_END.split(text)]
    clauses = [(clause, stems) for clause, stems in clauses if stems]
    return {
        stem
        for clause, stems in (clauses if len(clauses) > 1 else ())
        if stems.isdisjoint(known) and not re.match(_ASKS, clause.strip().lower())
        for stem in stems
    }
