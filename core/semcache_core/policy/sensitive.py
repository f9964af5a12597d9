"""Recognises secrets in text."""

import re
from collections.abc import Iterator

# Short scans let other threads run, and those of a recurring prompt or history are remembered.
_PIECE, _OVERLAP, _MOST_REMEMBERED = 8000, 400, 32_768
_clean: set[int] = set()
_KEYS = re.compile(
    r"""\b(?: (?:sk|pk|rk)[-_](?=[\w-]{0,80}\d)[\w-]{12} | sk-[\w-]{20} | (?:AKIA|ASIA)[A-Z0-9]{16}
      | (?:gh[pousr]|github_pat|hf|gsk|npm|whsec)_\w{20} | (?:xox[a-z]|glpat)-[\w-]{10}
      | AIza[\w-]{30} | SG\.[\w-]{16} | eyJ[\w-]{8,300}\.[\w-]{8} | BEGIN[A-Z ]{0,30}PRIVATE\ KEY
      | [Bb]earer\ (?=[\w.-]{0,80}\d)[\w.-]{12} | Authorization:\ Basic\ [A-Za-z0-9+/]{12}
      | \d{3}-\d\d-\d{4}\b                                         # a US social security number
      | (?<![/+=-])(?=[^\W_]{32,64}\b)(?=\w*[a-z]\d)(?=\w*\d[A-Z])(?=\w*[A-Z][a-z]) )
    | ://[^\s/:@]{0,99}:(?!(?:pass(?:word)?|secret)@|[<{$*])[^\s/@]{1,200}@""",
    re.VERBOSE,
)
_NOUN = re.compile(
    r"(?<![a-z])(?P<noun>pass(?:word|code|phrase|wd)|pwd|pin|cvv|cvc|otp|ssn|secret|token"
    r"|(?:api|access|account|private|license)?[ _-]?key"
    r"|(?:verification|security|recovery|2fa) code)"
    r"(?: number| code)?(?![a-z])",
    re.IGNORECASE,
)
_PART_OF_A_NOUN = re.compile("pass|pwd|pin|cv|otp|ssn|secret|token|key|code")  # a quicker search
_STATED = re.compile(
    r"""["']?(?P<link> ?[:=] ?| (?:is|was|to):? | )"""
    r"""["'`]?(?P<value>[^\s"'`]{3,})(?P<rest>.{0,12})""",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"your|example|xxx|\*\*|^[<{\[(]|^\$[A-Z_{]+\b|://|^\d+-[a-z]|^[\w.]+[(\[]\W?$|\(\)|^gpio",
    re.IGNORECASE,
)
_STATE = re.compile(
    r"\w+(?:ed|ing|ly|ble|ect|id|en|ure|ive)|wrong|lost|weak|strong|short|long|gone|safe|bad|old|"
    r"reset|stuck|unknown|empty|blank|okay|fine|set|public|sent|good|none|null|true|false|password",
    re.IGNORECASE,
)
_QUANTITY = re.compile(r" (?:sec|min|hour|day|char|digit|bit|byte|token)")
_CARD = re.compile(r"(?<![\d.])[3-6]\d{3}(?:[ -]?\d){9,15}(?!\d)")


def has_secret(text: str, *, keys_only: bool = False) -> bool:
    """`keys_only` suits text that we never keep, where mere talk of passwords is common."""
    if (name := hash((text, keys_only))) in _clean:
        return False
    if len(text) > _PIECE + _OVERLAP:
        pieces = (text[start : start + _PIECE + _OVERLAP] for start in range(0, len(text), _PIECE))
        if any(has_secret(piece, keys_only=keys_only) for piece in pieces):
            return True
    elif _KEYS.search(text) or (not keys_only and _states_a_secret(text)):
        return True
    if len(_clean) > _MOST_REMEMBERED:
        _clean.clear()
    _clean.add(name)
    return False


def _states_a_secret(text: str) -> bool:
    nouns = _NOUN.finditer(text) if _PART_OF_A_NOUN.search(text.casefold()) else ()
    return any(map(_passes_luhn, _CARD.findall(text))) or any(
        _is_stated(noun) or any(_strong_words_near(noun)) for noun in nouns
    )


def _is_stated(noun: re.Match[str]) -> bool:
    """As in "PIN 4821", "password=hunter2" or "my password is swordfish"."""
    stated = _STATED.match(noun.string, noun.end(), noun.end() + 300)
    if not stated or noun["noun"].strip(" _-").lower() == "key":
        return False
    value, link = stated["value"].rstrip(".,;:?!)"), stated["link"].strip()
    if len(value) < 3 or _PLACEHOLDER.search(value):
        return False
    if value.isdigit() and (noun["noun"].lower() == "token" or _QUANTITY.match(stated["rest"])):
        return len(value) > 5
    if re.search(r"\d|\w[!@#$%&*]", value):
        return bool(link) or len(value) > 3
    mine = re.search(
        r"(?i)\b(?:my|our) (?:\w+ )?$", noun.string[max(0, noun.start() - 30) : noun.start()]
    )
    alone = not stated["rest"].strip("\"'` ") or stated["value"] != value
    claimed = link in ("=", ":") or (mine and link.startswith("is"))
    return bool(claimed and alone and value.isalpha() and not _STATE.fullmatch(value))


def _strong_words_near(noun: re.Match[str]) -> Iterator[bool]:
    """Whether each nearby word looks chosen to be hard to guess."""
    least = 8 if noun["noun"].lower().startswith(("pass", "pwd")) else 20
    nearby = noun.string[max(0, noun.start() - 60) : noun.end() + 80]
    for word in re.findall(r"[^\s\"'`=:,]+", nearby):
        word = word.rstrip(".?;)")
        if len(word) >= least and not _PLACEHOLDER.search(word):
            mixed = all(re.search(kind, word) for kind in (r"[a-z]", r"[A-Z]", r"\d"))
            yield (mixed and "-" not in word and "." not in word) or bool(
                re.fullmatch(r"[0-9a-f]{32,}", word)
            )


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10 == 0
