"""Recognises secrets and personal data in text."""

import re
import threading

from cachetools import LRUCache, cached

_KEYS = re.compile(
    r"""\b(?:sk|pk|rk)[-_](?=[\w-]{0,80}\d)[\w-]{12} | \bsk-[\w-]{20} | \b(?:AKIA|ASIA)[A-Z0-9]{16}
    | \b(?:gh[pousr]|github_pat|hf|gsk|npm|whsec)_\w{20} | \b(?:xox[a-z]|glpat)-[\w-]{10}
    | \bAIza[\w-]{30} | \beyJ[\w-]{8,2000}\.[\w-]{8} | -----BEGIN[A-Z ]{0,30}PRIVATE\ KEY
    | ://[^\s/:@]{0,99}:(?!pass(?:word)?@|[<{$*])[^\s/@]{1,200}@   # a password in a URL
    | \b[Bb]earer\ (?=[\w.-]{0,80}\d)[\w.-]{12}
    | \b\d{3}-\d\d-\d{4}\b                                         # a US social security number
    | (?<![\w/+=-])(?=\w{0,64}[a-z]\d)(?=\w{0,64}\d[A-Z])(?=\w{0,64}[A-Z][a-z])[^\W_]{32,64}\b""",
    re.VERBOSE,
)
_CREDENTIAL = re.compile(
    r"""(?P<mine>\b(?:my|our)\ (?:\w+\ )?)?(?<![a-z])
    (?:pass(?:word|code|phrase|wd)|pwd|pin|cvv|cvc|otp|secret|token|ssn
      |(?:api|access|secret|private|license)[ _-]?key
      |(?:verification|security|recovery|2fa)\ code)
    (?:\ (?:number|code))?["']?
    (?P<link>\ ?[:=]\ ?|\ (?:is|was|to):?\ |\ )
    ["'`]?(?P<value>[^\s"'`]{3,})(?P<end>["'`]?\s*\Z)?""",
    re.VERBOSE | re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"your|example|xxx|\*\*|[<{\[(]|^\$|://|^\d+-[a-z]", re.IGNORECASE)
_STATE = re.compile(
    r"\w+(?:ed|ing|ly|ble|ect|id|en|ure|ive)|wrong|lost|weak|strong|short|long|gone|safe|bad|old|"
    r"reset|stuck|unknown|empty|blank|correct|okay|fine|set|public|sent|good",
    re.IGNORECASE,
)
_CARD = re.compile(r"(?<![\d.])[3-6]\d{3}(?:[ -]?\d){9,15}(?!\d)")
_PERSONAL = re.compile(
    r"""(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+ | \+?\d[\d ().-]{5,20}\d | \b\w*\d\w{4,}
    | (?<=\#)\d+ | \b\d+\ (?:[A-Z]\w+\ ){1,3}(?:St|Street|Road|Rd|Ave|Avenue|Lane|Drive)\b""",
    re.VERBOSE,
)
_INTRODUCTION = re.compile(
    r"(?i:\bname(?: is|'s)|\bcall me) (\w+)|(?i:\bI am|\bI['\u2019]m|\bthis is|thanks,) ([A-Z]\w+)"
)


@cached(LRUCache(4096), key=hash, lock=threading.Lock())  # system prompts and history recur
def has_secret(text: str) -> bool:
    return bool(
        _KEYS.search(text)
        or any(map(_is_credential, _CREDENTIAL.finditer(text)))
        or any(map(_passes_luhn, _CARD.findall(text)))
    )


def repeats_personal_data(question: str, answer: str) -> bool:
    details = _PERSONAL.findall(question) + ["".join(n) for n in _INTRODUCTION.findall(question)]
    squeezed = _squeeze(answer)
    return any(_squeeze(detail) in squeezed for detail in details)


def _is_credential(match: re.Match[str]) -> bool:
    value, link = match["value"].rstrip(".,;:?!)"), match["link"].strip()
    if len(value) < 3 or _PLACEHOLDER.search(value):
        return False
    if re.search(r"\d|\w[!@#$%&*]", value):
        return bool(link) or len(value) > 3
    # A plain word counts only where it is all that follows "my password is" or "password=".
    stated = link in ("=", ":") or (match["mine"] and link.startswith("is"))
    alone = match["end"] is not None or match["value"] != value
    return bool(stated and alone and value.isalpha() and not _STATE.fullmatch(value))


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10 == 0


def _squeeze(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
