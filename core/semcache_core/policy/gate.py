"""The write gate: only a whole, harmless answer is kept."""

import json
import re
from collections.abc import Sequence

from semcache_core.policy.limits import MAX_ANSWER_CHARACTERS
from semcache_core.policy.options import Policy
from semcache_core.policy.sensitive import has_secret, repeats_personal_data
from semcache_core.types import Reply, strings_in

_SPOKEN_CHARACTERS = 4000
_UNFINISHED = {
    "truncated": "the answer was truncated",
    "cut": "the answer's stream was cut",
    "refused": "the model refused",
    "failed": "the model failed",
    "other": "the model did not finish normally",
}
_WRITTEN_CALL = re.compile(r"^Action: *(\S+)\s+Action Input:", re.MULTILINE)  # a ReAct agent's
# In a reply's first sentence.
_REFUSAL = re.compile(
    r"[^.!?\n]{0,60}?\b(?:"
    r"i(?: can ?not| can't| won't| will not| couldn't| could not|(?: am|'m| was) (?:un|not )able)"
    r"|i (?:do not|don't) (?:know|have)|i have no (?:information|access)|not something i can"
    r"|(?:context|documents?|information)(?: provided)? "
    r"do(?:es)?(?: not|n't) (?:contain|mention))\b"
)


def objection(question: str, reply: Reply, policy: Policy) -> str | None:
    """Say why the reply must not be stored, if it must not."""
    if reply.finish != "complete":
        return _UNFINISHED[reply.finish]
    if not set(_tools_called(reply)) <= set(policy.read_only_tools):
        return "the answer calls a tool that is not declared read-only"
    try:
        encoded = json.dumps(reply.answer, allow_nan=False, ensure_ascii=False)
        whole = json.loads(encoded) == reply.answer
    except (TypeError, ValueError):
        whole = False
    if not whole:
        return "the answer is not plain JSON data, so it could not be restored whole"
    if len(encoded) > MAX_ANSWER_CHARACTERS:
        return f"the answer is over {MAX_ANSWER_CHARACTERS:,} characters"
    texts = readable(reply)
    if not (reply.no_result or reply.tool_calls):
        if not (texts and all(text.strip() for text in texts)):
            return "the answer is empty"
        if any(_REFUSAL.match(text[:200].lower().replace("\u2019", "'")) for text in texts):
            return "the answer is a refusal"
    if any(map(has_secret, {*texts, *(strings_in(reply.answer) if reply.texts is None else ())})):
        return "the answer holds a secret"
    if policy.check and not all(policy.check(question, text) for text in texts):
        return "the application's check refused the answer"
    return None


def fits_only_its_wording(question: str, reply: Reply) -> bool:
    """Whether the reply quotes its asker, or acts on their very words."""
    return bool(_tools_called(reply)) or repeats_personal_data(question, "\n".join(readable(reply)))


def _tools_called(reply: Reply) -> list[str]:
    written = [name for text in reply.texts or () for name in _WRITTEN_CALL.findall(text)]
    return [*reply.tool_calls, *written]


def spoken(reply: Reply) -> str:
    """The start of what a person would read, for audits and for operators."""
    if reply.finish != "complete":
        return ""
    try:
        return "\n".join(readable(reply))[:_SPOKEN_CHARACTERS]
    except (TypeError, ValueError):
        return ""


def readable(reply: Reply) -> Sequence[str]:
    if reply.texts is not None:
        return reply.texts
    if reply.answer in (None, [], {}):
        return []
    return [
        reply.answer
        if isinstance(reply.answer, str)
        else json.dumps(reply.answer, ensure_ascii=False)
    ]
