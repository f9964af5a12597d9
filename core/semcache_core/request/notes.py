"""Lets an adapter keep data about a hit, for a later request to refer to by id."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from semcache_core._runtime.deadline import Deadline
from semcache_core._runtime.digests import colocated
from semcache_core._runtime.steps import Steps
from semcache_core.freshness import tags
from semcache_core.options import Options
from semcache_core.scope import current_names, shard_key
from semcache_core.state.turn import Lookup
from semcache_core.stores.access import Access
from semcache_core.stores.contract import Record, Write


@dataclass(frozen=True)
class Notes:
    access: Access
    options: Options

    def keep(self, id_: str, data: Any, hit: Lookup) -> Steps[None]:
        """It lasts for the cache's TTL, and is invalidated with the entry that was served."""
        turn = hit.turn
        assert turn and turn.served and turn.invalidation_token
        labels = turn.served.tags() | tags(turn.names)
        expires_at = self.options.clock() + self.options.ttl
        record = Record(
            _key(id_, turn.names), "note", json.dumps(data).encode(), labels, expires_at
        )
        # Waited for: the request that refers to it may reach another process at once.
        yield from self.access.write(
            Write(record, turn.invalidation_token), Deadline(self.options.timeout)
        )

    def recall(self, id_: str) -> Steps[Any]:
        key = _key(id_, current_names())
        snapshot = yield from self.access.read([key], Deadline(self.options.timeout))
        return json.loads(snapshot.bodies.get(key, "null"))


def _key(id_: str, names: Mapping[str, Any]) -> str:
    return colocated(shard_key(names), "note", id_)
