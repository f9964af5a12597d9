"""A semantic cache for LLM applications that verifies matches and never crosses a scope."""

from semcache_core.cache import SemanticCache
from semcache_core.errors import SetupError, StoreError
from semcache_core.freshness import depends_on
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.measurement.stats import Stats
from semcache_core.policy.options import Intent, Policy
from semcache_core.request import Reply, Request
from semcache_core.results import Event, Result
from semcache_core.scoping import scope

__all__ = [
    "Embedder",
    "Event",
    "Intent",
    "LLMJudge",
    "Policy",
    "Reply",
    "Request",
    "Result",
    "SemanticCache",
    "SetupError",
    "Stats",
    "StoreError",
    "depends_on",
    "scope",
]
