"""Several processes on a Redis that fills up, crashes and fails over, checked answer by answer.

Each answer names its tenant, its subject and the version of its source. What may be served is a
table in shared memory: for each tenant and source, the version whose invalidation has returned.
"""

import logging
import multiprocessing
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import redis

from semcache_core import Policy, SemanticCache, StoreError, scope
from stand_ins.redis_fleets import behind_sentinel, until

PROCESSES = 4
_HITS_PER_STAGE, _PATIENCE = 200, 20_000
SUBJECTS = ["password", "router", "thermostat", "doorbell", "printer"]
WORDINGS = ["How do I reset the {}?", "How can I reset the {}?", "how do i reset the {}"]
FIGURES = "requests", "hits", "invalidations", "across scopes", "wrong", "stale", "exceptions"
_processes = multiprocessing.get_context("spawn")  # a new process must remember nothing


class Fleet:
    """Each process writes only its own row of the tables, so one that is killed holds no lock."""

    def __init__(self, url: str, tenants: int, invalidating: float) -> None:
        self._url, self._places = url, tenants * len(SUBJECTS)
        self._invalidating = invalidating
        self._current, self._oldest_allowed = (
            _processes.RawArray("i", self._places) for _ in range(2)
        )
        self._figures = [_processes.RawArray("q", len(FIGURES)) for _ in range(PROCESSES)]

    def start(self, number: int) -> Any:
        (process := _processes.Process(target=self._work, args=[number], daemon=True)).start()
        return process

    def totals(self) -> Counter[str]:
        return Counter(dict(zip(FIGURES, map(sum, zip(*self._figures, strict=True)), strict=True)))

    def _work(self, number: int) -> None:
        logging.disable()
        rng, row = random.Random(self._figures[number][0] + number), self._figures[number]
        cache = SemanticCache(self._url, policy=Policy.unscreened(), audit_rate=0)
        while True:
            try:
                seen = self._ask(cache, rng.randrange(self._places), rng)
                if rng.random() < self._invalidating:
                    own = rng.randrange(number, self._places, PROCESSES)
                    seen["invalidations"] = self._change(cache, own)
            except Exception as error:
                print(repr(error), file=sys.stderr)
                seen = {"requests": 1, "exceptions": 1}
            for place, figure in enumerate(FIGURES):
                row[place] += seen.get(figure, 0)

    def _change(self, cache: SemanticCache, place: int) -> bool:
        self._current[place] += 1
        tenant, subject = divmod(place, len(SUBJECTS))
        with suppress(StoreError):  # as promised while Redis is down; it then guarantees nothing
            cache.invalidate(source=SUBJECTS[subject], tenant=tenant)
            self._oldest_allowed[place] = self._current[place]
            return True
        return False

    def _ask(self, cache: SemanticCache, place: int, rng: random.Random) -> dict[str, int]:
        def model() -> list[int]:
            version = self._current[place]
            time.sleep(rng.random() * 0.01)  # room for an invalidation to overtake it
            return [tenant, subject, version]

        (tenant, subject), oldest = divmod(place, len(SUBJECTS)), self._oldest_allowed[place]
        question = rng.choice(WORDINGS).format(SUBJECTS[subject])
        with scope(tenant=tenant):
            result = cache.get_or_call(question, model, sources=[SUBJECTS[subject]])
        return {
            "requests": 1,
            "hits": result.hit,
            "across scopes": result.answer[0] != tenant,
            "wrong": result.answer[1] != subject,
            "stale": result.answer[2] < oldest,
        }


def soak(requests: int = 1_000_000, tenants: int = 50, invalidating: float = 0.001) -> Counter[str]:
    def run_to(share: float, stage: str, *, full: bool = False) -> None:
        """And on, until the cache has shown that it hits: one that only misses is never wrong."""
        before, goal = fleet.totals(), round(share * requests)
        goal = max(goal, before["requests"] + _HITS_PER_STAGE)
        hits = before["hits"] + (0 if full else _HITS_PER_STAGE)  # a full Redis may hold nothing
        while (now := fleet.totals())["requests"] < goal or now["hits"] < hits:
            assert all(worker.is_alive() for worker in workers), "a process has died"
            assert now["requests"] < goal + _PATIENCE, f"{stage}: it no longer hits"
            time.sleep(0.1)
        during = fleet.totals() - before
        print(f"{stage}: " + ", ".join(f"{count:,} {name}" for name, count in during.items()))

    def replicated() -> bool:
        with suppress(redis.RedisError):
            return "online" in str(primary.run("INFO", "replication"))
        return False

    def point_at(server: Any) -> None:
        sentinel.run("SENTINEL", "REMOVE", "cache")
        sentinel.run("SENTINEL", "MONITOR", "cache", "127.0.0.1", server.port, 1)

    # Sentinel is told when to fail over, so that a crash is followed by a restart.
    with behind_sentinel(down_after_seconds=3600) as (url, primary, replica, sentinel):
        fleet = Fleet(url, tenants, invalidating)
        workers = list(map(fleet.start, range(PROCESSES)))
        try:
            run_to(0.15, "healthy")

            primary.run("CONFIG", "SET", "maxmemory", 1)
            run_to(0.16, "full, refusing writes", full=True)
            used = primary.run("INFO", "memory")["used_memory"]
            primary.run("CONFIG", "SET", "maxmemory", used, "maxmemory-policy", "volatile-lru")
            run_to(0.17, "full, evicting", full=True)
            primary.run("CONFIG", "SET", "maxmemory", 0)
            run_to(0.35, "with room again")

            primary.run("SAVE")
            run_to(0.45, "after a snapshot")
            for worker in workers:
                worker.kill()
                worker.join()
            primary.kill()
            primary.start()
            workers = list(map(fleet.start, range(PROCESSES)))
            run_to(0.6, "new processes on the old snapshot")

            workers[0].kill()
            workers[0].join()
            workers[0] = fleet.start(0)
            run_to(0.7, "after a writer was killed")

            until(replicated)
            replica.run("REPLICAOF", "NO", "ONE")  # it misses every invalidation from here on
            until(lambda: not replicated())
            point_at(primary)  # or Sentinel, which knows the replica, would attach it again
            run_to(0.8, "with the replica cut off")
            primary.kill()
            assert replica.run("INFO", "replication")["role"] == "master"
            point_at(replica)
            run_to(1, "after a failover to that replica")
        finally:
            for worker in workers:
                worker.kill()
        return fleet.totals()


if __name__ == "__main__":
    totals = soak(*map(int, sys.argv[1:]))
    print(*(f"{name}: {totals[name]:,}" for name in FIGURES), sep="\n")
    sys.exit(any(totals[name] for name in FIGURES[3:]))
