"""Goes once the adapters import these from the package."""

from semcache_core.policy.gate import Reported, reported_finish

__all__ = ["Reported", "reported_finish"]
