"""A semantic cache for LLM applications that verifies matches and never crosses a scope."""

from importlib import import_module
from typing import TYPE_CHECKING

from semcache_core.cache import SemanticCache
from semcache_core.freshness import depends_on
from semcache_core.hints import asking, control, history_as
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.options import Price
from semcache_core.policy.options import Intent, Policy
from semcache_core.scope import scope
from semcache_core.stats.costs import Costs
from semcache_core.stats.stats import Stats
from semcache_core.types import Event, Reply, Request, Result, SetupError, StoreError, Usage

if TYPE_CHECKING:
    from semcache_core.tools.calibration import calibrate
    from semcache_core.tools.installation import doctor, download
    from semcache_core.tools.replay import compare, replay
    from semcache_core.tools.review import review
    from semcache_core.tools.warming import warm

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
    "control",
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
    "calibrate": "tools.calibration",
    "compare": "tools.replay",
    "doctor": "tools.installation",
    "download": "tools.installation",
    "replay": "tools.replay",
    "review": "tools.review",
    "warm": "tools.warming",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _TOOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_TOOLS[name]}"), name)
