"""Counts a call's tokens, prices what a hit saved, and says whether the cache pays."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import tiktoken
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass
from tiktoken.registry import ENCODINGS

from semcache_core.options import Price
from semcache_core.stats.rates import Rate, rate
from semcache_core.stats.stats import Figures, Saving
from semcache_core.types import Request, Usage

_URL = "https://openaipublic.blob.core.windows.net/encodings/{}.tiktoken"
_HASHES = {
    "o200k_base": "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d",
    "cl100k_base": "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7",
}
_CHARACTERS_PER_TOKEN = 4
_MOST_COUNTED = 100_000  # characters; more would hold up the response
_Cost = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class Costs:
    """In any one currency."""

    generation: _Cost
    wrong_answer: _Cost
    lookup: _Cost = 0.0
    audit_rate: Annotated[float, Field(ge=0, le=1)] = 0.02


# Where none are given: in units of one model call.
ASSUMED = Costs(generation=1, wrong_answer=10)


@dataclass(frozen=True)
class Payoff:
    """For one request."""

    saving_if_never_wrong: float  # after lookups and audits
    loss_if_always_wrong: float
    net_saving: float | None  # None until wrong hits have been measured
    break_even: float | None  # the false-hit rate at which nothing is saved
    verdict: Literal["pays", "does not pay", "too little data"]


def payoff(costs: Costs, figures: Figures) -> Payoff:
    """A request costs c_lookup + h·q·C_wrong + (1 - h)·c_miss, plus audits.

    The matches that shadow mode withheld count as the hits that they would be.
    """
    wrong, matched = figures.false_hit_rate, figures.match_rate or 0.0
    if wrong is None and figures.semantic_share == 0:
        wrong = Rate(0, 0, 0, 0, 0)  # an exact hit is no wrong match
    per_hit = costs.generation * (1 - costs.audit_rate * (figures.semantic_share or 0))

    def net(hits: float, wrong_share: float) -> float:
        return hits * (per_hit - wrong_share * costs.wrong_answer) - costs.lookup

    hits = rate(matched * figures.requests, figures.requests) or Rate(0, 0, 1, 0, 0)
    errors = (wrong.low, wrong.high) if wrong else (0.0, 1.0)
    bounds = [net(h, q) for h in (hits.low, hits.high) for q in errors]
    gain, loss = net(matched, 0), matched * costs.wrong_answer
    return Payoff(
        gain,
        loss,
        net(matched, wrong.value) if wrong else None,
        min(1.0, max(0.0, gain / loss)) if loss else None,
        "pays" if min(bounds) > 0 else "does not pay" if max(bounds) < 0 else "too little data",
    )


def saved_by_hit(usage: Usage, price: Price | None) -> Saving:
    tokens = usage.input + usage.output
    cost = (usage.input * price.input + usage.output * price.output) / 1e6 if price else None
    return Saving(tokens, cost, {usage.counted_by: tokens})


def saved_by_prefix(usage: Usage, price: Price | None) -> Saving:
    """Net of what writing the prefix cost, so it can be negative."""
    cost = None
    if price and price.cached_input is not None and (usage.cached or usage.cache_write):
        premium = 0 if price.cache_write is None else price.cache_write - price.input
        cost = (
            usage.cached * (price.input - price.cached_input) - usage.cache_write * premium
        ) / 1e6
    return Saving(usage.cached, cost, {usage.counted_by: usage.cached})


def load_vocabularies() -> None:
    """Load those that tiktoken has on disk. For any other it would download, with no timeout."""
    default = Path(tempfile.gettempdir()) / "data-gym-cache"
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", os.environ.get("DATA_GYM_CACHE_DIR", default))
    if folder:
        _load_from(Path(folder))


def count_tokens(request: Request, answers: Sequence[str]) -> Usage:
    """For a call whose provider gave no count."""
    texts = ["\n".join(request.texts()), "\n".join(answers)]
    try:
        encoding = ENCODINGS.get(tiktoken.encoding_name_for_model(request.model or ""))
    except KeyError:
        encoding = None
    if encoding and sum(map(len, texts)) <= _MOST_COUNTED:
        read, written = (len(encoding.encode_ordinary(text)) for text in texts)
        return Usage(read, written, counted_by="tiktoken")
    read, written = (-(-len(text) // _CHARACTERS_PER_TOKEN) for text in texts)
    return Usage(read, written, counted_by="estimate")


@cache
def _load_from(folder: Path) -> None:
    for name, expected in _HASHES.items():
        path = folder / hashlib.sha1(_URL.format(name).encode(), usedforsecurity=False).hexdigest()
        if os.access(path, os.R_OK) and hashlib.sha256(path.read_bytes()).hexdigest() == expected:
            tiktoken.get_encoding(name)
