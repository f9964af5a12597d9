"""Notices a set-up under which the cache can do no good, and says so once."""

import logging
from collections import Counter, deque

from cachetools import LRUCache

from semcache_core._runtime.digests import digest
from semcache_core.scope import partitioning
from semcache_core.stats.trace import Trace

log = logging.getLogger("semcache")
_ENOUGH_REQUESTS, _NEARLY_ALL = 20, 0.9


class Advice:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._requests = 0
        self._bypasses: Counter[str] = Counter()
        self._prompts: LRUCache[str, set[int]] = LRUCache(1024)
        self._new_prompt: deque[bool] = deque(maxlen=_ENOUGH_REQUESTS // 2)

    def say_once(self, message: str, about: str | None = None) -> None:
        if (about or message) not in self._said:
            self._said.add(about or message)
            log.warning("SemCache: %s", message)

    def consider(self, trace: Trace) -> None:
        self._requests += 1
        if trace.result.outcome == "bypass":
            self._consider_bypass(trace.result.reason)
        self._consider_system_prompt(trace)

    def _consider_bypass(self, reason: str) -> None:
        self._bypasses[reason] += 1
        bypassed = self._bypasses.total()
        if self._requests >= _ENOUGH_REQUESTS and bypassed >= _NEARLY_ALL * self._requests:
            commonest = self._bypasses.most_common(1)[0][0]
            message = (
                f"{bypassed} of {self._requests} requests bypassed the cache, mostly: {commonest}."
            )
            self.say_once(message, about="bypasses")

    def _consider_system_prompt(self, trace: Trace) -> None:
        request = trace.request
        # Retrieved documents in a system prompt change for a good reason.
        if not (trace.ruling and request.system) or request.sources:
            return
        seen = self._prompts.setdefault(digest(partitioning(trace.names), request.model), set())
        if seen:
            self._new_prompt.append(hash(request.system) not in seen)
        if len(seen) > 100:
            seen.clear()
        seen.add(hash(request.system))
        if sum(self._new_prompt) == self._new_prompt.maxlen:
            self.say_once(
                "the system prompt changes on nearly every call, which defeats this cache and "
                "the provider's. If it holds a timestamp or an id, take that out or coarsen it."
            )
