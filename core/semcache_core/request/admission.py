"""The stages that say whether a request is for the cache, and how it may be matched."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from semcache_core._runtime.digests import digest
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import Deadline, inside_cache
from semcache_core.error_budget import Case
from semcache_core.freshness import Versions
from semcache_core.hints import control_of
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.matcher import Matcher
from semcache_core.matching.models.defaults import default_embedder, default_verifier
from semcache_core.matching.verifiers import Compare, Verifier
from semcache_core.options import Options
from semcache_core.policy import DEFAULT_INTENT, Call, Intent, Policy, Rules, Ruling, check_size
from semcache_core.records import DISABLED, switched_off
from semcache_core.request.keys import askers_in
from semcache_core.request.stages import Admitted, Fetched, Query, Restore, advance
from semcache_core.scope import ScopeGuard, person
from semcache_core.stores.contract import Kind
from semcache_core.types import ArmName, Bypass, Request, SetupError

log = logging.getLogger("semcache")


class Admission:
    def __init__(
        self,
        options: Options,
        embedder: Any,
        verifier: Compare | None,
        escalate: Compare | None = None,
    ) -> None:
        self.options = options
        self.guard = ScopeGuard(options.require, options.optional)
        self.matchers = dict(
            _matchers(options.policy, embedder, verifier, escalate, options.models)
        )
        self.rules = Rules(options.policy, options.models)

    def admit(
        self,
        request: Request,
        sources: Versions,
        *,
        visible: bool,
        kind: Kind = "entry",
        restore: Restore | None = None,
        dry_run: bool = False,
    ) -> Steps[Admitted]:
        """The rules that need neither a model nor the store. Raises `Bypass`."""
        if inside_cache():
            raise Bypass("the cache itself made this call")
        names = self.guard.names_for(request.names, askers_in(request), dry_run=dry_run)
        control = control_of(request)
        if control.skip:
            raise Bypass("the caller asked to skip the cache")
        call = Call(request, names, visible, control.match)
        check_size(call, sources)
        deadline = Deadline(self.options.timeout)
        if reason := (yield from self.rules.refusal(call, deadline)):
            raise Bypass(reason)
        arm = arm_of(names, self.options)
        return Admitted(
            call, sources, control, arm, deadline, kind, restore or (lambda answer: answer), dry_run
        )

    def rule(self, fetched: Fetched) -> Steps[Query]:
        """Ask the policy. It needs no model for a question that an entry or a wording records."""
        call = fetched.call
        ruling = yield from self.rules.rule(call, fetched.deadline, _recorded_reading(fetched))
        intent = ruling.intent.name if ruling.intent else None
        if ruling.reuse != "never" and switched_off(fetched.flags, intent, call.names):
            raise Bypass(DISABLED, intent)
        if ruling.reuse == "meaning" and intent not in [space.intent for space in fetched.spaces]:
            ruling, intent = Ruling("exact", "the text is too long to match by meaning"), None
        own = [space for space in fetched.spaces if not space.published and space.suits(ruling)]
        published = [space for space in fetched.spaces if space.published]
        if published and all(space.history.turns or space.shared for space in own):
            published = []  # they answer only an opening question
        spaces = (*published,) if ruling.reuse == "never" else (*own, *published)
        matcher = self.matchers.get(intent) if intent and ruling.reuse == "meaning" else None
        case = self._case(fetched, ruling.intent, matcher)
        return advance(fetched, Query, spaces=spaces, ruling=ruling, matcher=matcher, case=case)

    def _case(
        self, fetched: Fetched, intent: Intent | None, matcher: Matcher | None
    ) -> Case | None:
        budget = (intent and intent.error_budget) or self.options.error_budget
        if not (budget and intent and matcher and fetched.kind == "entry"):
            return None
        request, names = fetched.call.request, fetched.call.names
        return Case(
            budget,
            names,
            intent.name,
            request.model,
            matcher.name,
            request.question,
            fetched.invalidation_token,
        )


def arm_of(names: Mapping[str, object], options: Options) -> ArmName | None:
    """Stable for each person, else each tenant. Raising the percentage only adds to `cached`."""
    if not options.shadow:
        return None
    unit = person(names) or (digest(str(names["tenant"])) if "tenant" in names else None)
    place = int(unit, 16) % 10_000 / 100 if unit else 99.999
    return "cached" if place < options.serve_percent else "control"


def _recorded_reading(fetched: Fetched) -> JsonValue:
    for space in fetched.spaces:
        entry = fetched.entries.get(space.verbatim_key) or fetched.entries.get(space.key)
        if entry and entry.reading is not None:
            return entry.reading
    return next((w.reading for w in fetched.wordings.values() if w.reading is not None), None)


def _matchers(
    policy: Policy,
    embedder: Any,
    verifier: Compare | None,
    escalate: Compare | None,
    folder: Path | None,
) -> Iterator[tuple[str, Matcher | None]]:
    """Each intent's matcher, or None if a model is missing. A default loads only if needed."""
    if not policy.matches_by_meaning:
        return
    own = embedder if isinstance(embedder, Embedder | None) else Embedder(embedder)
    verifying = default_verifier(folder) if verifier is None else Verifier.of(verifier)
    escalation = None if escalate is None else Verifier.of(escalate, "escalate")
    embedding = own or default_embedder(folder)
    if embedding and policy.embedder not in (None, embedding.name, embedding.declared_name):
        raise SetupError(
            "This policy was calibrated for another embedder. Calibrate again with yours."
        )
    if own and any(policy.distances(intent)[1] is None for intent in policy.intents):
        log.warning(
            "SemCache: the default far distance suits only the default embedder, so with "
            "yours the nearest entries are verified however far they are. To skip hopeless "
            "ones, set Policy(far=...)."
        )
    for intent in (Intent(DEFAULT_INTENT), *policy.intents):
        matcher = None
        if embedding and verifying:
            near, far = policy.distances(intent)
            far = next(limit for limit in (far, embedding.far, 2.0) if limit is not None)
            confidence = intent.confidence or policy.confidence
            matcher = Matcher(embedding, verifying, near, far, confidence, escalation)
        yield intent.name, matcher
