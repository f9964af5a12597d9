"""Lets an adapter keep data about a hit, for a later request to refer to by id."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from semcache_core.concurrency.lanes import Budget, Lane
from semcache_core.concurrency.steps import Steps
from semcache_core.digests import digest
from semcache_core.freshness import tags
from semcache_core.options import Options
from semcache_core.path.turn import Turn
from semcache_core.scoping import current_names, partitioning
from semcache_core.stores.contract import Record, Store


@dataclass(frozen=True)
class Notes:
    store: Store
    lane: Lane
    options: Options

    def keep(self, id_: str, data: Any, turn: Turn) -> Steps[None]:
        """It lasts for the cache's TTL, and is invalidated with the entry that was served."""
        assert turn.served and turn.ticket
        labels = turn.served.tags() | tags(turn.names)
        expires_at = self.options.clock() + self.options.ttl
        record = Record(
            _key(id_, turn.names), "note", json.dumps(data).encode(), labels, expires_at
        )
        write = partial(self.store.write, record, turn.ticket)
        yield from Budget(self.options.timeout).spend(self.lane, write)

    def recall(self, id_: str) -> Steps[Any]:
        key = _key(id_, current_names())
        snapshot = yield from Budget(self.options.timeout).spend(
            self.lane, partial(self.store.read, [key])
        )
        return json.loads(snapshot.bodies.get(key, "null"))


def _key(id_: str, names: Mapping[str, Any]) -> str:
    return digest("note", id_, partitioning(names))
