"""Scope and policy: the first two steps of every request."""

import time
from dataclasses import dataclass, field

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import inside_cache
from semcache_core.error_budget.evidence import Evidence
from semcache_core.error_budget.learner import Lesson
from semcache_core.freshness import Versions, tags
from semcache_core.matching.models.files import JUDGE_TUNING, fingerprint
from semcache_core.options import Options
from semcache_core.policy.limits import check_size
from semcache_core.policy.screen import Screen
from semcache_core.request.audit import arm_of
from semcache_core.request.matchers import Matchers
from semcache_core.scope import partitioning, scope_may_be_left_behind, scope_may_be_lost, shard_key
from semcache_core.state.address import Space, request_names, scope_digest
from semcache_core.state.turn import Turn
from semcache_core.types import Bypass, Request


@dataclass(frozen=True)
class Admission:
    screen: Screen
    matchers: Matchers
    options: Options
    made: float = field(default_factory=time.monotonic)

    def admit(self, request: Request, sources: Versions, *, sees_all: bool) -> Steps[Turn]:
        """Raises `Bypass` for a request that is not for the cache."""
        if inside_cache():
            raise Bypass("the cache itself made this call")
        names = request_names(request, self.options.require)
        # Only a framework, which names the endpoint, runs a call later than it was written.
        if request.endpoint and not partitioning(names) and scope_may_be_lost(self.made):
            raise Bypass("the call has no scope, and may be a stream read after its scope() ended")
        if not partitioning(names) and scope_may_be_left_behind():
            raise Bypass("the call has no scope, and may have left its scope() in another thread")
        check_size(request, names, sources)
        deadline = Deadline(self.options.timeout)
        ruling = yield from self.screen.rule(request, names, deadline)
        # A function that we cannot see into may read more than the question.
        if ruling.reuse == "never" or (ruling.reuse == "verbatim" and not sees_all):
            raise Bypass(ruling.reason)
        intent = ruling.intent
        history = (request.summary if intent else None) or list(request.history)
        scope = scope_digest(request, names, history)
        space, matcher = Space.private(scope, intent), self.matchers.of(intent)
        turn = Turn(request, names, sources, scope, space, ruling.reason, intent, matcher, deadline)
        turn.arm = arm_of(names, self.options)
        if history and ruling.self_contained and self.options.policy.share_across_conversations:
            turn.outside_conversation = Space.private(scope_digest(request, names, []), intent)
        return turn

    def lesson_for(self, turn: Turn) -> Lesson | None:
        """Under an error budget. Each scope's names, intent and set of models learns apart."""
        error_budget = (turn.intent and turn.intent.error_budget) or self.options.error_budget
        if not (error_budget and turn.intent and turn.matcher):
            return None
        model, tenant = turn.request.model, turn.names.get("tenant")
        models = turn.matcher.name, fingerprint(JUDGE_TUNING), model
        blank = Evidence(
            tenant=None if tenant is None else str(tenant),
            intent=turn.intent.name,
            model=model,
            tags=tags({**partitioning(turn.names), "intent": turn.intent.name}),
            budget=error_budget,
        )
        return Lesson(
            colocated(shard_key(turn.names), "rule", turn.intent.name, models), blank, turn.trimmed
        )
