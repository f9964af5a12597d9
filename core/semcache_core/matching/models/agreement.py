"""The local judge: whether a cached answer would have served in place of a fresh one.

Two draws of a model differ in length, order and examples, so the judge does not ask that they say
the same. It asks that they are about the same thing, and agree on the fact that was asked for.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice, product
from pathlib import Path

from safetensors.numpy import load_file

from semcache_core._runtime.vectors import Vector, distance, unit
from semcache_core.matching import facts
from semcache_core.matching.models.encoders import Deberta, same_odds
from semcache_core.matching.models.files import JUDGE_TUNING

# A score is read like log odds. Between AGREE and DIFFER, the judge cannot tell.
AGREE, DIFFER, CERTAIN = 1.0, -1.0, -6.0
_SAME, _UNSURE, _WRONG = 6.0, 0.0, -3.0
READ_TOKENS = 127  # of each text, by the cross-encoders
_TERSE, _BRIEF, _SHORT, _PARAGRAPH, _PASSAGE = 6, 25, 60, 160, 130  # words
_MOST_PASSAGES, _MOST_SENTENCES, _MOST_FIELDS, _OPENING = 4, 10, 40, 4
_END = 20_000  # characters read at each end of a text, which bounds the time
_UNRELATED, _ALIKE = -7, 3  # likeness
_NOT_REWORDED = -2.5  # the tuned model's log odds
_VARYING_FIELD = re.compile(r"confidence|score|probability|reason|explanation|rationale|^id$")
_CONCLUSION = re.compile(r"(?:so|therefore|thus|hence)\b|the (?:final )?answer is", re.IGNORECASE)
_ASKS_FOR_WRITING = re.compile(
    r"(?:please |can you )?(?:write|create|generate|imagine|tell me an?)\b", re.IGNORECASE
)
_ASKS_FOR_A_VALUE = re.compile(
    r"\b(?:when|how (?!do|can|to|would|should|is|are|could)\w+|what(?:'s| is| was) (?:the|\d)"
    r"|(?:what|which) (?:year|date|day|time|month|percent\w*)|calculate|solve)\b|\d ?[-+*/x] ?\d",
    re.IGNORECASE,
)
_ASKS_FOR_A_FACT = re.compile(
    r"\b(?:who|which|where|what(?! do you| can| should| is| are))\b"
    r"|(?:^|[.,] )(?:is|are|was|were|do|does|did|has|can(?! you)|will|should)\b",
    re.IGNORECASE,
)


class Agreement:
    def __init__(self, folder: Path, embed: Callable[[str], Vector]) -> None:
        self._tuned, self._untuned = Deberta(folder, load_file(JUDGE_TUNING)), Deberta(folder, {})
        self._read = lru_cache(8192)(_read)
        self.embed = embed

    def distance(self, a: str, b: str) -> float:
        return distance(self._whole(a), self._whole(b))

    def score(self, a: str, b: str, question: str = "") -> float:
        if a.split() == b.split():
            return _SAME
        a, b, question = map(_clipped, (a, b, question))
        if (first := facts.as_json(a)) and (second := facts.as_json(b)):
            return min(islice(self._fields(first, second), _MOST_FIELDS), default=_WRONG)
        if (ours := facts.as_sql(a)) and (theirs := facts.as_sql(b)):
            return {True: _SAME, None: _UNSURE, False: _WRONG}[facts.same_sql(ours, theirs)]
        return self._prose(a, b, question)

    def _fields(self, a: object, b: object) -> Iterator[float]:
        """Scores for the values that two JSON documents both have, those that differ first."""
        if a == b:
            yield _SAME
        elif isinstance(a, dict) and isinstance(b, dict):
            shared = [key for key in a if key in b]
            outer, inner = sorted([a, b], key=len)
            if not shared and len(outer) == 1:  # as in {"result": {...}}
                yield from self._fields(next(iter(outer.values())), inner)
            deciding = [key for key in shared if not _VARYING_FIELD.search(key.lower())] or shared
            for key in sorted(deciding, key=lambda key: a[key] == b[key]):
                yield from self._fields(a[key], b[key])
        elif isinstance(a, list) and isinstance(b, list):
            ours, theirs = ([item for item in x if item not in y] for x, y in [(a, b), (b, a)])
            if not (ours and theirs):  # in another order, or with more examples
                yield _UNSURE if ours or theirs else _SAME
            for item in ours if theirs else ():
                yield max(min(self._fields(item, other), default=_WRONG) for other in theirs[:3])
        elif isinstance(a, str) and isinstance(b, str) and " " in a.strip() + b.strip():
            yield max(self._prose(a, b, ""), _WRONG)
        elif str(a).lower() == str(b).lower():
            yield _SAME
        else:
            yield CERTAIN if isinstance(a, int) and isinstance(b, int) else _WRONG

    def _prose(self, a: str, b: str, question: str) -> float:
        if {facts.says_yes(a), facts.says_yes(b)} == {True, False}:
            return CERTAIN
        if not all(re.search(r"\w", text) for text in (a, b)):
            return _UNSURE
        first, second = facts.sentences(a), facts.sentences(b)
        # Sentences that both have say nothing of a difference, and could crowd it out.
        ours, theirs = [s for s in first if s not in second], [s for s in second if s not in first]
        fewest, most = sorted(map(_words, (first, second)))
        if not (ours and theirs) and most <= 2 * fewest:
            return _SAME
        if facts.refuses(a) and facts.refuses(b):
            return _UNSURE
        rests, left = (" ".join(ours), " ".join(theirs)), max(map(_words, (ours, theirs)))
        comparable = ours and theirs and (most <= _PARAGRAPH or left <= most / 6)
        changed = bool(comparable) and facts.changed_values(rests, (a, b), question)
        point = self._on_the_point(a, b, question, most) if most > _BRIEF else None
        decisive = most <= _SHORT and changed != {"number"} and point is None
        if changed and (left <= _BRIEF or decisive):
            return CERTAIN if most <= _BRIEF else _WRONG
        if fewest <= _TERSE and (score := self._terse(a, b, question)) is not None:
            return score
        likeness = self._likeness(a, b, question)
        if comparable and (likeness < _ALIKE or left <= _BRIEF or facts.swapped(*rests)):
            score = self._close_reading(ours, theirs, question, likeness, changed=bool(changed))
        else:
            score = _scaled(likeness)
        # Answers that open with the same news may still go on to quite different things.
        if len((facts.stems(first[0]) & facts.stems(second[0])) - facts.stems(question)) > 1:
            score = max(score, _WRONG)
        if point is None or point < DIFFER:
            return score if point is None else min(score, point)
        # Agreement on the point makes up for a choice of other details, but not for a clash.
        if score <= CERTAIN or (score < DIFFER and likeness >= -1):
            return score
        return max(score, point if likeness > -3 else _UNSURE)

    def _likeness(self, a: str, b: str, question: str) -> float:
        """Near in meaning, near in words, and as near to the question as each other."""
        ours, theirs = facts.stems(a), facts.stems(b)
        overlap = len(ours & theirs) / math.sqrt(len(ours) * len(theirs) or 1)
        apart = self.distance(a, b) - 0.4 * overlap
        if question:
            near, far = sorted(self.distance(question, answer) for answer in (a, b))
            apart += 0.7 * (far - near - 0.08) if near < 0.7 else 0
            # Two good jokes or stories lie far from each other, and from the request too.
            free = _ASKS_FOR_WRITING.match(question) or _words([a, b]) > 2 * _PARAGRAPH
            if free and near > 0.55 and apart < 0.8:
                apart = min(apart, 0.2)
        return 10 * (0.11 - apart)

    def _terse(self, a: str, b: str, question: str) -> float | None:
        """One answer has a few words, which mean little without the question."""
        short, long = sorted([a, b], key=len)
        opening = " ".join(_opening(long))
        if facts.opens_with_value(opening, short):
            return _SAME
        contradiction = self._mutual(f"{question} {short}", f"{question} {opening}")
        if contradiction > 1.5:
            return CERTAIN if contradiction > 4.5 else _WRONG
        if facts.says_yes(short) is not None and len(short.split()) == 1:
            if facts.says_yes(long) is not None:
                return _SAME
            return _UNSURE if facts.stems(question) & facts.stems(opening) else None
        said = facts.stems(short) - facts.stems(question) or facts.stems(short)
        if said and said <= facts.stems(opening):
            return _SAME if facts.negated(short) == facts.negated(opening) else _UNSURE
        return None

    def _close_reading(
        self, a: list[str], b: list[str], question: str, likeness: float, *, changed: bool
    ) -> float:
        """Rewordings of a short answer lie as far apart as answers to related questions do.

        The tuned model tells those apart. It rejects any other choice of details, though, so its
        "no" only adds to the other evidence.
        """
        ours, theirs, most = " ".join(a), " ".join(b), max(_words(a), _words(b))
        reworded = same_odds(self._read(self._tuned, ours, theirs))
        score = _scaled(likeness)
        if reworded > AGREE and likeness > -5:
            score = max(score, reworded)
        elif most <= _SHORT and score > _UNSURE:
            score = max(likeness - (reworded < _NOT_REWORDED), _UNSURE)
        # Where few words differ, each of them may be the whole point, as in a filled-in form.
        if facts.swapped(ours, theirs) and not (reworded > AGREE and self._entails(ours, theirs)):
            score = min(score, _UNSURE)
        if score < DIFFER:
            plausible = reworded > (AGREE if most <= _BRIEF else _NOT_REWORDED)
            plausible &= likeness > (_UNRELATED if most <= _BRIEF else -3)
            if not (plausible or self._open_alike(a, b, question, likeness)):
                return score
            score = _UNSURE
        contradiction, entailed = self._compared(a, b)
        if most <= _BRIEF:
            wrong = contradiction > max(2, 2 + reworded / 2)
            return score if not wrong else CERTAIN if contradiction > 5 else _WRONG
        # Two stories, or two sets of examples, contradict each other and are both right.
        same_ground = entailed > 0.48 or reworded > _NOT_REWORDED
        least = 0.5 if changed else max(3, 3.1 + reworded / 2)
        clash = same_ground and (contradiction > least or self._clash(a, b) or self._clash(b, a))
        return _WRONG if clash else score

    def _open_alike(self, a: list[str], b: list[str], question: str, likeness: float) -> bool:
        """Signs that two short answers give the same reply, in words that have little in common."""
        ours, theirs = " ".join(a), " ".join(b)
        if question and min(self.distance(question, text) for text in (ours, theirs)) < 0.45:
            if any(facts.says_yes(text) is not None for text in (ours, theirs)):
                return True
            if max(_words(a), _words(b)) <= _BRIEF and facts.share_a_fact(ours, theirs, question):
                return True
        openings = [(f"{question} {ours}", b[0]), (f"{question} {theirs}", a[0])]
        return likeness > -5 and any(self._entails(*pair) for pair in openings)

    def _compared(self, a: list[str], b: list[str]) -> tuple[float, float]:
        """How surely each has a sentence that the other contradicts, and the share it entails."""
        worst, entailed = [], 0
        for ours, theirs in [(a, b), (b, a)]:
            odds = [-3.0]
            for claim in ours[:_MOST_SENTENCES]:
                nearest = sorted(theirs, key=partial(self.distance, claim))[:2]
                # The model sees contradictions between sentences that are unrelated.
                if self.distance(claim, nearest[0]) < 0.65:
                    premise = " ".join(sentence for sentence in theirs if sentence in nearest)
                    odds.append(self._contradiction(premise, claim))
                    entailed += self._entails(premise, claim)
            worst.append(max(odds))
        return sum(worst) / 2, entailed / len(a[:_MOST_SENTENCES] + b[:_MOST_SENTENCES])

    def _on_the_point(self, a: str, b: str, question: str, words: int) -> float | None:
        """Scores the fact that was asked for, whatever else each answer goes on to say."""
        for_a_value, long = bool(_ASKS_FOR_A_VALUE.search(question)), words > _PARAGRAPH
        pointed = for_a_value or _ASKS_FOR_A_FACT.search(question)
        if not question or _ASKS_FOR_WRITING.match(question) or (long and not pointed):
            return None
        if for_a_value and facts.other_numbers(_conclusion(a), _conclusion(b)):
            return _WRONG
        one, other = pair = self._replies(a, b, question, for_a_value=for_a_value)
        if one == other or self.distance(one, other) > 0.6:
            return None
        same_value = for_a_value and facts.same_first_value(one, other, question)
        if for_a_value and not same_value and facts.changed_values(pair, (a, b), question):
            return _WRONG
        renamed = facts.other_names(pair, (a, b), question)
        if pointed and renamed and facts.swapped(one, other):  # the models know few names
            return _WRONG
        if (reworded := same_odds(self._read(self._tuned, one, other))) > AGREE:
            return reworded if pointed else _UNSURE
        odds = (self._contradiction(one, other) + self._contradiction(other, one)) / 2
        # Long answers open with asides, on which two draws often disagree.
        plain = renamed or len({*map(facts.negated, pair)}) > 1
        if not same_value and odds > (1 if pointed and not long else 2.5 if plain else 4.5):
            return _WRONG
        direct = max(self.distance(question, sentence) for sentence in pair) < 0.35
        shared = odds < -2 and not renamed and (direct or facts.share_a_fact(one, other, question))
        return _UNSURE if pointed and (same_value or shared) else None

    def _replies(self, a: str, b: str, question: str, *, for_a_value: bool) -> tuple[str, str]:
        """The sentence of each that answers: early, near the question and near the other."""
        ours, theirs = (
            {
                sentence: self.distance(question, sentence)
                + 0.05 * place
                + 0.5 * sentence.endswith((":", "?"))
                - 0.2 * bool(for_a_value and facts.new_values(sentence, question))
                for place, sentence in enumerate(facts.sentences(text)[:_OPENING])
            }
            for text in (a, b)
        )
        pairs = product(ours, theirs)
        return min(pairs, key=lambda p: ours[p[0]] + theirs[p[1]] + self.distance(*p) / 2)

    def _clash(self, a: list[str], b: list[str]) -> bool:
        """Whether a sentence and its counterpart contradict each other, which a passage dilutes."""
        pairs = ((s, min(b, key=partial(self.distance, s))) for s in a[:_MOST_SENTENCES])
        return any(
            self.distance(one, other) < 0.35
            and (odds := self._contradiction(one, other)) > -0.5
            and self._contradiction(other, one) > max(-0.5, 2 - odds)
            for one, other in pairs
        )

    def _mutual(self, a: str, b: str) -> float:
        return min(self._contradiction(a, b), self._contradiction(b, a))

    def _contradiction(self, premise: str, claim: str) -> float:
        """In log odds."""
        return same_odds(self._read(self._untuned, premise, claim)[[1, 0, 2]])

    def _entails(self, premise: str, claim: str) -> bool:
        return same_odds(self._read(self._untuned, premise, claim)) > 0

    def _whole(self, text: str) -> Vector:
        """The embedder reads only so far, and two draws often differ most in how they begin."""
        words = text.split()[: _PASSAGE * _MOST_PASSAGES] or [""]
        passages = [" ".join(words[i : i + _PASSAGE]) for i in range(0, len(words), _PASSAGE)]
        return unit(sum((len(passage) + 1) * self.embed(passage) for passage in passages))


def _clipped(text: str) -> str:
    return text if len(text) <= 2 * _END else f"{text[:_END]}\n{text[-_END:]}"


def _scaled(likeness: float) -> float:
    return CERTAIN if likeness <= _UNRELATED else max(2 * likeness + 1, _WRONG)


def _read(model: Deberta, a: str, b: str) -> Vector:
    return model.logits(model.tokens(a)[:READ_TOKENS], model.tokens(b)[:READ_TOKENS])


def _words(sentences: list[str]) -> int:
    return sum(len(sentence.split()) for sentence in sentences)


def _opening(text: str) -> list[str]:
    first = facts.sentences(text)[:5]
    return [sentence for i, sentence in enumerate(first) if _words(first[:i]) < _BRIEF]


def _conclusion(text: str) -> str:
    last = facts.sentences(text)[-3:]
    return next((" ".join(last[i:]) for i, s in enumerate(last) if _CONCLUSION.match(s)), "")
