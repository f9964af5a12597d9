"""The cache's own settings, checked when it is made."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, InstanceOf, StringConstraints, TypeAdapter
from pydantic.dataclasses import dataclass

from semcache_core.policy.options import STRICT, ErrorBudget, Policy, Seconds, Text
from semcache_core.types import Event, SetupError

_Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
checked_ttl: Callable[[object], float | None] = TypeAdapter(Seconds | None).validate_python


class Price(NamedTuple):
    """For a million tokens."""

    input: _Amount
    output: _Amount
    cached_input: _Amount | None = None  # read from the provider's prefix cache
    cache_write: _Amount | None = None  # written to it; as `input` if not given


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value or ())


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Options:
    policy: InstanceOf[Policy]
    require: Annotated[Sequence[Text], BeforeValidator(_one_or_many)]
    optional: Annotated[Sequence[Text], BeforeValidator(_one_or_many)]
    ttl: Seconds
    timeout: Seconds
    flight_timeout: Seconds
    max_entries: Annotated[int, Field(gt=0, strict=True)] | None
    namespace: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")] | None
    models: Path | None
    prices: Mapping[str, Price]
    on_event: Callable[[Event], object] | None
    text_in_events: bool
    audit_rate: Share
    error_budget: ErrorBudget | None
    max_false_hits: Share
    shadow: bool
    serve_percent: Annotated[float, Field(ge=0, le=100)]
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        if both := {*self.require} & {*self.optional}:
            raise SetupError(f"{min(both)} is both required and optional. Keep it in one list")
        if self.serve_percent and not self.shadow:
            raise SetupError("serve_percent is the share served in shadow mode. Add shadow=True")
