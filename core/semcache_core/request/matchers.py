"""Chooses the embedder and verifier, loading a default model only where one is needed."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from semcache_core.matching.embedders import Embedder
from semcache_core.matching.matcher import Matcher
from semcache_core.matching.models.defaults import default_embedder, default_verifier
from semcache_core.matching.verifiers import Verifier
from semcache_core.policy.options import Intent, Policy
from semcache_core.types import SetupError

log = logging.getLogger("semcache")


class Matchers:
    """Gives each intent a matcher at its distances, or none if a model is missing."""

    def __init__(
        self,
        policy: Policy,
        embedder: Any,
        verifier: Callable[[str, str], object] | None,
        folder: Path | None,
    ) -> None:
        self._policy = policy
        self._made: dict[str, Matcher] = {}
        own = embedder if isinstance(embedder, Embedder | None) else Embedder(embedder)
        self._verifier = default_verifier(folder) if verifier is None else Verifier.of(verifier)
        self._embedder = own or default_embedder(folder)
        used = self._embedder
        if used and policy.embedder not in (None, used.name, used.declared_name):
            raise SetupError(
                "This policy was calibrated for another embedder. Calibrate again with yours."
            )
        if own and any(policy.distances(intent)[1] is None for intent in policy.intents):
            log.warning(
                "SemCache: the default far distance suits only the default embedder, so with "
                "yours the nearest entries are verified however far they are. To skip hopeless "
                "ones, set Policy(far=...)."
            )

    def of(self, intent: Intent | None) -> Matcher | None:
        if not (intent and self._embedder and self._verifier):
            return None
        if known := self._made.get(intent.name):
            return known
        near, far = self._policy.distances(intent)
        far = next(limit for limit in (far, self._embedder.far, 2.0) if limit is not None)
        confidence = intent.confidence or self._policy.confidence
        self._made[intent.name] = Matcher(self._embedder, self._verifier, near, far, confidence)
        return self._made[intent.name]
