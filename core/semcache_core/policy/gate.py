"""The write gate: only a whole answer that is fit for the next asker is kept, or served."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field, JsonValue

from semcache_core._runtime.digests import digest
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import Deadline
from semcache_core.policy.calls import MAX_ANSWER_CHARACTERS, Call, Ruling, scanned
from semcache_core.policy.classifiers import Inspector, passages, tells_of_a_time
from semcache_core.policy.echoes import (
    Echo,
    addressees,
    may_differ_in_language,
    mentions,
    takes_up,
)
from semcache_core.policy.options import Policy
from semcache_core.policy.reading import chance_of_foreign
from semcache_core.policy.sensitive import has_secret
from semcache_core.types import Finish, Reply, strings_in

_UNFINISHED = {
    "truncated": "the answer was truncated",
    "cut": "the answer's stream was cut",
    "refused": "the model refused",
    "failed": "the model failed",
    "other": "the model did not finish normally",
    "unreadable": "the adapter could not read the answer",
}
_CHECK_FAILED = "the application's check refused the answer"
_READ_PASSAGES = 50  # at each end of an answer
_SURE = 0.6  # that a terse answer reports, as so few words often mislead the models
_WRITTEN_CALL = re.compile(r"^Action: *(\S+)\s+Action Input:", re.MULTILINE)  # a ReAct agent's
_CODE_BLOCK = re.compile(r"```[^`]*```")
_MARKUP = re.compile(r"\*\*|^(?:#+|>) ", re.MULTILINE)
_WAY_FORWARD = re.compile(
    r"(?i)(?:\b(?:but|however|though|instead)\b|[.!;:]\s).*?"
    r"(?:\byou(?: can| could| may| might| should|'ll need| will need)|\b(?:go to|open|visit|use|tap"
    r"|click|check|head to|select)"
    r"|\b(?:here(?: is| are|'s)|in general|generally|usually|typically))"
    r" (?!(?:also |always )?(?:try|retry|ask|rephras|contact|reach|back|provide|tell|give|share))",
    re.DOTALL,
)
_NOT_NEUTRAL = re.compile(
    r"(?i)\b(?:i|me|my|we|us|our|you|yours?|it|that|now|next|last|still|yet|already|just|way|due"
    r"|pending|active|complete|balance|status|eta|\w+ing(?= )|sorry|oops|error|fail\w*|wrong|unable"
    r"|empty|unavailable|invalid|busy|timeout|gateway|later|again|cannot)\b|[$€£°%]|\d[.,:-]\d"
)
# In the answer to material, "I can't log in" may be a translation.
_ABOUT_THE_TASK = re.compile(
    r"(?i)\b(?:(?:help|assist)(?: you)? with th|comply|fulfil|(?:your|this|that) request|as an ai"
    r"|try again later|not provide|n't provide|context|documents|enough information)"
    r"|^i don't know\W*$"
)


@dataclass(frozen=True)
class Verdict:
    objection: str | None  # why the answer must not be stored, or served
    exact_wording_only: bool = False  # it takes up something that only its own question has
    exact_history_only: bool = False  # it takes up something from turns that others may lack
    findings: JsonValue = None  # what was made of the answer, to be kept with the entry


class Findings(BaseModel, frozen=True):
    by: str  # the models that made them
    unhelpful: bool = False  # it is a refusal, or an error message
    own: float | None = None  # the probability that it reports on its asker, the moment or an act
    from_tool: bool = False  # it restates a tool's result
    echo: Echo = Field(default_factory=Echo)


class Gate:
    def __init__(self, policy: Policy, inspector: Inspector) -> None:
        self._policy, self._inspector = policy, inspector
        self._found: Memo[int, Findings] = Memo(4096)  # for entries that came without

    def on_fresh(
        self, call: Call, ruling: Ruling, reply: Reply, deadline: Deadline, unseen: Sequence[str]
    ) -> Steps[Verdict]:
        question = call.request.question
        everything = [*(reply.texts or ()), *strings_in(reply.answer)]  # with any reasoning
        flaw = yield from scanned(everything, partial(self._flaw, question, reply), deadline)
        if flaw or call.published or not self._policy.matches_by_meaning:
            return Verdict(flaw)
        text = "" if reply.no_result or _tools_called(reply) else "\n".join(readable(reply))
        whole = "\n".join(dict.fromkeys(everything))
        findings = yield from self._examine(call, ruling, question, text, whole, deadline)
        if objection := _objection(findings, ruling):
            return Verdict(objection)

        def verdict() -> Verdict:
            private = findings.echo.identifies(question) or _reports_on_asker(findings, ruling)
            private |= not mentions(_beside_question(call), addressees(text))
            bound = bool(unseen) and _needs_history(call, text, whole, unseen)
            return Verdict(None, private, bound, findings.model_dump(exclude_defaults=True))

        return (yield from scanned([whole, *call.texts], verdict, deadline))

    def on_stored(
        self,
        call: Call,
        ruling: Ruling,
        question: str,
        text: str,
        recorded: JsonValue,
        deadline: Deadline,
    ) -> Steps[Verdict]:
        if self._policy.check and not self._policy.check(question, text):
            return Verdict(_CHECK_FAILED)
        if call.published or not self._policy.matches_by_meaning:
            return Verdict(None)
        findings = self._inspector.restored(Findings, recorded)
        if not findings or (findings.own is None and ruling.own_limit):
            key = hash((question, text, ruling.material, not ruling.own_limit))
            if not (findings := self._found.get(key)):
                findings = yield from self._examine(call, ruling, question, text, text, deadline)
                self._found.put(key, findings)
        if objection := _objection(findings, ruling):
            return Verdict(objection)
        if (asked := call.request.question) == question:
            return Verdict(None)
        if may_differ_in_language(question, asked):
            return Verdict("the two questions may be in different languages")
        # Reasoning is replayed too, and only the writer saw it.
        seen = recorded.get("echo") if isinstance(recorded, dict) else None
        echo = Echo.model_validate(seen) if seen else findings.echo
        return Verdict(None, _reports_on_asker(findings, ruling) or echo.reveals(question, asked))

    def _flaw(self, question: str, reply: Reply) -> str | None:
        """What is wrong with the reply, of all that can be seen without a model."""
        if reply.finish != "complete":
            return _UNFINISHED[reply.finish]
        if not set(_tools_called(reply)) <= set(self._policy.read_only_tools):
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
        if not (reply.no_result or reply.tool_calls or (texts and all(map(str.strip, texts)))):
            return "the answer is empty"
        inner = strings_in(reply.answer) if reply.texts is None else ()
        if any(map(has_secret, {*texts, *inner})):
            return "the answer holds a secret"
        if self._policy.check and not all(self._policy.check(question, text) for text in texts):
            return _CHECK_FAILED
        return None

    def _examine(
        self, call: Call, ruling: Ruling, question: str, text: str, whole: str, deadline: Deadline
    ) -> Steps[Findings]:
        def by_rules() -> tuple[list[str], bool, bool, Echo]:
            prose = _prose(text)
            results = "\n".join(call.tool_results())
            restated = Echo.of(results, prose) if results else Echo()
            names = addressees(prose) if ruling.own_limit else set()
            return (
                passages(_without(names, prose)),
                bool(names) and not mentions([question, *call.texts], names),
                # A bare "Done." after a tool's result has nothing else to go on.
                bool(restated.names or restated.stems or (results and len(prose.split()) == 1)),
                Echo.of(question, whole) if ruling.intent else Echo(),
            )

        texts = [whole, *call.texts]
        said, knows_name, from_tool, echo = yield from scanned(texts, by_rules, deadline)
        chance, unhelpful, own = self._inspector.chance, False, None
        terse = len(said) == 1 and _is_terse_and_neutral(said[0], ruling)
        if not terse and _may_be_unhelpful(said, ruling):
            unhelpful = (yield from chance("failure", said[:1], deadline)) > 0.5
        if ruling.own_limit:
            # After "It's cold in here", even "Heating on." reports an act.
            harmless = terse and (ruling.general or not said[0][0].isupper())
            ends = [] if harmless else said[:_READ_PASSAGES] + said[-_READ_PASSAGES:]
            found = yield from chance("own", ends, deadline, read_first=True)
            own = 1.0 if knows_name else 0.0 if terse and found < _SURE else found
        by = self._inspector.name
        return Findings(by=by, unhelpful=unhelpful, own=own, from_tool=from_tool, echo=echo)


def spoken(reply: Reply) -> str:
    """What a person would read, for audits, for operators and for a reader's check."""
    if reply.finish != "complete":
        return ""
    try:
        return "\n".join(readable(reply))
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


def _objection(findings: Findings, ruling: Ruling) -> str | None:
    if findings.unhelpful:
        return "the answer is a refusal or an error message"
    if _reports_on_asker(findings, ruling) and not findings.from_tool:
        return "the answer reports on its asker, the moment or something just done"
    return None


def _is_terse_and_neutral(text: str, ruling: Ruling) -> bool:
    """As "No." or "About a minute." are."""
    terse = len(text) < 60 and len(text.split()) <= 5
    term = ruling.general and text.islower() and text[-1].isalnum()  # "pickled" is no sentence
    return terse and not (_NOT_NEUTRAL.search(text) or (tells_of_a_time(text) and not term))


def _may_be_unhelpful(said: list[str], ruling: Ruling) -> bool:
    """A refusal or an error message is short, and shows no way forward."""
    if len(said) > 2 or _WAY_FORWARD.search(text := " ".join(said)):
        return False
    return not ruling.material or bool(_ABOUT_THE_TASK.search(text))


def _reports_on_asker(findings: Findings, ruling: Ruling) -> bool:
    return ruling.own_limit is not None and (findings.own or 0) > ruling.own_limit


def _needs_history(call: Call, text: str, whole: str, unseen: Sequence[str]) -> bool:
    """Whether the answer shows that the model saw turns which a later asker may not have."""
    theirs = set(unseen)
    ours = [turn for turn in call.texts if turn not in theirs]
    foreign = chance_of_foreign(_prose(text)[:200]) > 0.5
    return takes_up(unseen, whole, ours) or (bool(text) and foreign)


def _beside_question(call: Call) -> list[str]:
    return [text for text in call.texts if text != call.request.question]


def _tools_called(reply: Reply) -> list[str]:
    written = [name for text in reply.texts or () for name in _WRITTEN_CALL.findall(text)]
    return [*reply.tool_calls, *written]


def _prose(text: str) -> str:
    """The answer without code or markup. JSON is its sentences, or else its keys and values."""
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            strings = strings_in(json.loads(text))
            if any(string.count(" ") > 2 for string in strings) or text[0] == "[":
                return "\n".join(strings)
            return re.sub(r'[][{}"]', "", text).replace("_", " ")
    return _MARKUP.sub("", _CODE_BLOCK.sub("\n", text))


def _without(names: set[str], text: str) -> str:
    return re.sub(r",? ([\w'-]+)", lambda m: "" if m[1] in names else m[0], text) if names else text


# "unstated": the reply has a place for the reason, and it is empty.
Reported = Finish | Literal["unstated"] | None

_KEYS = """normalized_finish_reason finish_reason stop_reason done_reason stopReason finishReason
    status""".split()
_NESTING = ("choices", "candidates", "response", "delta")
_MEANINGS: dict[Finish, str] = {
    "complete": "stop end_turn stop_sequence complete completed eos eos_token tool_call tool_calls "
    "tool_use function_call",
    "truncated": "length max_tokens max_output_tokens incomplete",
    "cut": "in_progress",
    "refused": "refusal content_filter safety",
    "failed": "error failed",
}


def reported_finish(raw: object) -> Reported:
    """The finish reason in a provider's response, chunk or metadata, whichever its dialect."""
    stated = [part[key] for part in _parts(raw) for key in _KEYS if key in part]
    finishes = [_meaning(reason) for reason in stated if reason]
    if "refused" in finishes:  # a filter may speak after the model has stopped
        return "refused"
    return next(iter(finishes), "unstated" if stated else None)


def _meaning(reason: object) -> Finish:
    word = str(getattr(reason, "value", reason)).lower()
    return next((finish for finish, words in _MEANINGS.items() if word in words.split()), "other")


def _parts(raw: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(raw, list):
        for item in raw:
            yield from _parts(item)
    elif isinstance(raw, Mapping | BaseModel):
        yield (part := dict(raw))
        yield from _parts([part.get(key) for key in _NESTING])


class Finishes:
    def __init__(self) -> None:
        self._reporting: set[str] = set()

    def settle(self, model: object, reported: Sequence[Reported], *, streamed: bool) -> Finish:
        """The worst finish among a reply's choices. Silence is a cut if a reason was due."""
        name = digest(model)
        stated = [finish for finish in reported if finish is not None and finish != "unstated"]
        if stated:
            self._reporting.add(name)
        if len(stated) < len(reported) and (
            name in self._reporting or (streamed and "unstated" in reported)
        ):
            return "cut"
        return next((finish for finish in stated if finish != "complete"), "complete")
