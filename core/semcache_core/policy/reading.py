"""Reads a request: is it material to work on, and if not, what kind of text is it?

The reading is kept with the entry, so that an exact hit needs no model.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise

from pydantic import BaseModel, JsonValue

from semcache_core._runtime.digests import digest
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.vectors import Vector, distance
from semcache_core._runtime.workers import Deadline
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.wording import canonical, trim
from semcache_core.policy.calls import MAX_QUESTION_CHARACTERS, system_prompts
from semcache_core.policy.classifiers import (
    GRAMMAR,
    Inspector,
    hashed,
    passages,
    probabilities,
    sentences,
    words_in,
)
from semcache_core.policy.options import Policy
from semcache_core.types import Request, strings_in

_INSTRUCTION_CHARACTERS = 20_000  # past this, a system prompt is documents
MIXED = "the question cannot be told from its context"
_TOLD = "the model is told to transform the text"
_GREETING = r"hi+|hello+|hey+|hiya|howdy|greetings|yo|good (?:morning|afternoon|evening|day)"
_THANKS = r"(?:many )?thanks|thank (?:you|u)|thx|ty|cheers|(?:much )?appreciated?(?: it)?"
_FILLER = (
    r"there|all|everyone|team|folks|again|a lot|(?:so|very) much|for (?:your|the) help|ok|okay"
    r"|great|perfect|awesome|cool|got it|that helps|how are you(?: doing)?(?: today)?|morning"
)
_SMALL_TALK = re.compile(rf"(?:\W*\b(?:{_GREETING}|{_THANKS}|{_FILLER})\b)+\W*", re.IGNORECASE)
_COURTESY = re.compile(rf"\b(?:{_GREETING}|{_THANKS})\b", re.IGNORECASE)
_LETTER_FORM = re.compile(
    rf"\A(?:{_GREETING}|dear)\b[^\n.?]{{0,25}}\n"
    rf"|\n(?:{_THANKS}|(?:\w+ )?regards|best|sincerely|-+)[^\n?]{{0,25}}(?:\n[^\n?]{{0,30}})?\Z",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"\b(?:context|document|passage|source|text|input|observation|answer|assistant|human|user)s?\s?:\s"
    r"|(?<!^)(?<!quick )(?<!a )\b(?:question|query|q):|</\w+>",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(r"(?i)^\w+ question:")  # as in "Beginner question:"
_ASKED = re.compile(r".*\b(?:question|query):\s*([^\n]+)", re.IGNORECASE | re.DOTALL)
_CODE = re.compile(r"```|\n[ \t]+\S|[{}]|\);|==|=>|\bdef \w+\(|\bSELECT\b.+\bFROM\b")
_TRANSFORM = re.compile(
    r"(?:^|[.?!:,] |\b(?:you|please|and|then|will|must|should|only|always) )"
    r"(?:translate|proofread|rewrite|rephrase|paraphrase|classify|categori[sz]e|transcribe)\b"
    r"|^(?:summari[sz]e|extract|spell|reformat|repeat|echo)\b"
    r"|\b(?:fix|correct|check) (?:\w+ ){0,2}(?:grammar|spelling|typos?)\b",
    re.IGNORECASE,
)
_HOW_TO = re.compile(r"(?:how (?:do|can|to)|can i|do you)\b[^:\"'`]*$", re.IGNORECASE)
_QUOTED = re.compile(r"[\"\u201c][^\"\u201d]{12,}[\"\u201d]|(?<!\w)'.{12,}'(?!\w)")
_STANDING_ORDER = re.compile(
    r"\b(?:from now|every|each|whatever|anything|all my|next|following|act as)", re.IGNORECASE
)
# A ReAct agent's format, and asking the user to reword, both look like orders to transform.
_NO_ORDER = re.compile(
    r"(?m)^(?:Thought|Action(?: Input)?|Observation):.*"
    r"|\b(?:[Aa]sk|[Hh]ave|[Ii]nvite) (?:them|the \w+) (?:to )?re(?:phrase|word|state)\b"
)
_SUPPORT_ROLE = re.compile(
    r"(?i)[^.]{0,120}\b(?:support|customers|help ?(?:desk|cent)|customer (?:service|care)"
    r"|(?:assistant|agent|bot) (?:for|of|at)|questions (?:about|on|for)|answering questions)"
)
_WORK_ON_TEXT = re.compile(
    r"(?i)translat|proofread|rewrit|re-?word|phras|correct|grammar|spell|typo|mistake|classif"
    r"|categor|label|extract|transcri|summar|convert|repeat|echo|verbatim|exact|quot|\bedit|polish"
)
_LANGUAGE_TUTOR = re.compile(
    r"(?=[^.]{0,60}\b(?:tutor|coach|teacher|instructor)\b)[^.]{0,80}\b(?:grammar"
    r"|learn\w* [A-Z]\w*(?:ish|ch|ese|an|ic)\b|language (?:tutor|coach|teacher|instructor|learn))"
)
_BLANKS = re.compile(r"\n\n+")  # where documents stood; far quicker to drop than to search
_THE_QUESTION = re.compile(r"(?i)\b(?:this|the|following) (?:user's )?(?:question|query)\b")
_ANSWER_IT = re.compile(
    r"(?i)\b(?:answer\w*|respon\w+|reply to|address|help\w*) (?:\S+ ){0,4}(?:question|query)"
)
_POINTING = re.compile(
    r"\b(?:he|she|they|him|her|them|his|hers|its|their|this|these|those|else|others?|another"
    r"|also|too|again|instead|then|same|former|latter|above|previous|next)\b"
    r"|\b(?:it|that|there|one)\W*$|(?<!\bis )(?<!\bdoes )\bit\b"
    r"|^\W*(?:and|but|or|so|(?:what|how) about)\b",
    re.IGNORECASE,
)
# The "it" of "is it safe to fly" stands for nothing, as does the "they" of "do they speak Thai in".
_EMPTY_PRONOUN = re.compile(
    r"(?:^|\b(?:is|was|do|does|did|will|would|can|could|might) )(?:it|they) (?:\w+ ){0,5}?"
    r"(?:to|that|if|when|whether|for|until|before|in|like|called|by)\b"
)
_PRONOUN = re.compile(
    r"\b(?:he|she|him|his|her|they|them|their|its?"
    r"|(?:this|that|these|those)(?: (?!app|site|service|card|week|month|year|term)\w+)?$)\b"
)
_PLURAL_SUBJECT = re.compile(r"\b(?:do|can|should|must|are) (?:\w{3,}s|children|people)\b")
_NO_SUBJECT = GRAMMAR | {"much", "many", "long", "often", "hi", "hello", "hey", "tell", "get"}


class Reading(BaseModel, frozen=True):
    by: str  # the models that made it
    instructions: int = 0  # names the orders that it was made under
    material: str | None = None  # why the prompt is something to work on, and not a question
    kinds: dict[str, float] = {}  # probabilities
    beside_context: bool = False  # the kinds are those of a question after retrieved context
    several_parts: bool = False
    lacks_subject: bool = False
    leans_on_history: bool = False
    examples: str | None = None  # names the intents' examples that it was compared with
    nearest_intent: str | None = None

    def vouched_for(self, request: Request) -> "Reading":
        """The reading if the caller says that the text is a general question."""
        return Reading(
            by=self.by,
            material=_TOLD if self.material == _TOLD else _more_than_a_question(request),
            leans_on_history=bool(_POINTING.search(request.question[:MAX_QUESTION_CHARACTERS])),
            nearest_intent=self.nearest_intent,
        )


class Reader:
    """Always reads with the default embedder, which the classifiers were fitted to."""

    def __init__(self, policy: Policy, embedder: Embedder | None, inspector: Inspector) -> None:
        self._embedder, self._inspector = embedder, inspector
        self._careful = embedder if policy.screened else None  # else the words alone will do
        self._examples = [
            (intent, canonical(text), embedder(trim(text)) if embedder else None)
            for intent in policy.intents
            for text in intent.examples
        ]
        described = [(intent.name, intent.within, text) for intent, text, _ in self._examples]
        self._examples_name = digest(described, bool(embedder)) if described else None
        self._questions: Memo[str, Reading] = Memo(4096)
        self._orders: Memo[int, bool] = Memo(16_384)
        self._templates: Memo[int, bool] = Memo(16_384)

    def read(self, request: Request, recorded: JsonValue, deadline: Deadline) -> Steps[Reading]:
        # The entry may come from outside this conversation, and so from under other orders.
        instructions = list(_instructions(request))
        under = hashed("\n".join([text[:_INSTRUCTION_CHARACTERS] for text in instructions]))
        if self._works_on_the_question(request.template) or _has_examples(request):
            return Reading(by=self._inspector.name, material=_TOLD)
        known = self._inspector.restored(Reading, recorded)
        if known and known.instructions == under:
            if known.material or known.examples == self._examples_name:
                return known
            if not self._examples:
                return known.model_copy(update={"nearest_intent": None})
        reading = yield from self._read_request(request, instructions, deadline)
        return reading.model_copy(update={"instructions": under})

    def _read_request(
        self, request: Request, instructions: list[str], deadline: Deadline
    ) -> Steps[Reading]:
        by, question = self._inspector.name, request.question
        for text in instructions:
            if (yield from self._orders_a_transformation(text, deadline)):
                return Reading(by=by, material=_TOLD)
        asked, opening = _question_after_context(question), sentences(question[:500])[:1]
        if asked and not (yield from self._holds_order(opening, 0.5, deadline)):
            kinds = yield from self._kinds(asked, deadline)
            return Reading(by=by, kinds=kinds, beside_context=True, examples=self._examples_name)
        if reason := _more_than_a_question(request):
            return Reading(by=by, material=reason)
        if not (reading := self._questions.get(question)):
            reading = yield from self._read_question(question, deadline)
            self._questions.put(question, reading)
        return reading

    def _read_question(self, question: str, deadline: Deadline) -> Steps[Reading]:
        by, text = self._inspector.name, trim(question)
        if _CODE.search(question):
            return Reading(by=by, material="the prompt holds code")
        if _LABEL.search(_LEAD_IN.sub("", text)):
            return Reading(by=by, material=MIXED)
        set_off, plain = _frames(question)
        limit = 0.1 if _worded_as_order(plain) else 0.9
        if (
            any(_TRANSFORM.search(part) and not _HOW_TO.match(part) for part in [text, *set_off])
            or (yield from self._holds_order(set_off, 0.5, deadline))
            or (yield from self._holds_order(plain, limit, deadline))
        ):
            return Reading(by=by, material="the text is to be transformed")
        kinds = yield from self._kinds(question, deadline)
        compares = self._embedder if self._examples else None
        embedding = (yield from compares.embed(text, deadline)) if compares else None
        return Reading(
            by=by,
            kinds=kinds,
            several_parts=_has_several_parts(question),
            lacks_subject=_lacks_its_subject(question),
            leans_on_history=kinds.get("followup", 0) > 0.1 or bool(_POINTING.search(question)),
            examples=self._examples_name,
            nearest_intent=self._nearest_intent(question, embedding),
        )

    def _kinds(self, question: str, deadline: Deadline) -> Steps[dict[str, float]]:
        text = trim(question)
        embedding = (yield from self._careful.embed(text, deadline)) if self._careful else None
        found = probabilities("question", text, embedding)
        return {kind: round(chance, 3) for kind, chance in found.items() if chance > 0.002}

    def _nearest_intent(self, question: str, embedding: Vector | None) -> str | None:
        form, nearest, least = canonical(question), None, 3.0
        for intent, example, vector in self._examples:
            if form == example:
                return intent.name
            if embedding is not None and vector is not None:
                apart = distance(embedding, vector)
                if apart <= intent.within and apart < least:
                    nearest, least = intent.name, apart
        return nearest

    def _works_on_the_question(self, template: str | None) -> bool:
        """Remembered, since a template is as long as the documents that it was filled with."""
        if not template:
            return False
        if (works := self._templates.get(hash(template))) is None:
            text = _BLANKS.sub("\n", template)
            works = bool(_THE_QUESTION.search(text)) and not _ANSWER_IT.search(text)
            self._templates.put(hash(template), works)
        return works

    def _orders_a_transformation(self, text: str, deadline: Deadline) -> Steps[bool]:
        """Whether a system prompt, or an earlier turn, makes the user's exact words matter."""
        if (ordered := self._orders.get(hash(text))) is None:
            found = passages(text[:_INSTRUCTION_CHARACTERS])
            first = yield from self._inspector.chance(
                "transform", found[:1], deadline, read_first=True
            )
            # A support prompt that speaks of wording nearly always means that of its own replies.
            # Further down, a passage is more likely a detail or a document than the task.
            opening, rest, later = 0.3, 0.9, found[1:]
            if _SUPPORT_ROLE.match(text):
                opening, rest, later = 0.9, 0.97, list(filter(_WORK_ON_TEXT.search, later))
            elif _worded_as_order(sentences(" ".join(found[:1]))):
                first = 1
            ordered = first > opening or bool(_LANGUAGE_TUTOR.match(text))
            ordered = ordered or (yield from self._holds_order(later, rest, deadline))
            self._orders.put(hash(text), ordered)
        return ordered

    def _holds_order(self, texts: list[str], limit: float, deadline: Deadline) -> Steps[bool]:
        return (yield from self._inspector.chance("transform", texts, deadline)) > limit


def is_small_talk(text: str) -> bool:
    """Whether the text is a greeting or thanks, with nothing else in it."""
    return len(text) < 80 and bool(_SMALL_TALK.fullmatch(text) and _COURTESY.search(text))


def chance_of_foreign(text: str) -> float:
    """The probability that the text is not in English, by its words alone."""
    return probabilities("question", text[:MAX_QUESTION_CHARACTERS])["foreign"]


def _worded_as_order(texts: list[str]) -> bool:
    """The tuned model misses some orders that their words give away."""
    return any(probabilities("instruction", text)["transform"] > 0.7 for text in texts)


def _more_than_a_question(request: Request) -> str | None:
    if len(request.question) > MAX_QUESTION_CHARACTERS:
        return f"the text is over {MAX_QUESTION_CHARACTERS} characters"
    if request.attachments:
        return "the question comes with more than text"
    if request.continuation or not request.question.strip():
        return "the prompt does not end with a question"
    return None


def _has_several_parts(prompt: str) -> bool:
    """Whether its lines may be context and a question. A letter's greeting and end are neither."""
    body = _LETTER_FORM.sub("", prompt.strip()).strip()
    return "\n" in body and bool(re.search(r"[.?!:]\s", body))


def _question_after_context(prompt: str) -> str | None:
    """The question in a prompt that was filled with retrieved context."""
    labelled = _ASKED.match(prompt[-2000:]) if "context" in prompt[:2000].lower() else None
    return labelled[1][-400:] if labelled else None


def _lacks_its_subject(question: str) -> bool:
    """Whether a pronoun comes before anything that it could stand for: "How do I cancel it?"."""
    words = words_in(re.sub(r"\bIT\b|\b[Ii]t's\b", "topic", trim(question)))
    text = _EMPTY_PRONOUN.sub("", " ".join(words))
    if len(words) > 12 or not (pronoun := _PRONOUN.search(text)):
        return False
    before = text[: pronoun.start()].split()
    nouns = not {"a", "an", "the", "my", "our", "your"}.isdisjoint(before)
    nouns |= pronoun[0] in ("they", "their") and bool(_PLURAL_SUBJECT.search(" ".join(before)))
    return not nouns and sum(word not in _NO_SUBJECT for word in before) <= 1


def _frames(prompt: str) -> tuple[list[str], list[str]]:
    """Where an order may stand around its material: parts that are set off, and mere sentences."""
    prompt = prompt.strip()
    parts = [part for part in re.split(r":\s|:$|\n| - | -+> ", prompt) if part.strip()]
    set_off = [parts[0], parts[-1]] if len(parts) > 1 else []
    if _QUOTED.search(prompt):
        set_off.append(_QUOTED.sub("this text", prompt))
    plain = sentences(prompt)
    return [s for part in set_off for s in sentences(part)], plain if len(plain) > 1 else []


def _instructions(request: Request) -> Iterator[str]:
    """The texts that may tell the model what to do with the question."""
    for text in filter(None, [*system_prompts(request), request.template]):
        yield _without_false_orders(text[:_INSTRUCTION_CHARACTERS])
    if request.output_schema:
        yield from _schema_texts(request.output_schema)
    for turn in request.history:
        if (role := turn.get("role")) in ("system", "developer"):
            yield from strings_in(turn.get("content"))
        elif role == "user":
            yield from (text for text in strings_in(turn.get("content")) if _may_order(text[:500]))


@lru_cache(4096)  # each turn comes again with every later one
def _may_order(text: str) -> bool:
    return bool(_TRANSFORM.search(text) or _STANDING_ORDER.search(text))


@lru_cache(64)  # a system prompt comes with every request
def _without_false_orders(text: str) -> str:
    return _NO_ORDER.sub("", text)


def _has_examples(request: Request) -> bool:
    """Replies that all mirror their prompts' length and end mark are examples to follow."""
    prompts = []
    for asked, replied in pairwise(request.history):
        if (asked.get("role"), replied.get("role")) == ("user", "assistant"):
            a, b = str(asked.get("content")), str(replied.get("content"))
            if is_small_talk(a):
                continue
            if not (len(a) < 2 * len(b) < 4 * len(a) and a.endswith("?") == b.endswith("?")):
                return False
            prompts.append(a)
    return len(prompts) > 1 or any(a.endswith("?") for a in prompts)


def _schema_texts(schema: object) -> Iterator[str]:
    """Its descriptions, and the names of its fields unless one of them is for an answer."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    for key, value in schema.items() if isinstance(schema, Mapping) else ():
        if key == "description" and isinstance(value, str):
            yield value
        elif key == "properties" and isinstance(value, Mapping):
            fields = " ".join(map(str, value)).replace("_", " ")
            yield from () if re.search("answer|reply|response", fields) else [fields]
        yield from _schema_texts(value)
