"""Watches each answer for signs that it has changed, or that it says nothing."""

import math

from pydantic import BaseModel

from semcache_core.error_budget.rule import WRONG_IF_CHANGED

ALARM, _MOST_DOUBT = 6, 12
_NEW_IF_CHANGED = 0.5
_NEW, _YOUNG = 3, 10  # times given
_USUAL_SPREAD, _GENERIC_SPREAD, _PRIOR_QUESTIONS = 0.5, 0.64, 2


class Group(BaseModel):
    """Answers that say the same."""

    given: int = 0  # times, by the model
    spread: float = _USUAL_SPREAD  # the mean distance between the questions that got it
    doubt: float = 0
    alarmed: bool = False

    @property
    def new(self) -> bool:
        return self.given < _NEW

    @property
    def generic(self) -> bool:
        """Given to questions that have little in common, as "please contact support" is."""
        return self.spread > _GENERIC_SPREAD

    def was_given(self, apart: float | None) -> None:
        self.given += 1
        if apart is not None:
            self.spread += (apart - self.spread) / min(self.given + _PRIOR_QUESTIONS - 1, 50)

    def took_over_from(self, offered: "Group | None") -> None:
        """A young answer in the place of a changed one may be right for only a part of it."""
        if offered and offered.doubt >= ALARM and self.given < _YOUNG:
            self.doubt, self.alarmed = max(self.doubt, offered.doubt), True

    def was_offered(self, predicted: float, *, wrong: bool, new: bool, usually_new: float) -> bool:
        """Add a label to a CUSUM test for a change. Returns whether that sets off the alarm.

        A wrong answer says more the less it was expected, and most if the right one is new.
        """
        if_changed = max(predicted, WRONG_IF_CHANGED)
        ratio = if_changed / predicted if wrong else (1 - if_changed) / (1 - predicted)
        if wrong and new:
            ratio *= max(_NEW_IF_CHANGED / usually_new, 1)
        self.doubt = min(max(self.doubt + math.log(ratio), 0), _MOST_DOUBT)
        first = self.doubt >= ALARM and not self.alarmed
        self.alarmed |= first
        return first
