"""`SemanticCache`: puts the parts together and gives them their public names."""

import asyncio
import logging
import math
import os
import pickle
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from semcache_core._runtime.steps import arun, run
from semcache_core.freshness import Sources, current_sources
from semcache_core.matching.models.defaults import default_judge
from semcache_core.matching.models.files import named_folder
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.operations import Operations, reaching_store
from semcache_core.options import Options, Price, checked_ttl
from semcache_core.policy import DEFAULT_INTENT, Policy, load_policy
from semcache_core.request.admission import Admission, arm_of
from semcache_core.request.audit import Judge, JudgeFunction
from semcache_core.request.pipeline import Pipeline
from semcache_core.scope import checked, current_names
from semcache_core.stats import name_labels
from semcache_core.stats.costs import load_vocabularies
from semcache_core.stores import Location, open_store
from semcache_core.types import Event, Request, Result, SetupError, find_details

log = logging.getLogger("semcache")
_opened: weakref.WeakValueDictionary[str, "SemanticCache"] = weakref.WeakValueDictionary()


def _now() -> float:
    return time.time()  # looked up on each call, so that a test can replace it


class SemanticCache(Operations):
    """A cache of answers that verifies each match and never crosses a scope.

    `url` is a file, a Redis URL or client, or ":memory:". Without one, `$SEMCACHE_URL` is used,
    and then memory. docs/reference.md describes every option.
    """

    def __init__(
        self,
        url: Location = None,
        *,
        policy: Policy | str | os.PathLike[str] | None = None,
        require: Sequence[str] = (),
        optional: Sequence[str] = (),
        ttl: float = 3600,
        timeout: float = 0.25,
        flight_timeout: float = 30,
        max_entries: int | None = None,
        namespace: str | None = None,
        embedder: Any = None,
        verifier: Callable[[str, str], object] | None = None,
        escalate: Callable[[str, str], object] | None = None,
        models: str | os.PathLike[str] | None = None,
        prices: Mapping[str, Price] | None = None,
        on_event: Callable[[Event], object] | None = None,
        text_in_events: bool = False,
        audit_rate: float = 0.02,
        error_budget: float | None = None,
        judge: JudgeFunction | LLMJudge | None = None,
        max_false_hits: float = 0.02,
        shadow: bool = False,
        serve_percent: float = 0,
        clock: Callable[[], float] = _now,
    ) -> None:
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._id = uuid4().hex
        if isinstance(policy, str | os.PathLike):
            policy = load_policy(Path(policy))
        self.options = options = Options(
            policy=Policy() if policy is None else policy,
            require=require,
            optional=optional,
            ttl=ttl,
            timeout=timeout,
            flight_timeout=flight_timeout,
            max_entries=max_entries,
            namespace=namespace,
            models=named_folder(models),
            prices=prices or {},
            on_event=on_event,
            text_in_events=text_in_events,
            audit_rate=audit_rate,
            error_budget=error_budget,
            max_false_hits=max_false_hits,
            shadow=shadow,
            serve_percent=serve_percent,
            clock=clock,
        )
        policy = options.policy
        auditor = Judge(judge, options.models)
        super().__init__(
            open_store(
                url,
                namespace=namespace,
                max_entries=max_entries,
                clock=clock,
                vectors=policy.matches_by_meaning,
            ),
            clock,
        )
        self._admission = Admission(options, embedder, verifier, escalate)
        matcher = self._admission.matchers.get(DEFAULT_INTENT)
        self._embedder = matcher.embedder if matcher else None
        load_vocabularies()
        if error_budget or any(intent.error_budget for intent in policy.intents):
            default_judge(options.models)
        self.pipeline = Pipeline(self._store, self._admission, self._tally, auditor)
        _opened[self._id] = self

    def get_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Any],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Answer from the cache, or call `ask` and keep what it returns: JSON data or a `Reply`."""
        return run(self.pipeline.get_or_call(question, ask, sources, checked_ttl(ttl)))

    async def aget_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Awaitable[Any]],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.pipeline.get_or_call(question, ask, sources, checked_ttl(ttl)))

    def lookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return run(self.pipeline.lookup(question, sources))

    async def alookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return await arun(self.pipeline.lookup(question, sources))

    def store(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Keep an answer if the policy allows. The result has `stored` and `not_stored_because`."""
        return run(self.pipeline.store(question, answer, sources, checked_ttl(ttl)))

    async def astore(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.pipeline.store(question, answer, sources, checked_ttl(ttl)))

    def explain(self, question: str | Request, *, sources: Sources = ()) -> Result:
        """What a lookup would decide, with each candidate's verdict. Nothing is recorded."""
        return run(self.pipeline.explain(question, sources))

    def publish(
        self,
        question: str,
        answer: str,
        *,
        sources: Sources = (),
        ttl: float | None = None,
        **names: object,
    ) -> str:
        """Offer an approved answer to every scope that has these names. Returns its entry id."""
        arguments = question, answer, checked(names), current_sources(sources), checked_ttl(ttl)
        with reaching_store("publish"):
            return run(self.pipeline.writer.publish(*arguments))

    def report_bad_hit(self, hit: object) -> None:
        """Count a hit as wrong, and never serve it again. Takes any adapter's reply too."""
        details = find_details(hit) or {}
        if details.get("outcome") not in ("exact", "semantic"):
            raise SetupError(
                "Only a hit can be reported: pass its Result, or the reply that it came as."
            )
        names = current_names()
        self._tally.add(
            name_labels(names, details.get("intent"), arm_of(names, self.options)), reported=1
        )
        if details.get("match"):
            only = details["entry_id"] if details["outcome"] == "exact" else None
            self.rule_on(details["match"], details.get("observation"), same=False, entry_id=only)
        else:
            self.invalidate(entry_id=details["entry_id"])

    def report_outcome(self, name: str, value: float = 1.0) -> None:
        """Record an outcome of the application's, such as "resolved", for this scope's arm."""
        if not math.isfinite(value):
            raise SetupError("An outcome is a finite number, or True or False.")
        arm = arm_of(current_names(), self.options) or "cached"
        self._tally.add({"arm": arm}, outcomes=1)
        self.pipeline.recorder.observe(f"outcome:{arm}", name, float(value))

    def disable(self, *, intent: str | None = None, tenant: object = None) -> None:
        if intent and intent not in [known.name for known in self.options.policy.intents]:
            message = f"this policy has no intent {intent!r}; only other processes' may have."
            self.pipeline.recorder.advice.say_once(message)
        super().disable(intent=intent, tenant=tenant)

    def flush(self) -> None:
        """Wait for this process's writes, audits and learning, and send its counts."""
        self.pipeline.flush()
        self._tally.flush()

    async def aflush(self) -> None:
        await self.pipeline.audits.wait_for_tasks()
        await asyncio.to_thread(self.flush)

    def close(self) -> None:
        self.pipeline.flush()
        super().close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds the cache still uses the same cache."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _reopen, (self._id, pickle.dumps(self._arguments))
        except Exception:  # such as a lambda or a client, which must not stop a model's pickling
            return _reopen, (self._id, None)

    def _own_names(self) -> set[str]:
        return self._admission.guard.known()


def _reopen(id_: str, arguments: bytes | None) -> SemanticCache:
    """Unpickled, it is the same cache or, in another process, one with the same arguments."""
    if cache := _opened.get(id_):
        return cache
    if arguments:
        cache = SemanticCache(**pickle.loads(arguments))
    else:
        log.warning("SemCache: this cache's options cannot be pickled, so its copy caches nothing.")
        cache = SemanticCache(":memory:", policy=Policy.exact())
        cache.disable()
    cache._id, _opened[id_] = id_, cache
    return cache
