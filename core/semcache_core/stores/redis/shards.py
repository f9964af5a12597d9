"""Runs shard.lua's jobs on a namespace's sixteen shards, once they are migrated and admitted.

The first character of a key names its shard, and is the hash tag of all that the shard keeps. The
layout is the same on every server, since a proxy may shard what looks like one.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha1
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import redis
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError

from semcache_core.stores.contract import Record, Snapshot, Write
from semcache_core.stores.formats import FORMAT, check_format, upgraded
from semcache_core.stores.redis.search import Search, index_names, vector_field
from semcache_core.stores.redis.server import Server, literal, set_even_if_full, text

T = TypeVar("T")
log = logging.getLogger("semcache")
SHARDS = "0123456789abcdef"
_SCRIPT = Path(__file__).with_name("shard.lua").read_bytes()
_SHA = sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_BYTES = {NEVER_DECODE: True}  # the application's own client may decode its replies
_MOVED_AT_ONCE = 100
_FENCE_SECONDS = 3600
_LONGEST_LIFE = 100 * 365 * 86400  # so that every expiry has as many digits


class Job(NamedTuple):
    shard: str
    name: str
    given: Mapping[str, object] = {}
    keys: Sequence[str] = ()
    values: Sequence[object] = ()


class _Seen(NamedTuple):
    """What this process last read, by which it notices a server that has lost its past."""

    token: str = ""
    dropped: int = 0
    flags: frozenset[str] = frozenset()


class Shards:
    def __init__(self, client: Any, namespace: str, clock: Callable[[], float]) -> None:
        self.client, self.namespace, self._clock = client, namespace, clock
        self.clustered = isinstance(client, redis.RedisCluster)
        self._opened: set[str] = set()
        self._seen = dict.fromkeys(SHARDS, _Seen())
        self._own_keys = {
            shard: [self.key(shard, name) for name in ("format", "state", "log", "index")]
            for shard in SHARDS
        }
        # In a cluster a search may see one server or all. A shard's own index suits both.
        whole = Search(namespace, f"{namespace}:records:")
        self.searches = {
            shard: Search(f"{namespace}:{{{shard}}}", f"{namespace}:records:{{{shard}}}:")
            if self.clustered
            else whole
            for shard in SHARDS
        }

    def key(self, shard: str, name: str) -> str:
        return f"{self.namespace}:{{{shard}}}:{name}"

    def record_key(self, key: str) -> str:
        return f"{self.namespace}:records:{{{key[0]}}}:{key}"

    def node(self, shard: str) -> Any:
        """The client of the server that holds the shard now."""
        if not self.clustered:
            return self.client
        holder = self.client.get_node_from_key(self.key(shard, ""))
        return self.client.get_redis_connection(holder)

    def by_server(self) -> list[list[str]]:
        return list(grouped(SHARDS, self.node).values())

    def run(self, job: Job) -> Any:
        if job.shard not in self._opened:
            self._open(job.shard)
        try:
            return self._evaluate(job)
        except redis.ResponseError as error:
            if "UNADMITTED" not in str(error):
                raise
        self._admit(job.shard)
        return self._evaluate(job)

    def run_all(self, jobs: Sequence[Job]) -> list[Any]:
        """In one round trip to each server. A job that fails there is run again alone."""
        for shard in {job.shard for job in jobs}:
            if shard not in self._opened:
                self._open(shard)
        return self._together(jobs, self.run)

    def read(self, keys: Mapping[str, Sequence[str]]) -> Snapshot:
        """Takes the keys by shard. The token and the flags are the first shard's."""
        before = self._seen.copy()
        jobs = [self._reading(shard, own, before[shard]) for shard, own in keys.items()]
        found, seen = {}, []
        for (shard, own), reply in zip(keys.items(), self.run_all(jobs), strict=True):
            token_lost, token, dropped, flags, *bodies = reply
            was, now = before[shard], _Seen(text(token), int(dropped), frozenset(map(text, flags)))
            lost_flags = was.flags - now.flags if now.dropped <= was.dropped else frozenset()
            if token_lost:
                self._admit(shard, lost=was.token)
            if lost_flags and self._put_back(shard, lost_flags, was.dropped):
                log.warning("SemCache: Redis had lost %s; they are set again.", sorted(lost_flags))
            self._seen[shard] = now
            if token_lost or lost_flags:
                return self.read(keys)
            seen.append(now)
            found.update({key: body for key, body in zip(own, bodies, strict=True) if body})
        return Snapshot(seen[0].token, seen[0].flags, found)

    def read_plainly(self, keys: Sequence[str], send: Callable[..., Any]) -> Snapshot | None:
        """With one command, if the keys share a shard and it has lost nothing."""
        shard = keys[0][0]
        if shard not in self._opened or any(key[0] != shard for key in keys):
            return None
        was = self._seen[shard]
        if not (reply := send("EVALSHA", _SHA, *self._arguments(self._reading(shard, keys, was)))):
            return None
        token_lost, token, dropped, flags, *bodies = reply
        now = _Seen(text(token), int(dropped), frozenset(map(text, flags)))
        if token_lost or not was.flags <= now.flags:
            return None
        self._seen[shard] = now
        found = {key: body for key, body in zip(keys, bodies, strict=True) if body}
        return Snapshot(now.token, now.flags, found)

    def writing(self, write: Write, *moved_from: str) -> Job:
        record, token, unless, replacing = write
        fields: list[object] = ["body", record.body, "expires_at", float(record.expires_at)]
        if record.vector is not None and record.partition:
            fields += ["partition", record.partition]
            fields += [vector_field(len(record.vector)), record.vector.tobytes()]
            self.searches[record.key[0]].index(self.node(record.key[0]), len(record.vector))
        life = min(max(record.expires_at - self._clock(), 0), _LONGEST_LIFE)
        given = {
            "key": record.key,
            "kind": record.kind,
            "tags": list(record.tags),
            "pinned": record.pinned,
            "life": math.ceil(life * 1000),
            "token": token or False,
            "unless": list(unless),
        }
        keys = self.record_key(record.key), *moved_from
        return Job(record.key[0], "write", given, keys, [replacing or "", *fields])

    def _reading(self, shard: str, keys: Sequence[str], was: _Seen) -> Job:
        return Job(shard, "read", {}, list(map(self.record_key, keys)), [was.token])

    def _evaluate(self, job: Job) -> Any:
        """Not redis-py's `Script`, which cannot load while any server of a cluster is down."""
        arguments = self._arguments(job)
        try:
            try:
                return self.client.execute_command("EVALSHA", _SHA, *arguments, **_BYTES)
            except NoScriptError:
                return self.client.execute_command("EVAL", _SCRIPT, *arguments, **_BYTES)
        except redis.ResponseError as error:
            if found := re.match(r"FORMAT (\d+)", str(error)):
                check_format(int(found[1]), f"The namespace {self.namespace!r}")
            raise

    def _arguments(self, job: Job) -> list[object]:
        keys = [*self._own_keys[job.shard], *job.keys]
        return [
            len(keys),
            *keys,
            job.name,
            json.dumps(job.given) if job.given else "{}",
            *job.values,
        ]

    def _together(self, jobs: Sequence[Job], alone: Callable[[Job], Any]) -> list[Any]:
        if len(jobs) == 1:
            return [alone(jobs[0])]
        replies: dict[int, Any] = {}
        for node, places in grouped(range(len(jobs)), lambda n: self.node(jobs[n].shard)).items():
            together = node.pipeline(transaction=False)
            for place in places:
                together.execute_command("EVALSHA", _SHA, *self._arguments(jobs[place]), **_BYTES)
            try:
                own = together.execute(raise_on_error=False)
            except redis.ConnectionError as error:  # alone, a job finds a server that took over
                own = [error] * len(places)
            for place, reply in zip(places, own, strict=True):
                replies[place] = alone(jobs[place]) if isinstance(reply, Exception) else reply
        return [replies[place] for place in range(len(jobs))]

    def _neighbours(self, shard: str) -> list[str]:
        """The shards on the same server, itself included."""
        return next(shards for shards in self.by_server() if shard in shards)

    def _admit(self, shard: str, lost: str | None = None) -> None:
        """Have the server's shards set aside their records, if it may have lost a removal."""
        shards, server = self._neighbours(shard), Server(self.node(shard))
        given = {"run": server.run_id, "durable": server.durable, "lost": lost or False}
        for own in shards:
            self.searches[own].forget()
        if not self.clustered:  # where the old version looks for the format
            set_even_if_full(self.client, f"{self.namespace}:format", FORMAT, "NX")
        if entries := sum(self._together([Job(s, "admit", given) for s in shards], self._evaluate)):
            log.warning(
                "SemCache: Redis has restarted or failed over, and may have lost an invalidation, "
                "so older entries are set aside (%s of them). `semcache restore` brings them back.",
                f"{entries:,}",
            )

    def _put_back(self, shard: str, flags: Collection[str], known: int) -> bool:
        given = {"add": list(flags), "known": known}
        return any(self.run_all([Job(own, "flag", given) for own in self._neighbours(shard)]))

    def _open(self, shard: str) -> None:
        for name in self._take_over(shard):
            self._migrate(self.node(shard), name)
        self._opened.update(self._neighbours(shard))

    def _take_over(self, shard: str) -> list[str]:
        """Lock the old version out of a server, and name the shards of format 1 that it holds.

        That format had one untagged shard on a lone server, and sixteen in a cluster.
        """
        self.client.exists(self.key(shard, "format"))  # finds the server that holds it now
        node, shards = self.node(shard), self._neighbours(shard)
        names = [f"{self.namespace}:{{{own}}}" for own in shards]
        names += [] if self.clustered else [self.namespace]
        together = node.pipeline(transaction=False)
        for name in names:
            together.get(f"{name}:format").type(f"{name}:removals")
        replies, old = together.execute(), []
        for name, found, removals in zip(names, replies[::2], replies[1::2], strict=True):
            if (format_ := int(found or FORMAT)) != 1:
                check_format(format_, f"The namespace {self.namespace!r}")
            if format_ == 1 or text(removals) == "list":
                # The old version ends each change by writing to this list. With a fence in its
                # place, its invalidations raise, even one that is under way.
                set_even_if_full(node, f"{name}:removals", "migrated to format 2")
                set_even_if_full(node, f"{name}:format", FORMAT)
            if format_ == 1 or text(removals) != "none":
                old.append(name)
        self._admit(shard)
        return old

    def _migrate(self, node: Any, name: str) -> None:
        """Each step is atomic and may be repeated, so processes can share the work."""
        for index in index_names(node) or []:
            if re.fullmatch(rf"{re.escape(name)}:(tags|vector_\d+)", index):
                with suppress(redis.ResponseError):  # another process was first
                    node.execute_command("FT.DROPINDEX", index)
        flags = {text(flag) for flag in node.smembers(f"{name}:flags")}
        self._carry_over({flag for flag in flags if not flag.startswith("set:")})
        node.delete(f"{name}:flags")
        carried: set[str] = set()
        keys = node.scan_iter(f"{literal(name)}:record:{'[0-9a-f]' * 32}", count=5000)
        for page in paged(map(text, keys), _MOVED_AT_ONCE):
            together, jobs, flags = node.pipeline(transaction=False), [], set()
            for key in page:
                together.execute_command("HGETALL", key, **_BYTES).pttl(key)
            replies = together.execute(raise_on_error=False)
            for key, fields, life in zip(page, replies[::2], replies[1::2], strict=True):
                if isinstance(fields, dict) and b"kind" in fields and life > 0:
                    labels = f"{text(fields[b'kind'])}@,{text(fields.get(b'tags', ''))}"
                    fields[b"expires_at"] = self._clock() + life / 1000
                    record, names = upgraded(record_of(key[-32:], labels, fields))
                    jobs.append(self.writing(Write(record), key))
                    flags |= names
            self._carry_over(flags - carried)
            carried |= flags
            self._together(jobs, self._evaluate)
        # While the fence stands, each opening looks again: an old process may still block a match.
        if node.ttl(f"{name}:removals") == -1:
            node.expire(f"{name}:removals", _FENCE_SECONDS)

    def _carry_over(self, flags: Collection[str]) -> None:
        given = {"add": list(flags), "known": 0}
        for shards in self.by_server() if flags else ():
            self._take_over(shards[0])
            self._together([Job(shard, "flag", given) for shard in shards], self._evaluate)


def record_of(key: str, labels: str, fields: Mapping[bytes, Any]) -> Record:
    own = set(filter(None, labels.split(",")))
    kind = next(label for label in own if "@" in label)
    blob = next((v for name, v in fields.items() if name.startswith(b"vector_")), None)
    return Record(
        key,
        "entry" if kind.startswith("entry") else "note",
        fields.get(b"body", b""),
        frozenset(own - {kind, "pinned"}),
        float(fields[b"expires_at"]),
        text(fields.get(b"partition", "")) or None,
        np.frombuffer(blob, np.float32, len(blob) // 4) if blob else None,
        "pinned" in own,
    )


def grouped(items: Iterable[T], by: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups


def paged(items: Iterable[T], size: int = 200) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, size)):
        yield page
