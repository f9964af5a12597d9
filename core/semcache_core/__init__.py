"""A semantic cache for LLM applications that verifies matches and never crosses a scope."""

from importlib import import_module
from typing import TYPE_CHECKING

from semcache_core.cache import SemanticCache
from semcache_core.errors import SetupError, StoreError
from semcache_core.freshness import depends_on
from semcache_core.hints import asking, history_as
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.measurement.costs import Costs
from semcache_core.measurement.stats import Stats
from semcache_core.options import Price
from semcache_core.policy.options import Intent, Policy
from semcache_core.request import Reply, Request, Usage
from semcache_core.results import Event, Result
from semcache_core.scoping import scope

if TYPE_CHECKING:
    from semcache_core.installation import doctor, download
    from semcache_core.offline.calibration import calibrate
    from semcache_core.offline.comparison import compare
    from semcache_core.offline.replay import replay
    from semcache_core.offline.review import review
    from semcache_core.offline.warming import warm

__all__ = [
    "Costs",
    "Embedder",
    "Event",
    "Intent",
    "LLMJudge",
    "Policy",
    "Price",
    "Reply",
    "Request",
    "Result",
    "SemanticCache",
    "SetupError",
    "Stats",
    "StoreError",
    "Usage",
    "asking",
    "calibrate",
    "compare",
    "depends_on",
    "doctor",
    "download",
    "history_as",
    "replay",
    "review",
    "scope",
    "warm",
]

# Tools that no request needs. They bring click, tabulate and tqdm, so they load on first use.
_TOOLS = {
    "calibrate": "offline.calibration",
    "compare": "offline.comparison",
    "doctor": "installation",
    "download": "installation",
    "replay": "offline.replay",
    "review": "offline.review",
    "warm": "offline.warming",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_TOOLS[name]}"), name)
