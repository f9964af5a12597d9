"""The only way into the public layer."""

import logging

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.steps import Steps
from semcache_core.freshness import Sources, current_sources
from semcache_core.policy.options import DEFAULT_INTENT, Intent
from semcache_core.policy.screen import MAX_QUESTION_CHARACTERS
from semcache_core.policy.sensitive import has_secret
from semcache_core.request.admission import Admission
from semcache_core.request.write import Writer
from semcache_core.scope import LABEL, Names, current_names
from semcache_core.state.address import Space, public_flag
from semcache_core.state.turn import Turn
from semcache_core.stores.contract import Store
from semcache_core.types import Bypass, Reply, Request, SetupError

log = logging.getLogger("semcache")
_PATIENCE_SECONDS = 30  # nobody's request is waiting


def publish(
    store: Store,
    admission: Admission,
    writer: Writer,
    question: str,
    answer: str,
    names: Names,
    sources: Sources,
    ttl: float | None,
) -> Steps[str]:
    if not (isinstance(question, str) and isinstance(answer, str)):
        raise SetupError("Publish text: a published answer must suit every model and framework.")
    if LABEL in names:
        raise SetupError(f"{LABEL} only labels entries, so nothing can be published for it.")
    if private := {"tenant", "user"} & (current_names().keys() - names.keys()):
        raise SetupError(
            f"This scope has a {min(private)}, but the answer would reach every one. Pass "
            f"{min(private)}= to publish(), or call it outside the scope()."
        )
    request, deadline = Request(question), Deadline(_PATIENCE_SECONDS)
    if has_secret(question) or not 0 < len(question.strip()) <= MAX_QUESTION_CHARACTERS:
        raise SetupError(
            f"Publish a question of 1 to {MAX_QUESTION_CHARACTERS} characters, with no secret."
        )
    ruling = yield from admission.screen.rule(request, names, deadline)
    if ruling.reuse != "by meaning":
        log.warning(
            "SemCache: a published question will answer only other wordings, since for its own "
            "%s. An Intent can allow it.",
            ruling.reason,
        )
    intent = ruling.intent or Intent(DEFAULT_INTENT)
    space, matcher = Space.published(names), admission.matchers.of(intent)
    versions = current_sources(sources)
    turn = Turn(request, names, versions, space.id, space, "published", intent, matcher, deadline)
    yield from writer.prepare(turn)
    store.set_flags(add=[public_flag(names)])
    try:
        entry = yield from writer.write(
            turn, Reply(answer), ttl=ttl, seconds=None, deadline=deadline
        )
    except Bypass as refusal:
        raise SetupError(f"Not published: {refusal}.") from None
    return entry.id
