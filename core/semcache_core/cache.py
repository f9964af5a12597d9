"""`SemanticCache`: puts the parts together and gives them their public names."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from semcache_core._runtime.steps import arun, run
from semcache_core.freshness import Sources
from semcache_core.matching.models.defaults import default_embedder, default_judge
from semcache_core.matching.models.files import named_folder
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.operations import Operations, reaching_store
from semcache_core.options import Options, Price, checked_ttl
from semcache_core.policy.files import load_policy
from semcache_core.policy.options import Policy
from semcache_core.policy.screen import Screen
from semcache_core.request.admission import Admission
from semcache_core.request.audit import arm_of
from semcache_core.request.matchers import Matchers
from semcache_core.request.pipeline import RequestPath
from semcache_core.request.publishing import publish
from semcache_core.scope import checked, current_names
from semcache_core.stats.judges import Judge, JudgeFunction
from semcache_core.stats.labels import name_labels
from semcache_core.stats.tokens import load_vocabularies
from semcache_core.stores import Location, open_store
from semcache_core.types import Event, Request, Result, SetupError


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
        ttl: float = 3600,
        timeout: float = 0.25,
        flight_timeout: float = 30,
        max_entries: int | None = None,
        namespace: str | None = None,
        embedder: Any = None,
        verifier: Callable[[str, str], object] | None = None,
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
        clock: Callable[[], float] = lambda: time.time(),
    ) -> None:
        if isinstance(policy, str | os.PathLike):
            policy = load_policy(Path(policy))
        self.options = options = Options(
            policy=Policy() if policy is None else policy,
            require=require,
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
            open_store(url, namespace=namespace, max_entries=max_entries, clock=clock), clock
        )
        matchers = Matchers(policy, embedder, verifier, options.models)
        reads = policy.screened or any(intent.examples for intent in policy.intents)
        screen = Screen(policy, default_embedder(options.models) if reads else None)
        load_vocabularies()
        if error_budget or any(intent.error_budget for intent in policy.intents):
            default_judge(options.models)
        screen.warn_of_bypassed_examples()
        self._admission = Admission(screen, matchers, options)
        self.path = RequestPath(self._store, self._admission, self._tally, auditor)

    def get_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Any],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Answer from the cache, or call `ask` and keep what it returns: JSON data or a `Reply`."""
        return run(self.path.get_or_call(question, ask, sources, checked_ttl(ttl)))

    async def aget_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Awaitable[Any]],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.path.get_or_call(question, ask, sources, checked_ttl(ttl)))

    def lookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return run(self.path.lookup(question, sources))

    async def alookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return await arun(self.path.lookup(question, sources))

    def store(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Keep an answer if the policy allows. The result has `stored` and `not_stored_because`."""
        return run(self.path.store(question, answer, sources, checked_ttl(ttl)))

    async def astore(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.path.store(question, answer, sources, checked_ttl(ttl)))

    def explain(self, question: str | Request, *, sources: Sources = ()) -> Result:
        """What a lookup would decide, with each candidate's verdict. Nothing is recorded."""
        return run(self.path.explain(question, sources))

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
        arguments = question, answer, checked(names), sources, checked_ttl(ttl)
        with reaching_store("publish"):
            return run(publish(self._store, self._admission, self.path.writer, *arguments))

    def report_bad_hit(self, hit: Result | Mapping[str, Any]) -> None:
        """Count a hit as wrong, and never serve it again. Takes an adapter's details too."""
        details = vars(hit) if isinstance(hit, Result) else hit
        if details.get("outcome") not in ("exact", "semantic"):
            raise SetupError(
                "Only a hit can be reported: pass its Result, or its `semcache` details."
            )
        names = current_names()
        self._tally.add(
            name_labels(names, details.get("intent"), arm_of(names, self.options)), reported=1
        )
        if details.get("match"):
            self.rule_on(details["match"], details.get("observation"), same=False)
        else:
            self.invalidate(entry_id=details["entry_id"])

    def report_outcome(self, name: str, value: float = 1.0) -> None:
        """Record an outcome of the application's, such as "resolved", for this scope's arm."""
        if not math.isfinite(value):
            raise SetupError("An outcome is a finite number, or True or False.")
        arm = arm_of(current_names(), self.options) or "cached"
        self._tally.add({"arm": arm}, outcomes=1)
        self.path.recorder.observe(f"outcome:{arm}", name, float(value))

    def disable(self, *, intent: str | None = None) -> None:
        if intent and intent not in [known.name for known in self.options.policy.intents]:
            message = f"this policy has no intent {intent!r}; only other processes' may have."
            self.path.recorder.advice.say_once(message)
        super().disable(intent=intent)

    def flush(self) -> None:
        """Wait for this process's writes, audits and learning, and send its counts."""
        self.path.flush()
        self._tally.flush()

    async def aflush(self) -> None:
        await self.path.audits.wait_for_tasks()
        await asyncio.to_thread(self.flush)

    def close(self) -> None:
        self.path.flush()
        super().close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds the cache still uses the same cache."""
        return self
