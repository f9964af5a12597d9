"""`review`: a person labels sampled matches and near misses."""

import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click

from semcache_core.display import Displayed, printable
from semcache_core.operations import Operations
from semcache_core.records import Sample, SampleKind
from semcache_core.stats.rates import Rate, rate
from semcache_core.tools.pairs import read_pairs
from semcache_core.types import SetupError

Choice = Literal["same", "different", "skip", "quit"]
_KEYS: dict[str, Choice] = {"y": "same", "n": "different", "s": "skip", "q": "quit"}


@dataclass(frozen=True, repr=False)
class Review(Displayed):
    labels: str
    labelled: int
    false_hits: Rate | None  # of the matches reviewed
    false_misses: Rate | None  # of the near misses reviewed


def ask_in_terminal(sample: Sample) -> Choice:
    heading = "Served as a hit" if sample.kind == "match" else f"Missed: {sample.reason}"
    click.secho(f"\n{heading} (distance {sample.distance:.2f})", bold=True, err=True)
    click.echo(f"  stored  {printable(sample.a)}\n  asked   {printable(sample.b)}", err=True)
    try:
        key = click.prompt(
            "One answer for both? yes, no, skip, quit",
            type=click.Choice(list(_KEYS), case_sensitive=False),
            err=True,
        )
    except click.Abort:
        return "quit"
    return _KEYS[key]


def review(
    cache: Operations,
    labels: str | os.PathLike[str] = "labels.jsonl",
    *,
    limit: int = 20,
    ask: Callable[[Sample], Choice] = ask_in_terminal,
) -> Review:
    """Go through up to `limit` matches, then as many near misses, adding to a file for `calibrate`.

    A pair that is labelled different is never served, and each label teaches an error budget.
    """
    path = Path(labels)
    if path.suffix.lower() != ".jsonl":
        raise SetupError(f"Labels are written as JSON Lines: name the file {path.stem}.jsonl.")
    earlier = path.read_bytes() if path.exists() else b""
    done = {(pair.a, pair.b) for pair in read_pairs(path)} if earlier.strip() else set()
    kinds: tuple[SampleKind, ...] = ("match", "near miss")
    # In the order of their digests, which is a random one.
    waiting = [sorted(cache.samples(kind), key=lambda sample: sample.match) for kind in kinds]
    fresh = [
        [s for s in samples if (s.a.strip(), s.b.strip()) not in done][:limit]
        for samples in waiting
    ]
    counts: Counter[tuple[str, str]] = Counter()
    opening = "\n" if earlier and not earlier.endswith(b"\n") else ""
    for sample in (sample for samples in fresh for sample in samples):
        if (choice := ask(sample)) == "quit":
            break
        if choice == "skip":
            continue
        counts[sample.kind, choice] += 1
        label = {"a": sample.a, "b": sample.b, "same": choice == "same", "intent": sample.intent}
        with path.open("a", encoding="utf-8") as file:
            file.write(opening + json.dumps(label, ensure_ascii=False) + "\n")
        opening = ""
        cache.rule_on(sample.match, sample.observation, same=choice == "same")
    totals = {kind: counts[kind, "same"] + counts[kind, "different"] for kind in kinds}
    return Review(
        str(path),
        counts.total(),
        rate(counts["match", "different"], totals["match"]),
        rate(counts["near miss", "same"], totals["near miss"]),
    )
