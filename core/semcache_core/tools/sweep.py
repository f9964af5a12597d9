"""Finds the setting that serves the most paraphrases within a cap on traps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semcache_core.matching.models.defaults import FAR
from semcache_core.policy.options import Policy

Mask = NDArray[np.bool_]
CONFIDENCES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.92, 0.94, 0.96, 0.97, 0.98, 0.99)


class Setting(NamedTuple):
    far: float
    confidence: float


DEFAULT = Setting(FAR, Policy().confidence)
EXACT_ONLY = Setting(0.0, 1.0)


@dataclass(frozen=True)
class Scores:
    """One element for each pair."""

    distance: NDArray[np.float64]
    confidence: NDArray[np.float64]
    exact: Mask
    same: Mask
    trap: Mask
    fars: tuple[float, ...]

    def served(self, setting: Setting) -> Mask:
        return self.exact | (
            (self.distance <= setting.far) & (self.confidence >= setting.confidence)
        )

    def supports(self, cap: float, among: Mask) -> bool:
        """Whether these traps are enough for a choice to be expected to hold on new ones."""
        return bool(cap * (np.sum(self.trap & among) + 1) >= 1)

    def choose(self, cap: float, among: Mask) -> Setting:
        traps, paraphrases = self.trap & among, self.same & among
        # Room for one trap more than was seen, or the choice would fit the luck of this sample.
        allowed = max(0, int(cap * (traps.sum() + 1)) - 1)
        if not (paraphrases.any() and traps.any()):
            return DEFAULT if np.sum(self.served(DEFAULT) & traps) <= allowed else EXACT_ONLY
        least = 0 if self.supports(cap, among) else DEFAULT.confidence  # no loosening on a guess
        best, most = EXACT_ONLY, np.sum(self.exact & paraphrases)
        # Strictest first, so that a tie goes to the safer setting.
        for confidence in (c for c in reversed(CONFIDENCES) if c >= least):
            # A lower bar than the default is a risk that a pair or two do not pay for.
            margin = 0.01 * paraphrases.sum() if confidence < DEFAULT.confidence else 0
            for setting in (Setting(far, confidence) for far in self.fars):
                served = self.served(setting)
                if (
                    np.sum(served & traps) <= allowed
                    and np.sum(served & paraphrases) > most + margin
                ):
                    best, most = setting, np.sum(served & paraphrases)
        return best
