"""The tests that every store must pass, ours included. They need pytest."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pytest
from numpy.typing import ArrayLike

from semcache_core._runtime.digests import colocated
from semcache_core._runtime.vectors import unit
from semcache_core.stores.contract import REMOVALS_REMEMBERED, Kind, Record, Store, Write


def _digest(name: str, first: str = "7") -> str:
    return colocated(first, name)


A, B, C = map(_digest, "abc")


def _record(name: str, *tags: str, vector: ArrayLike | None = None, **fields: Any) -> Record:
    record = Record(_digest(name), "entry", name.encode(), frozenset(tags), time.time() + 600)
    if vector is not None:
        record = replace(record, partition=A, vector=unit(vector))
    return replace(record, **fields)


def _put(store: Store, *records: Record) -> None:
    assert store.write(list(map(Write, records))) == [True] * len(records)


def _present(store: Store, *names: str) -> list[str]:
    return sorted(body.decode() for body in store.read(list(map(_digest, names))).bodies.values())


def _scanned(store: Store, kind: Kind, tags: Collection[str] = ()) -> list[str]:
    return sorted(record.body.decode() for record in store.scan(kind, tags))


def _nearest(
    store: Store, vector: ArrayLike, partitions: Sequence[str] = (A,), count: int = 5
) -> list[tuple[str, float]]:
    found = store.nearest(partitions, unit(vector), count)
    return [(neighbour.body.decode(), round(neighbour.distance, 4)) for neighbour in found]


def _in_every_shard(*tags: str) -> Iterable[Record]:
    for place, first in enumerate("0123456789abcdef"):
        key = _digest("key", first)
        yield _record(key, *tags, vector=[1, place], key=key, partition=key)


class ExactStoreSuite:
    """All but vector search, which a store for `Policy.exact()` can do without.

    Subclass it with a fixture `store` that gives an empty store, on the real clock.
    """

    @pytest.fixture
    def store(self) -> Store | Iterator[Store]:
        raise NotImplementedError("Give your subclass a fixture named store.")

    def test_reads_what_was_written(self, store: Store) -> None:
        _put(store, _record("één"), _record("note", kind="note"))
        assert _present(store, "één", "note", "absent") == ["note", "één"]
        assert store.count() == 1
        assert store.read([]).invalidation_token

    def test_a_read_in_the_callers_thread_is_declined_or_the_same(self, store: Store) -> None:
        _put(store, _record("one"))
        store.set_flags(add=["off"])
        for seconds in (0, 5, 5):
            found = store.read_within([_digest("one"), A], seconds)
            assert found in (None, store.read([_digest("one"), A]))

    def test_scans_whole_records(self, store: Store) -> None:
        written = _record("one", A, B, vector=[3, 4], pinned=True)
        _put(store, written, _record("two", A), _record("note", A, kind="note"))
        (found,) = store.scan("entry", [A, B])
        assert replace(found, vector=None) == replace(written, vector=None)
        assert found.vector is not None and found.vector.tolist() == pytest.approx([0.6, 0.8])
        assert _scanned(store, "entry") == _scanned(store, "entry", [A]) == ["one", "two"]
        assert (_scanned(store, "note"), _scanned(store, "entry", [C])) == (["note"], [])

    def test_a_long_scan_is_complete_while_its_caller_removes(self, store: Store) -> None:
        _put(store, *(_record(str(number), A) for number in range(1100)))
        met = []
        for place, record in enumerate(store.scan("entry", [A])):
            met.append(int(record.body))
            if place % 100 == 0:
                assert store.remove(keys=[record.key]) == 1
        assert sorted(met) == list(range(1100))
        assert (store.remove([A]), store.count()) == (1089, 0)

    def test_writing_a_key_again_replaces_its_tags(self, store: Store) -> None:
        _put(store, _record("one", A, C))
        _put(store, _record("one", B, C))
        assert (store.remove([A]), store.count(), store.remove([C])) == (0, 1, 1)

    def test_a_key_written_again_after_expiry_keeps_no_old_tags(self, store: Store) -> None:
        _put(store, _record("one", A, expires_at=time.time() + 0.05))
        time.sleep(0.1)
        _put(store, _record("one", B))
        assert (store.remove([A]), _present(store, "one")) == (0, ["one"])

    def test_a_removal_needs_all_its_tags_and_counts_only_entries(self, store: Store) -> None:
        _put(store, _record("both", A, B), _record("one", A), _record("note", A, B, kind="note"))
        assert store.remove([A, B]) == 1
        assert _present(store, "both", "one", "note") == ["one"]

    def test_a_removal_takes_many_selections_and_keys(self, store: Store) -> None:
        names = list(map(str, range(700)))
        _put(store, *(_record(name, _digest(f"tag {name}")) for name in names))
        assert store.remove() == 0
        selections = [[_digest(f"tag {name}")] for name in names[2:]]
        assert store.remove(*selections, keys=[_digest("1"), _digest("2"), A]) == 699
        assert _scanned(store, "entry") == ["0"]

    def test_an_empty_selection_removes_everything(self, store: Store) -> None:
        _put(store, _record("one", A, pinned=True), _record("note", kind="note", pinned=True))
        assert (store.remove([]), store.count(), _present(store, "one", "note")) == (1, 0, [])

    def test_expired_records_are_not_scanned_or_counted(self, store: Store) -> None:
        soon = time.time() + 0.1
        _put(store, _record("one", expires_at=soon), _record("two", expires_at=soon, pinned=True))
        store.add_counts({"hits": 1}, "now", soon)
        time.sleep(0.4)
        _put(store, _record("three"))
        assert (_scanned(store, "entry"), store.count()) == (["three"], 1)
        assert store.counts(["now"]) == {}

    def test_a_write_loses_only_to_a_removal_that_selects_it(self, store: Store) -> None:
        token = store.read([A]).invalidation_token
        store.remove([A, B], [C])
        writes = [
            Write(_record("stale", A, B), token),
            Write(_record("also stale", C), token),
            Write(_record("unrelated", A), token),
            Write(_record("later", A, B), store.read([A]).invalidation_token),
        ]
        assert store.write(writes) == [False, False, True, True]
        assert _scanned(store, "entry") == ["later", "unrelated"]

    def test_a_write_loses_to_a_removal_however_many_came_after_it(self, store: Store) -> None:
        token = store.read([A]).invalidation_token
        store.remove([A])
        store.remove(*([_digest(str(number))] for number in range(REMOVALS_REMEMBERED)))
        assert store.write([Write(_record("stale", A), token)]) == [False]

    def test_no_write_lands_behind_a_removal(self, store: Store) -> None:
        token = store.read([A]).invalidation_token
        with ThreadPoolExecutor(4) as threads:
            writes = ([Write(_record(str(number), A), token)] for number in range(200))
            taken = threads.map(store.write, writes)
            next(taken)
            store.remove([A])
            list(taken)
        assert store.count() == 0

    def test_a_write_can_require_the_body_that_it_replaces(self, store: Store) -> None:
        new = _record("one", body=b"new")
        assert store.write([Write(new, replacing=b"one")]) == [False]
        _put(store, _record("one"))
        assert store.write([Write(new, replacing=b"one")] * 2) == [True, False]

    def test_flags_forbid_writes_and_outlive_clearing(self, store: Store) -> None:
        write = Write(_record("one"), unless=["off:é, x"])
        store.set_flags(add=["off:é, x", "other"])
        store.remove([])
        assert store.write([write]) == [False]
        store.set_flags(drop=["off:é, x", "absent"])
        assert store.write([write]) == [True] and store.read([]).flags == {"other"}

    def test_counts_add_up_by_period_and_are_removed_by_prefix(self, store: Store) -> None:
        for period in ("", "", "1", "2"):
            expires_at = time.time() + 600 if period else None
            store.add_counts({'["é*", 1]': 0.25, '["éa", 1]': 1}, period, expires_at)
        assert store.counts() == {'["é*", 1]': 0.5, '["éa", 1]': 2}
        store.remove_counts('["é*"')
        store.purge()
        assert store.counts(["", "1", "2", "3"]) == {'["éa", 1]': 4}
        store.remove_counts()
        assert store.counts(["", "1"]) == {}

    def test_one_call_reaches_keys_of_every_first_character(self, store: Store) -> None:
        records = list(_in_every_shard(A))
        keys = [record.key for record in records]
        writes = [Write(record, store.read([record.key]).invalidation_token) for record in records]
        assert store.write(writes) == [True] * 16
        assert sorted(store.read(keys).bodies) == _scanned(store, "entry", [A]) == keys
        assert (store.count(), store.restore(), store.remove([A])) == (16, 0, 16)
        assert store.write(writes) == [False] * 16
        store.set_flags(add=["off"])
        assert {store.read([key]).flags for key in keys} == {frozenset(["off"])}

    def test_a_claim_has_one_holder_until_it_is_released_or_lapses(self, store: Store) -> None:
        assert store.claim(A, "one", 60) == "one"
        if store.shared:
            assert [store.claim(A, who, 60) for who in ("two", "one")] == ["one", "one"]
            assert (store.claim(A, "two", 0), store.claim(B, "two", 60)) == ("one", "two")
            store.claim(A, "one", 0)
            assert store.claim(A, "two", 0.05) == "two"
            time.sleep(0.1)
            assert store.claim(A, "three", 60) == "three"


class StoreSuite(ExactStoreSuite):
    """The whole contract. Subclass it with a fixture `store` that gives an empty store."""

    def test_distance_is_cosine_from_0_to_2(self, store: Store) -> None:
        for name, vector in {"opposite": [-1, 0], "same": [3, 0], "across": [0, 1]}.items():
            _put(store, _record(name, vector=vector))
        assert _nearest(store, [1, 0]) == [("same", 0), ("across", 1), ("opposite", 2)]

    def test_nearer_records_of_other_partitions_do_not_crowd_out_ours(self, store: Store) -> None:
        _put(store, *(_record(str(n), vector=[1, n / 1000], partition=B) for n in range(50)))
        _put(store, _record("ours", vector=[0, 1]), _record("public", vector=[-1, 1], partition=C))
        assert [name for name, _ in _nearest(store, [1, 0], [A, C], 2)] == ["ours", "public"]

    def test_a_few_nearer_records_of_another_partition_are_passed_over(self, store: Store) -> None:
        _put(store, *(_record(str(n), vector=[1, n / 10]) for n in range(1, 20)))
        _put(store, _record("theirs", vector=[1, 0], partition=B))
        assert [name for name, _ in _nearest(store, [1, 0], count=3)] == ["1", "2", "3"]

    def test_finds_the_true_nearest_as_records_come_and_go(self, store: Store) -> None:
        vectors = np.random.default_rng(0).normal(size=(120, 8))
        for number, vector in enumerate(vectors):
            _put(store, _record(str(number), B if number % 4 else C, vector=vector))
            assert _nearest(store, vector, count=1) == [(str(number), 0)]
        store.remove([B])
        for query in vectors[:10]:
            kept = sorted(range(0, 120, 4), key=lambda n: -unit(vectors[n]) @ query)
            assert [int(name) for name, _ in _nearest(store, query, count=20)] == kept[:20]

    def test_writing_a_key_again_replaces_its_vector(self, store: Store) -> None:
        _put(store, _record("one", vector=[1, 0]))
        assert _nearest(store, [1, 0]) == [("one", 0)]
        _put(store, _record("one"))
        assert _nearest(store, [1, 0]) == []

    def test_vectors_of_two_sizes_live_side_by_side(self, store: Store) -> None:
        _put(store, _record("short", vector=[1, 0]), _record("long", vector=[1, 0, 0], partition=B))
        assert _nearest(store, [1, 0]) == [("short", 0)]
        assert _nearest(store, [1, 0, 0], [B]) == [("long", 0)]

    def test_one_search_reaches_partitions_of_every_first_character(self, store: Store) -> None:
        _put(store, *(records := list(_in_every_shard())))
        keys = [record.key for record in records]
        assert [name for name, _ in _nearest(store, [1, 0], keys, 3)] == keys[:3]
