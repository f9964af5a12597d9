"""What is known of a match before it is served, in numbers alone."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

NEIGHBOURS = 16
_WIDEST_MARGIN, _VOTING_DISTANCE = 0.3, 0.05


class Observation(BaseModel, frozen=True):
    learner: str  # the key of the rule that it teaches
    signals: tuple[float, ...]
    group: str  # of the answer on offer
    eligible: bool  # whether only its risk could keep it from being served
    wrong: bool | None = None  # None until a fresh answer or a person says
    fresh_group: str | None = None
    apart: float | None = None  # how far it is from other questions that got the fresh answer


def margin(distances: Sequence[float], agree: Sequence[bool], offered: int) -> float:
    """How much further the nearest different answer is."""
    # With fewer neighbours than were asked for, there are no more to be found.
    beyond = distances[-1] + (0.03 if len(distances) == NEIGHBOURS else _WIDEST_MARGIN)
    rival = next((d for d, same in zip(distances, agree, strict=True) if not same), beyond)
    return min(rival - distances[offered], _WIDEST_MARGIN)


def signals_of(
    distances: Sequence[float], agree: Sequence[bool], offered: int, confidence: float
) -> tuple[float, ...]:
    """Of neighbours, nearest first, with whether each agrees with the one on offer.

    All are scaled to vary by about 1, since the fit holds their weights back alike.
    """
    votes = np.exp((distances[0] - np.array(distances)) / _VOTING_DISTANCE)
    backing, sure = votes @ agree, min(max(confidence, 0.01), 0.99)
    values = (
        1,
        5 * distances[offered],
        10 * margin(distances, agree, offered),
        sum(agree[:3]) / 3,
        sum(agree[:10]) / 10,
        np.log(backing / (votes.sum() - backing + 0.02)) / 3,
        np.log(sure / (1 - sure)) / 3,
    )
    return tuple(round(float(value), 3) for value in values)
