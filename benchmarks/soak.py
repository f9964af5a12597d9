"""Four processes on one Redis, with invalidations and a crash, checked against what may be served.

Each answer names its tenant, its subject and the version of its source. The model of what may be
served is a table in shared memory: for each tenant and source, the version whose invalidation has
returned.
"""

import multiprocessing
import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from semcache_core import Policy, SemanticCache, StoreError, scope
from stand_ins.redis_server import searching

PROCESSES, INVALIDATING = 4, 0.01
SUBJECTS = ["password", "router", "thermostat", "doorbell", "printer"]
WORDINGS = ["How do I reset the {}?", "How can I reset the {}?", "how do i reset the {}"]
_forks = multiprocessing.get_context("fork")


class Worker:
    def __init__(self, cache: SemanticCache, tenants: int) -> None:
        self._cache, self._tenants = cache, tenants
        self._current, self._oldest_allowed = (
            _forks.Array("i", tenants * len(SUBJECTS)) for _ in range(2)
        )
        self._done = _forks.Value("i", 0)

    def run(self, seed: int, requests: int, reports: Any) -> None:
        rng, seen = random.Random(seed), Counter[str]()
        for _ in range(requests):
            place = rng.randrange(self._tenants * len(SUBJECTS))
            try:
                if rng.random() < INVALIDATING:
                    seen["invalidations"] += self._change(place)
                seen.update(self._ask(place, rng))
            except Exception:
                seen["exceptions"] += 1
            with self._done.get_lock():
                self._done.value += 1
        reports.put(seen)

    def await_progress(self, requests: float) -> None:
        while self._done.value < requests:
            time.sleep(0.01)

    def _change(self, place: int) -> bool:
        with self._current.get_lock():
            version = self._current[place] = self._current[place] + 1
        tenant, subject = divmod(place, len(SUBJECTS))
        with suppress(StoreError):  # as promised while Redis is down; it then guarantees nothing
            self._cache.invalidate(source=SUBJECTS[subject], tenant=tenant)
            with self._oldest_allowed.get_lock():
                self._oldest_allowed[place] = max(self._oldest_allowed[place], version)
            return True
        return False

    def _ask(self, place: int, rng: random.Random) -> dict[str, int]:
        def model() -> list[int]:
            version = self._current[place]
            time.sleep(rng.random() * 0.01)  # room for an invalidation to overtake it
            return [tenant, subject, version]

        (tenant, subject), oldest = divmod(place, len(SUBJECTS)), self._oldest_allowed[place]
        question = rng.choice(WORDINGS).format(SUBJECTS[subject])
        with scope(tenant=tenant):
            result = self._cache.get_or_call(question, model, sources=[SUBJECTS[subject]])
        return {
            "requests": 1,
            "hits": result.hit,
            "across scopes": result.answer[0] != tenant,
            "wrong": result.answer[1] != subject,
            "stale": result.answer[2] < oldest,
        }


def soak(requests: int = 100_000, tenants: int = 200) -> Counter[str]:
    policy, reports = Policy.unscreened(), _forks.Queue()
    with searching() as server, SemanticCache(server.url, policy=policy, audit_rate=0) as cache:
        worker = Worker(cache, tenants)
        for seed in range(PROCESSES):
            arguments = seed, requests // PROCESSES, reports
            _forks.Process(target=worker.run, args=arguments, daemon=True).start()
        worker.await_progress(0.4 * requests)
        server.run("SAVE")
        worker.await_progress(0.5 * requests)
        server.kill()
        time.sleep(1)
        server.start()  # from the snapshot, which lacks the latest invalidations
        seen = Counter(restarts=1, exceptions=0)
        for _ in range(PROCESSES):
            seen.update(reports.get())
        return seen


if __name__ == "__main__":
    print(*(f"{name}: {int(count):,}" for name, count in soak().items()), sep="\n")
