"""What every store must do."""

import numpy as np
import pytest

from semcache_core._runtime.digests import colocated
from semcache_core._runtime.vectors import unit
from semcache_core.stores import open_store
from semcache_core.stores.contract import REMOVALS_REMEMBERED, Record, Write
from tests.helpers import eventually


def digest(name, home="7"):
    return colocated(home, name)


A, B, C = digest("a"), digest("b"), digest("c")


@pytest.fixture(params=["memory", "file", "redis", "sentinel", "cluster"])
def store(request, clock):
    place = request.getfixturevalue(f"on_{request.param}")
    store = open_store(
        place["url"], namespace=place.get("namespace"), max_entries=None, clock=clock
    )
    yield store
    store.close()


@pytest.fixture
def put(store, clock):
    def put(
        name, *, tags=(), vector=None, partition=A, kind="entry", invalidation_token=None, unless=()
    ):
        vector = None if vector is None else unit(vector)
        record = Record(
            digest(name), kind, name.encode(), frozenset(tags), clock() + 60, partition, vector
        )
        return store.write(
            [Write(record, invalidation_token or store.read([A]).invalidation_token, unless)]
        )[0]

    return put


def present(store, *names):
    return sorted(body.decode() for body in store.read([digest(n) for n in names]).bodies.values())


def nearest(store, vector, partitions=(A,), count=5):
    return [(n.body.decode(), n.distance) for n in store.nearest(partitions, unit(vector), count)]


def test_reads_what_was_written(store, put):
    assert put("één")
    assert present(store, "één", "two") == ["één"]
    assert store.count() == 1


def test_distance_is_cosine_from_0_to_2(store, put):
    for name, vector in {"opposite": [-1, 0], "same": [3, 0], "across": [0, 1]}.items():
        put(name, vector=vector)
    assert nearest(store, [1, 0]) == [("same", 0), ("across", 1), ("opposite", 2)]


def test_nearer_records_of_other_partitions_do_not_crowd_out_ours(store, put):
    for number in range(50):
        put(f"theirs {number}", vector=[1, number / 1000], partition=B)
    put("ours", vector=[0, 1])
    put("public", vector=[-1, 1], partition=C)
    assert [name for name, _ in nearest(store, [1, 0], [A, C], 2)] == ["ours", "public"]


def test_finds_the_true_nearest_as_records_come_and_go(store, put):
    vectors = np.random.default_rng(0).normal(size=(120, 8))
    for number, vector in enumerate(vectors):
        put(str(number), vector=vector, tags=[B] if number % 4 else [])
        assert nearest(store, vector, count=1) == [(str(number), 0)]
    store.remove([B])
    for query in vectors[:10]:
        kept = sorted(range(0, 120, 4), key=lambda n: -unit(vectors[n]) @ query)
        assert [int(name) for name, _ in nearest(store, query, count=20)] == kept[:20]


def test_writing_a_key_again_replaces_its_vector_and_tags(store, put):
    put("one", vector=[1, 0], tags=[A])
    assert nearest(store, [1, 0]) == [("one", 0)]
    put("one", tags=[B])
    assert (nearest(store, [1, 0]), store.remove([A]), store.count()) == ([], 0, 1)


def test_vectors_of_two_sizes_live_side_by_side(store, put):
    put("short", vector=[1, 0])
    put("long", vector=[1, 0, 0], partition=B)
    assert nearest(store, [1, 0]) + nearest(store, [1, 0, 0], [B]) == [("short", 0), ("long", 0)]


def test_removal_needs_all_its_tags_and_counts_only_entries(store, put):
    put("both", tags=[A, B])
    put("one", tags=[A])
    put("wording", tags=[A, B], kind="note")
    assert store.remove([A, B]) == 1
    assert present(store, "both", "one", "wording") == ["one"]
    assert (store.remove([]), store.count()) == (1, 0)


def test_removal_reaches_past_one_page(store, put):
    for number in range(1100):
        put(str(number), tags=[A])
    assert (store.remove([A]), store.count()) == (1100, 0)


def test_a_write_loses_only_to_a_matching_removal_since_its_ticket(store, put):
    invalidation_token = store.read([A]).invalidation_token
    store.remove([A, B])
    assert not put("stale", tags=[A, B, C], invalidation_token=invalidation_token)
    assert put("unrelated", tags=[A, C], invalidation_token=invalidation_token)
    assert put("later", tags=[A, B])
    assert present(store, "stale", "unrelated", "later") == ["later", "unrelated"]


def test_a_ticket_older_than_the_log_is_refused(store, put):
    invalidation_token = store.read([A]).invalidation_token
    store.remove([A])
    for _ in range(REMOVALS_REMEMBERED):
        store.remove([B])
    assert not put("stale", tags=[A], invalidation_token=invalidation_token)


def test_flags_forbid_writes_and_outlive_clearing(store, put):
    store.set_flags(add=["off", "other"])
    store.remove([])
    assert not put("one", unless=["off"])
    store.set_flags(drop=["off"])
    assert put("one", unless=["off"])
    assert store.read([]).flags == {"other"}


def test_scanning_and_counting(store, put):
    put("one", tags=[A])
    put("two", tags=[A, B])
    put("note", tags=[A], kind="note")
    assert sorted(store.scan("entry", [A], 9)) == [b"one", b"two"]
    assert (store.scan("entry", [A, B], 9), len(store.scan("entry", [], 1))) == ([b"two"], 1)
    for _ in range(2):
        store.add_counts({"é, x": 0.25})
    assert store.counts() == {"é, x": 0.5}
    store.reset_counts()
    assert store.counts() == {}


def test_one_call_reaches_records_of_every_home(store, clock):
    keys = [digest("key", home) for home in "0123456789abcdef"]
    records = [
        Record(key, "entry", key.encode(), frozenset([A]), clock() + 60, key, unit([1, place]))
        for place, key in enumerate(keys)
    ]
    tickets = [store.read([key]).invalidation_token for key in keys]
    assert store.write(list(map(Write, records, tickets))) == [True] * 16
    assert (sorted(store.read(keys).bodies), len(store.scan("entry", [A], 10))) == (keys, 10)
    assert [name for name, _ in nearest(store, [1, 0], keys, 3)] == keys[:3]
    assert (store.count(), store.remove([A])) == (16, 16)
    assert store.write(list(map(Write, records, tickets))) == [False] * 16
    store.set_flags(add=["off"])
    assert {store.read([key]).flags for key in keys} == {frozenset(["off"])}


def test_a_claim_has_one_holder_until_it_is_released_or_lapses(store):
    assert [store.claim(A, who, 60) for who in ("one", "two", "one")] == ["one"] * 3
    assert (store.claim(A, "two", 0), store.claim(B, "two", 60)) == ("one", "two")
    store.claim(A, "one", 0)
    assert store.claim(A, "two", 0.05) == "two"
    eventually(lambda: store.claim(A, "three", 60) == "three")


def test_the_nearest_is_found_among_many(clock):
    """Past a size, the embedded store scans a shortlist."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(0.5, size=(15_000, 256))  # off centre, as some embedders' are
    store = open_store(":memory:", namespace=None, max_entries=None, clock=clock)
    store.write(
        [
            Write(Record(str(n), "entry", b"%d" % n, frozenset([B] if n else []), 2e9, A, unit(v)))
            for n, v in enumerate(vectors)
        ]
    )
    for n in range(0, 15_000, 150):
        assert nearest(store, vectors[n] + rng.normal(size=256))[0][0] == str(n)
    store.remove([B])
    assert [name for name, _ in nearest(store, vectors[7])] == ["0"]
