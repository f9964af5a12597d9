"""`calibrate`: from labelled pairs to a policy, with a check on pairs that it was not picked on."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from semcache_core.display import Displayed, Report, Section, tracked
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.models.defaults import default_embedder, default_verifier
from semcache_core.matching.models.files import named_folder
from semcache_core.matching.verifiers import Verifier
from semcache_core.policy import save_policy
from semcache_core.policy.options import Policy
from semcache_core.stats.costs import ASSUMED, Costs, Payoff, payoff
from semcache_core.stats.rates import Rate, shown
from semcache_core.stats.report import PlotData, curves, matching, savings, worst
from semcache_core.tools.pairs import NEVER, Pair, confidence_of, distance_of, is_exact, read_pairs
from semcache_core.tools.sweep import DEFAULT, Measured, Scores, Trial
from semcache_core.types import SetupError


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
    evidence: PlotData

    def layout(self) -> Report:
        return _layout(self)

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
    trials = {name: Trial(pairs, score, max_traps) for name, score in scores.items()}
    # One that keeps to the cap beats any that does not.
    name = max(trials, key=lambda n: trials[n].merit())
    at_default = trials["default"].measure(served=scores["default"].served(DEFAULT))
    best, costs = trials[name], costs or ASSUMED
    overall, traffic = best.measure(), best.as_traffic()
    return Calibration(
        **vars(overall),
        paraphrases_served=overall.paraphrases.value if overall.paraphrases else None,
        traps_served=overall.traps.value if overall.traps else None,
        max_traps=max_traps,
        enough_pairs=bool(overall.traps and overall.traps.high <= max_traps),
        embedder=name,
        far=best.general.far,
        confidence=best.general.confidence,
        at_default=at_default,
        by_embedder={other: trial.measure() for other, trial in trials.items()},
        by_intent=best.by_intent(),
        by_language=best.by_language(),
        policy=best.policy(candidates[name].name),
        costs=costs,
        false_hit_rate=traffic.false_hit_rate,
        payoff=payoff(costs, traffic),
        evidence=best.evidence(),
    )


def _score(
    pairs: list[Pair], embedders: Mapping[str, Embedder], verifier: Verifier, progress: bool
) -> dict[str, Scores]:
    rows = []
    for pair in tracked(pairs, "Scoring pairs", progress):
        apart = [distance_of(pair, embedder) for embedder in embedders.values()]
        rows.append([*apart, confidence_of(pair, verifier) if apart[0] < NEVER else 0])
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


def _layout(result: Calibration) -> Report:
    def table(name: str, groups: Mapping[str, Measured], least: int = 1) -> Section:
        rows = [
            (key, f"{m.pairs:,}", shown(m.paraphrases), shown(m.traps), m.verdict)
            for key, m in groups.items()
        ]
        head = (name, "pairs", "paraphrases served", "traps served", "verdict")
        return Section(f"By {name}", head=head, rows=rows if len(rows) >= least else [])

    usual = result.at_default
    own = ", ".join(intent.name for intent in result.policy.intents if not intent.built_in)
    rows = [
        ("pairs", f"{result.pairs:,}"),
        ("cap on traps", f"{result.max_traps:.1%}"),
        (
            "chosen",
            f"far {result.far:g}, confidence {result.confidence:g}, {result.embedder} embedder",
        ),
        ("paraphrases served", shown(result.paraphrases)),
        ("traps served", shown(result.traps)),
        *([("unrelated served", shown(result.unrelated))] if result.unrelated else []),
        *([("intents with their own setting", own)] if own else []),
        (
            "the default setting",
            f"paraphrases {shown(usual.paraphrases)}, traps {shown(usual.traps)}",
        ),
    ]
    names = ("false hits: traps served", "false misses: paraphrases missed")
    evidence = result.evidence
    by_confidence = curves(
        "The same, by the verifier's bar",
        "confidence",
        evidence.by_confidence,
        result.confidence,
        names,
    )
    method = " Each pair was judged by a setting that was picked without it; intervals are 95%."
    method += " Real traffic has more near neighbours than pairs do, so confirm with `replay`."
    return Report(
        "Calibration",
        [
            Section(text=result.verdict + method, rows=rows),
            table("language", result.by_language),
            table("intent", result.by_intent),
            table("embedder", result.by_embedder, least=2),
            matching(evidence, names, "On all pairs, with one setting varied.", by_confidence),
            replace(
                savings(
                    result.costs,
                    result.payoff,
                    result.false_hit_rate,
                    "If traffic were like these pairs. ",
                ),
                page_only=True,
            ),
            worst(evidence),
        ],
    )
