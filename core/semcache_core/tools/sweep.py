"""Finds and cross-validates the setting that serves the most paraphrases within a cap on traps."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semcache_core.matching.models.defaults import FAR
from semcache_core.matching.wording import canonical
from semcache_core.policy.options import DEFAULT_INTENT, Intent, Policy
from semcache_core.stats.rates import Rate, rate
from semcache_core.stats.report import WORST, Match, PlotData, Point, spread
from semcache_core.stats.stats import Figures, figures_of
from semcache_core.tools.pairs import NEVER, Pair
from semcache_core.types import Z95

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
        # Cut down first, or each intent would cost as much as the whole file.
        own = {name: column[among] for name, column in vars(self).items() if name != "fars"}
        return replace(self, **own)._best(cap, self.supports(cap, among))

    def _best(self, cap: float, supported: bool) -> Setting:
        traps, paraphrases = self.trap, self.same
        # Room for one trap more than was seen, or the choice would fit the luck of this sample.
        allowed = max(0, int(cap * (traps.sum() + 1)) - 1)
        if not (paraphrases.any() and traps.any()):
            return DEFAULT if np.sum(self.served(DEFAULT) & traps) <= allowed else EXACT_ONLY
        least = 0 if supported else DEFAULT.confidence  # no loosening on a guess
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


_FOLDS, _LEAST_PARAPHRASES, _EXAMPLES = 5, 30, 50
_USEFUL = 0.3  # of paraphrases


@dataclass(frozen=True)
class Measured:
    """Cross-validated: each pair is judged by a setting that was picked without it."""

    pairs: int
    paraphrases: Rate | None
    traps: Rate | None
    unrelated: Rate | None
    verdict: str


class Trial:
    """One embedder's scores, under one cap."""

    def __init__(self, pairs: list[Pair], scores: Scores, cap: float) -> None:
        self._pairs, self._scores, self._cap = pairs, scores, cap
        self._all = np.ones(len(pairs), bool)
        self._intents, self._languages = self._groups("intent"), self._groups("language")
        # By first question, so that a paraphrase and its trap are never on two sides.
        folds = np.array(
            [zlib.crc32(canonical(p.a[:500]).encode(errors="replace")) % _FOLDS for p in pairs]
        )
        self.general, self._own = self._choose(self._all)
        self._served = np.zeros(len(pairs), bool)
        for fold in range(_FOLDS):
            self._served[folds == fold] = self._apply(*self._choose(folds != fold))[folds == fold]

    def merit(self) -> tuple[bool, int]:
        traps = self._served[self._scores.trap]
        return bool(traps.sum() <= self._cap * len(traps)), int(
            np.sum(self._served & self._scores.same)
        )

    def measure(self, among: Mask | None = None, served: Mask | None = None) -> Measured:
        among = self._all if among is None else among
        served = self._served if served is None else served
        same, trap = self._scores.same, self._scores.trap
        paraphrases, traps, unrelated = (
            rate(int(np.sum(served & among & kind)), int(np.sum(among & kind)))
            for kind in (same, trap, ~same & ~trap)
        )
        verdict = _verdict(paraphrases, traps, self._cap)
        near = self._scores.distance[among & trap] <= max(self._scores.fars)
        if paraphrases and traps and near.mean() < 0.5:
            verdict += " Most traps are further off than the paraphrases, so they test little."
        return Measured(int(among.sum()), paraphrases, traps, unrelated, verdict)

    def policy(self, embedder: str) -> Policy:
        intents = [
            Intent(name, self._examples(name), far=own.far, confidence=own.confidence)
            for name, own in self._own.items()
        ]
        return Policy(
            intents=[*intents, Intent(DEFAULT_INTENT)], **self.general._asdict(), embedder=embedder
        )

    def by_intent(self) -> dict[str, Measured]:
        return {intent: self.measure(mask) for intent, mask in self._intents.items()}

    def by_language(self) -> dict[str, Measured]:
        return {name: self._for_language(name, mask) for name, mask in self._languages.items()}

    def as_traffic(self) -> Figures:
        hits, wrong = int(self._served.sum()), int(np.sum(self._served & ~self._scores.same))
        misses = len(self._pairs) - hits
        return figures_of({"semantic": hits, "miss": misses, "wrong": wrong, "right": hits - wrong})

    def _choose(self, among: Mask) -> tuple[Setting, dict[str, Setting]]:
        scores, own, rest = self._scores, {}, among.copy()
        for intent, mask in self._intents.items():
            enough = np.sum(scores.same & mask & among) >= _LEAST_PARAPHRASES
            if intent != DEFAULT_INTENT and enough and scores.supports(self._cap, mask & among):
                own[intent] = scores.choose(self._cap, mask & among)
                rest &= ~mask
        return scores.choose(self._cap, rest if scores.supports(self._cap, rest) else among), own

    def _apply(self, general: Setting, own: Mapping[str, Setting]) -> Mask:
        served = self._scores.served(general)
        for intent, setting in own.items():
            served = np.where(self._intents[intent], self._scores.served(setting), served)
        return served

    def _groups(self, field: str) -> dict[str, Mask]:
        values = np.array([getattr(pair, field) or "" for pair in self._pairs])
        return {str(value): values == value for value in np.unique(values) if value}

    def _examples(self, intent: str) -> list[str]:
        usable = zip(self._pairs, self._scores.distance < NEVER, strict=True)
        questions = sorted({pair.a for pair, fit in usable if fit and pair.intent == intent})
        return questions[:: len(questions) // _EXAMPLES + 1]

    def _for_language(self, language: str, among: Mask) -> Measured:
        measured = self.measure(among)
        if language.lower().replace("_", "-").partition("-")[0] in ("en", "eng", "english"):
            return measured
        caveat = (
            " The default models and guards read English, and the default policy keeps other "
            "languages to exact hits."
        )
        return replace(measured, verdict=measured.verdict + caveat)

    def evidence(self) -> PlotData:
        scores, chosen = self._scores, self.general
        served = self._apply(chosen, self._own)

        def point(x: float, setting: Setting) -> Point:
            hits = scores.served(setting)
            return Point(x, _share(hits[scores.trap]), _share(~hits[scores.same]))

        wrong = sorted(np.flatnonzero(served & ~scores.same), key=lambda i: -scores.confidence[i])
        closest = sorted(
            np.flatnonzero(~served & scores.trap & (scores.confidence > 0.2)),
            key=lambda i: -scores.confidence[i],
        )
        return PlotData(
            by_distance=[
                point(far, chosen._replace(far=far)) for far in sorted({0.0, *scores.fars})
            ],
            by_confidence=[point(c, chosen._replace(confidence=c)) for c in CONFIDENCES],
            far=chosen.far,
            distances={
                "paraphrases": spread(scores.distance[scores.same]),
                "traps": spread(scores.distance[scores.trap]),
            },
            refused=spread(scores.distance[~served & (scores.distance <= chosen.far)]),
            worst=[
                Match(
                    self._pairs[i].a,
                    self._pairs[i].b,
                    float(scores.distance[i]),
                    "served, and wrong" if served[i] else "a trap, nearly served",
                )
                for i in [*wrong, *closest][:WORST]
                if scores.distance[i] < NEVER
            ],
        )


def _share(mask: Mask) -> float | None:
    return float(mask.mean()) if len(mask) else None


def _verdict(paraphrases: Rate | None, traps: Rate | None, cap: float) -> str:
    if not (paraphrases and traps):
        return "Too few pairs: to choose a setting, both paraphrases and traps are needed."
    little = (
        f" It serves few paraphrases ({paraphrases.value:.0%}), so there is little to gain."
        * (paraphrases.value < _USEFUL)
    )
    if traps.high <= cap:
        return "The cap holds." + little
    if traps.low > cap:
        return "The cap does not hold." + little
    seen = "Over the cap here, though not surely" if traps.value > cap else "Within the cap here"
    least = math.ceil(Z95**2 * (1 - cap) / cap) if cap else 0
    needed = f"; that takes at least {least:,} traps, none served" if traps.of < least else ""
    return f"{seen}. There are too few pairs to show that it holds{needed}.{little}"
