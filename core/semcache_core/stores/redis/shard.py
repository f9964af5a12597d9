"""Records that live in one hash slot, with their own log of removals, flags and indexes."""

import json
import logging
import math
from collections.abc import Callable, Collection, Sequence
from hashlib import sha1
from pathlib import Path
from typing import Any
from uuid import uuid4

import redis
from redis.exceptions import NoScriptError

from semcache_core.stores.contract import (
    FORMAT,
    REMOVALS_REMEMBERED,
    Snapshot,
    Write,
    check_format,
)
from semcache_core.stores.redis.connection import text
from semcache_core.stores.redis.indexes import Indexes, vector_field

log = logging.getLogger("semcache")
_SCRIPTS = {path.stem: path.read_bytes() for path in Path(__file__).with_name("lua").glob("*.lua")}
_HASHES = {job: sha1(lua, usedforsecurity=False).hexdigest() for job, lua in _SCRIPTS.items()}
_MARK = "set:"  # a flag that names this set of flags, so that a new set is known as one
_NOTHING = "-"  # a tag that no record has
_REPLICATION_MILLISECONDS = 1000
_LOGGED = 2 * REMOVALS_REMEMBERED  # each removal is logged at its start and at its end


class Shard:
    def __init__(self, client: Any, name: str, clock: Callable[[], float]) -> None:
        self.client, self.name, self._clock = client, name, clock
        self._prefix = f"{name}:record:"
        self._removals, self._flags, self._format = (
            f"{name}:{key}" for key in ("removals", "flags", "format")
        )
        self.indexes = Indexes(name, self._prefix, self.node)
        # What this process last saw, by which it notices a server that has lost its past.
        self._ticket = ""
        self._known_flags: frozenset[str] = frozenset()

    def node(self) -> Any:
        """Search sees only the server that it is sent to."""
        if isinstance(self.client, redis.RedisCluster):
            cluster: Any = self.client
            return cluster.get_redis_connection(cluster.get_node_from_key(self._flags))
        return self.client

    def read(self, keys: Sequence[str]) -> Snapshot:
        known = self._known_flags
        invalidation_token, rewound, members, format_, *bodies = self._run(
            "read",
            [self._removals, self._flags, self._format, *(self._prefix + key for key in keys)],
            [uuid4().hex, FORMAT, self._ticket],
        )
        check_format(int(format_ or FORMAT), f"The namespace {self.name!r}")
        flags = frozenset(map(text, members))
        if rewound or not {flag for flag in known if flag.startswith(_MARK)} <= flags:
            self._restore(_unmarked(known) - flags, rewound=rewound)
            return self.read(keys)
        self._ticket, self._known_flags = text(invalidation_token), flags
        found = {
            key: body.encode() if isinstance(body, str) else body
            for key, body in zip(keys, bodies, strict=True)
            if body
        }
        return Snapshot(text(invalidation_token), _unmarked(flags), found)

    def write(self, writes: Sequence[Write]) -> list[bool]:
        together = self.node().pipeline(transaction=False)
        together.script_load(_SCRIPTS["write"])
        for record, invalidation_token, unless, replacing in writes:
            fields: list[Any] = ["kind", record.kind, "body", record.body]
            if record.vector is not None:
                self.indexes.of(len(record.vector))
                fields += ["partition", record.partition]
                fields += [vector_field(len(record.vector)), record.vector.tobytes()]
            keys = self._removals, self._flags, self._prefix + record.key
            life = math.ceil((record.expires_at - self._clock()) * 1000)
            terms = invalidation_token or "", json.dumps(list(unless)), ",".join(record.tags), life
            fields.insert(0, replacing or "")
            together.evalsha(_HASHES["write"], len(keys), *keys, *terms, *fields)
        return list(map(bool, together.execute()[1:]))

    def remove(self, tags: Collection[str]) -> int:
        # Logged first, so that no answer in flight can land behind the deletions.
        self._run("log", [self._removals], [uuid4().hex, ",".join(tags), _LOGGED])
        self.indexes.await_indexing()
        entries = 0
        while keys := self.indexes.some_keys("entry", tags):
            entries += self.client.delete(*keys)
        while keys := self.indexes.some_keys("note", tags):
            self.client.delete(*keys)
        self._ticket = self._seal()
        return entries

    def set_flags(self, add: Collection[str], drop: Collection[str]) -> None:
        self._run("flags", [self._flags], [json.dumps(list(add)), json.dumps(list(drop))])
        self._known_flags = self._known_flags.union(add).difference(drop)
        self._ticket = self._seal()

    def claim(self, key: str, holder: str, seconds: float) -> str:
        claim = f"{self.name}:claim:{key}"
        return text(self._run("claim", [claim], [holder, round(seconds * 1000)]))

    def _run(self, job: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        """Not redis-py's `Script`, which cannot load while any server of a cluster is down."""
        try:
            return self.client.evalsha(_HASHES[job], len(keys), *keys, *arguments)
        except NoScriptError:
            return self.client.eval(_SCRIPTS[job], len(keys), *keys, *arguments)

    def _restore(self, flags: Collection[str], *, rewound: bool) -> None:
        if flags:
            log.warning("SemCache: Redis has lost its flags; setting %s again.", sorted(flags))
            self._run("flags", [self._flags], [json.dumps(list(flags)), "[]"])
        if rewound:
            log.warning("SemCache: Redis has lost invalidations, so its entries are removed.")
            self.remove(())
        self._known_flags = frozenset()

    def _seal(self) -> str:
        """Log that a change is whole, and wait for the replicas, which may take over any time."""
        servers = (node := self.node()).info("replication").values()
        replicas = sum(isinstance(s, dict) and s.get("state") == "online" for s in servers)
        together = node.pipeline(transaction=False)  # WAIT covers its own connection's writes
        together.eval(_SCRIPTS["log"], 1, self._removals, uuid4().hex, _NOTHING, _LOGGED)
        if replicas:
            together.wait(replicas, _REPLICATION_MILLISECONDS)
        invalidation_token, *confirmed = together.execute()
        if sum(confirmed) < replicas:
            raise TimeoutError("a replica has not confirmed the change")
        return text(invalidation_token)


def _unmarked(flags: frozenset[str]) -> frozenset[str]:
    return frozenset(flag for flag in flags if not flag.startswith(_MARK))
