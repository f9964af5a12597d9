"""Tells a model that never reports how it finished from one whose stream was cut."""

from collections.abc import Sequence

from semcache_core.digests import digest
from semcache_core.request import Finish


class Finishes:
    def __init__(self) -> None:
        self._reporting: set[str] = set()

    def settle(self, model: object, reported: Sequence[Finish | None], *, expected: bool) -> Finish:
        """The worst finish among a reply's choices. Silence is a cut if a reason was due."""
        if any(reported):
            self._reporting.add(digest(model))
        silence: Finish = "cut" if expected or digest(model) in self._reporting else "complete"
        finishes = [finish or silence for finish in reported]
        return next((finish for finish in finishes if finish != "complete"), "complete")
