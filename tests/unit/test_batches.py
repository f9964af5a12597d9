import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from semcache_core._runtime.batches import Batcher
from tests.helpers import eventually


def queued_behind_full_cores(run, items, room, cores=2):
    """The futures of the items, and the batches that they ran in."""
    free, batches = threading.Event(), []

    def recorded(batch):
        batches.append(batch)
        return [free.wait()] if batch == ["first"] else run(batch)

    batcher = Batcher(recorded, room)
    batcher._cores = cores
    with ThreadPoolExecutor(cores + len(items)) as pool:
        for started in range(1, cores + 1):
            pool.submit(batcher, "first")
            eventually(lambda started=started: len(batches) == started)
        futures = []
        for item in items:
            futures.append(pool.submit(batcher, item))
            eventually(lambda: len(batcher._waiting) == len(futures))
        free.set()
    return futures, batches[cores:]


def test_waiting_items_share_runs_as_far_as_they_fit():
    items = ["ab", "cd", "ef", "gh", "much too long"]
    futures, batches = queued_behind_full_cores(lambda b: list(map(str.upper, b)), items, room=4)
    assert [future.result() for future in futures] == list(map(str.upper, items))
    assert sorted(map(len, batches)) == [1, 2, 2]


def test_the_oldest_item_runs_first():
    items = ["ab", "cd", "ef", "gh", "ij"]
    futures, batches = queued_behind_full_cores(lambda batch: batch, items, room=2, cores=1)
    assert [future.result() for future in futures] == items == [item for (item,) in batches]


def test_a_failure_reaches_everyone_in_the_run():
    futures, _ = queued_behind_full_cores(lambda batch: 1 / 0, ["a", "b"], room=4)
    for future in futures:
        with pytest.raises(ZeroDivisionError):
            future.result()
