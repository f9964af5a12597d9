import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from semcache_core._runtime.batches import Batcher, parallel_runs
from tests.helpers import eventually


def queued_behind_full_cores(run, items, room):
    """The futures of the items, and the batches that they ran in."""
    free, batches = threading.Event(), []

    def recorded(batch):
        batches.append(batch)
        return [free.wait()] if batch == ["first"] else run(batch)

    batcher, cores = Batcher(recorded, room), parallel_runs()
    with ThreadPoolExecutor(cores + len(items)) as pool:
        for started in range(1, cores + 1):
            pool.submit(batcher, "first")
            eventually(lambda started=started: len(batches) == started)
        futures = [pool.submit(batcher, item) for item in items]
        eventually(lambda: len(batcher._waiting) == len(items))
        free.set()
    return futures, batches[cores:]


def test_waiting_items_share_runs_as_far_as_they_fit():
    items = ["ab", "cd", "ef", "gh", "much too long"]
    futures, batches = queued_behind_full_cores(lambda b: list(map(str.upper, b)), items, room=4)
    assert [future.result() for future in futures] == list(map(str.upper, items))
    assert sorted(map(len, batches)) == [1, 2, 2]


def test_a_failure_reaches_everyone_in_the_run():
    futures, _ = queued_behind_full_cores(lambda batch: 1 / 0, ["a", "b"], room=4)
    for future in futures:
        with pytest.raises(ZeroDivisionError):
            future.result()
