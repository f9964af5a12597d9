"""The settings that say what is cached, how loosely and for how long, and their file."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints
from pydantic.dataclasses import dataclass

from semcache_core.types import SetupError


def _distance(value: float) -> float:
    if not 0 <= value <= 2:
        raise SetupError("a limit is a cosine distance: from 0 (the same) to 2 (opposite)")
    return value


def _unverified(value: float) -> float:
    if 0.5 <= value <= 1:
        raise SetupError(
            f"near={value} would serve unrelated questions unverified. It is a distance, not a "
            f"similarity: did you mean near={1 - value:.2g}?"
        )
    if value > 0.3:
        raise SetupError(
            "near serves matches unverified, so 0.3 is its most. To reach out, raise far"
        )
    return value


def _lifetime(value: float) -> float:
    if not 0 < value <= 1e9:
        raise SetupError("give seconds, above 0 and at most 1e9. To stop caching, call disable()")
    return value


def _error_budget(value: float) -> float:
    if not 0 < value <= 0.25:
        raise SetupError("give the share of hits that may be wrong, up to 0.25: 0.01 for 1 in 100")
    return value


Distance = Annotated[float, Field(strict=True), AfterValidator(_distance)]
Near = Annotated[Distance, AfterValidator(_unverified)]
Seconds = Annotated[float, Field(strict=True), AfterValidator(_lifetime)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Confidence = Annotated[float, Field(ge=0.5, le=1, strict=True)]
ErrorBudget = Annotated[float, Field(strict=True), AfterValidator(_error_budget)]
STRICT = ConfigDict(extra="forbid")

DEFAULT_INTENT = "informational"


@dataclass(frozen=True, config=STRICT)
class Intent:
    """A kind of question that may be matched by meaning.

    A question belongs to it if `predicate` says so, or if it is `within` this distance of an
    example. `Intent("informational")`, with neither, is the built-in one.
    """

    name: Text
    examples: Sequence[Text] = ()
    predicate: Callable[[str], object] | None = None
    within: Distance = 0.4
    near: Near | None = None
    far: Distance | None = None
    confidence: Confidence | None = None
    ttl: Seconds | None = None
    topic: Text | None = None
    requires_user: bool = False
    error_budget: ErrorBudget | None = None

    def __post_init__(self) -> None:
        if self.built_in and self.name != DEFAULT_INTENT:
            raise SetupError(f"the intent {self.name!r} needs examples=[...] or a predicate")

    @property
    def built_in(self) -> bool:
        return not self.examples and self.predicate is None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Policy:
    intents: Sequence[Intent] = (Intent(DEFAULT_INTENT),)
    near: Near = 0.0
    far: Distance | None = None  # None: what suits the embedder
    confidence: Confidence = (
        0.92  # that the default verifier needs, where half of all pairs are traps
    )
    embedder: str | None = None  # the name of the one that these distances were calibrated for
    max_temperature: Annotated[float, Field(ge=0)] = 0.7
    read_only_tools: Sequence[Text] = ()
    no_result_ttl: Seconds = 60
    check: Callable[[str, str], object] | None = None  # (question, answer) -> may it be stored?
    share_across_conversations: bool = False  # self-contained questions read historyless entries
    screened: bool = True
    matches_by_meaning: bool = True

    def __post_init__(self) -> None:
        if len({intent.name for intent in self.intents}) < len(self.intents):
            raise SetupError("give each intent its own name")
        for intent in self.intents:
            near, far = self.distances(intent)
            if far is not None and near > far:
                raise SetupError(
                    f"near ({near}) is beyond far ({far}) for {intent.name!r}. Lower it"
                )

    @classmethod
    def unscreened(cls, **settings: Any) -> Self:
        """Take every question as informational. Scope, secrets and the write gate still apply."""
        return cls(screened=False, **settings)

    @classmethod
    def exact(cls, **settings: Any) -> Self:
        """Reuse every complete answer for the same request, and for no other. Loads no model."""
        return cls(matches_by_meaning=False, **settings)

    def distances(self, intent: Intent) -> tuple[float, float | None]:
        return (
            self.near if intent.near is None else intent.near,
            self.far if intent.far is None else intent.far,
        )


_FORMAT = 1
_DEFAULTS = asdict(Policy()) | {"intents": None}, asdict(Intent("informational")) | {"name": None}


def save_policy(policy: Policy, path: Path) -> None:
    settings = {k: v for k, v in asdict(policy).items() if v != _DEFAULTS[0][k]}
    settings["intents"] = [
        {k: v for k, v in intent.items() if v != _DEFAULTS[1][k]} for intent in settings["intents"]
    ]
    text = json.dumps({"format": _FORMAT, **settings}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def load_policy(path: Path) -> Policy:
    try:
        settings = dict(json.loads(path.read_bytes()))
        if settings.pop("format", _FORMAT) != _FORMAT:
            raise ValueError("a later version wrote it; upgrade safe-semcache")
        return Policy(**settings)
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(
            f"{path} is not a Policy file, as `semcache calibrate` writes: {error}"
        ) from error
