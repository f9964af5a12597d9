"""`calibrate`: from labelled pairs to a policy, with a check on pairs that it was not picked on."""

import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from semcache_core.errors import SetupError
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.verifiers import Verifier
from semcache_core.matching.wording import canonical
from semcache_core.measurement.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.measurement.live import WORST
from semcache_core.measurement.rates import Rate, rate
from semcache_core.measurement.stats import figures_of
from semcache_core.models.defaults import default_embedder, default_verifier
from semcache_core.models.files import named_folder
from semcache_core.offline.evidence import Evidence, Match, Point, spread
from semcache_core.offline.pairs import (
    NEVER,
    Pair,
    confidence_of,
    distance_of,
    is_exact,
    read_pairs,
)
from semcache_core.offline.sweep import CONFIDENCES, DEFAULT, Mask, Scores, Setting
from semcache_core.policy.files import save_policy
from semcache_core.policy.options import DEFAULT_INTENT, Intent, Policy
from semcache_core.reports.display import Displayed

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


@dataclass(frozen=True, repr=False)
class Calibration(Displayed, Measured):
    paraphrases_served: float | None  # None if the file has none
    traps_served: float | None
    max_traps: float
    enough_pairs: bool  # to show, at 95%, that the cap holds
    embedder: str
    far: float
    confidence: float
    at_default: Measured
    by_embedder: dict[str, Measured]
    by_intent: dict[str, Measured]
    by_language: dict[str, Measured]
    policy: Policy
    costs: Costs
    # These two hold only if traffic were like these pairs.
    false_hit_rate: Rate | None
    payoff: Payoff
    evidence: Evidence

    def save_policy(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `SemanticCache(policy=path)`."""
        save_policy(self.policy, Path(path))


def calibrate(
    file: str | os.PathLike[str],
    *,
    max_traps: float = 0.01,
    columns: Sequence[str] | None = None,
    language: str | None = None,
    embedders: Mapping[str, Any] | None = None,
    verifier: Callable[[str, str], object] | None = None,
    costs: Costs | None = None,
    progress: bool = True,
) -> Calibration:
    """Pick the setting that serves the most paraphrases and at most `max_traps` of the traps.

    `embedders` are compared with the default one, and the best is chosen.
    """
    if not 0 <= max_traps <= 0.5:
        raise SetupError(f"max_traps is a share from 0 to 0.5: for 1%, give 0.01, not {max_traps}.")
    pairs = sorted(read_pairs(Path(file), columns, language), key=repr)
    default = default_embedder(named_folder())
    checker = Verifier.of(verifier) if verifier else default_verifier(named_folder())
    if not (default and checker):
        raise SetupError("The default models cannot be loaded. Run `semcache doctor`.")
    candidates = {"default": default} | {
        name: own if isinstance(own, Embedder) else Embedder(own)
        for name, own in (embedders or {}).items()
    }
    scores = _score(pairs, candidates, checker, progress)
    trials = {name: _Trial(pairs, score, max_traps) for name, score in scores.items()}
    # One that keeps to the cap beats any that does not.
    name = max(trials, key=lambda n: trials[n].merit())
    at_default = trials["default"].measure(served=scores["default"].served(DEFAULT))
    compared = {n: trial.measure() for n, trial in trials.items()}
    return trials[name].result(name, candidates[name].name, at_default, compared, costs or ASSUMED)


def _score(
    pairs: list[Pair], embedders: Mapping[str, Embedder], verifier: Verifier, progress: bool
) -> dict[str, Scores]:
    rows = []
    for pair in tqdm(pairs, "Scoring pairs", disable=None if progress else True, leave=False):
        distances = [distance_of(pair, embedder) for embedder in embedders.values()]
        rows.append([*distances, confidence_of(pair, verifier) if distances[0] < NEVER else 0])
    *columns, confidence = np.array(rows).T
    exact = np.array(list(map(is_exact, pairs)))
    same, trap = (np.array([pair.label == label for pair in pairs]) for label in ("same", "trap"))
    scores = {}
    for name, distances in zip(embedders, columns, strict=True):
        # Each embedder has its own scale, so the limits to try come from its paraphrases,
        # short of the furthest: traffic has far more entries within such a reach than pairs show.
        limits = np.quantile(
            np.minimum(distances[same] if same.any() else distances, 2), np.linspace(0.06, 0.98, 24)
        )
        fars = tuple(sorted({math.ceil(limit * 100) / 100 for limit in limits}))
        scores[name] = Scores(distances, confidence, exact, same, trap, fars)
    return scores


class _Trial:
    """One embedder's scores, under one cap."""

    def __init__(self, pairs: list[Pair], scores: Scores, cap: float) -> None:
        self._pairs, self._scores, self._cap = pairs, scores, cap
        self._all = np.ones(len(pairs), bool)
        self._intents, self._languages = self._groups("intent"), self._groups("language")
        # By first question, so that a paraphrase and its trap are never on two sides.
        folds = np.array(
            [zlib.crc32(canonical(p.a[:500]).encode(errors="replace")) % _FOLDS for p in pairs]
        )
        self._served = np.zeros(len(pairs), bool)
        for fold in range(_FOLDS):
            self._served[folds == fold] = self._apply(*self._choose(folds != fold))[folds == fold]

    def merit(self) -> tuple[bool, int]:
        traps = self._served[self._scores.trap]
        return bool(traps.sum() <= self._cap * len(traps)), int(
            np.sum(self._served & self._scores.same)
        )

    def measure(self, among: Mask | None = None, served: Mask | None = None) -> Measured:
        among, served = (
            self._all if among is None else among,
            self._served if served is None else served,
        )
        same, trap = self._scores.same, self._scores.trap
        paraphrases, traps, unrelated = (
            rate(int(np.sum(served & among & kind)), int(np.sum(among & kind)))
            for kind in (same, trap, ~same & ~trap)
        )
        return Measured(
            int(among.sum()), paraphrases, traps, unrelated, _verdict(paraphrases, traps, self._cap)
        )

    def result(
        self,
        name: str,
        identity: str,
        at_default: Measured,
        compared: dict[str, Measured],
        costs: Costs,
    ) -> Calibration:
        general, own = self._choose(self._all)
        overall = self.measure()
        intents = [
            Intent(intent, self._examples(intent), far=s.far, confidence=s.confidence)
            for intent, s in own.items()
        ]
        hits, wrong = int(self._served.sum()), int(np.sum(self._served & ~self._scores.same))
        as_traffic = {
            "semantic": hits,
            "miss": len(self._pairs) - hits,
            "wrong": wrong,
            "right": hits - wrong,
        }
        return Calibration(
            **vars(overall),
            paraphrases_served=overall.paraphrases.value if overall.paraphrases else None,
            traps_served=overall.traps.value if overall.traps else None,
            max_traps=self._cap,
            enough_pairs=bool(overall.traps and overall.traps.high <= self._cap),
            embedder=name,
            far=general.far,
            confidence=general.confidence,
            at_default=at_default,
            by_embedder=compared,
            by_intent={intent: self.measure(mask) for intent, mask in self._intents.items()},
            by_language={
                lang: self._for_language(lang, mask) for lang, mask in self._languages.items()
            },
            policy=Policy(
                intents=[*intents, Intent(DEFAULT_INTENT)],
                far=general.far,
                confidence=general.confidence,
                embedder=identity,
            ),
            costs=costs,
            false_hit_rate=rate(wrong, hits),
            payoff=payoff(costs, figures_of(as_traffic)),
            evidence=self._evidence(general, self._apply(general, own)),
        )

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
        if language.replace("_", "-").partition("-")[0] in ("en", "eng", "english"):
            return measured
        caveat = (
            " The default models and guards read English, and the default policy keeps other "
            "languages to exact hits."
        )
        return replace(measured, verdict=measured.verdict + caveat)

    def _evidence(self, chosen: Setting, served: Mask) -> Evidence:
        scores = self._scores

        def point(x: float, setting: Setting) -> Point:
            hits = scores.served(setting)
            return Point(x, _share(hits[scores.trap]), _share(~hits[scores.same]))

        wrong = sorted(np.flatnonzero(served & ~scores.same), key=lambda i: -scores.confidence[i])
        closest = sorted(
            np.flatnonzero(~served & scores.trap & (scores.confidence > 0.2)),
            key=lambda i: -scores.confidence[i],
        )
        return Evidence(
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
    needed = (
        f"; that takes at least {math.ceil(1.96**2 * (1 - cap) / cap):,} traps, none served"
        if cap
        else ""
    )
    seen = "Over the cap here, though not surely" if traps.value > cap else "Within the cap here"
    return f"{seen}. There are too few pairs to show that it holds{needed}.{little}"
