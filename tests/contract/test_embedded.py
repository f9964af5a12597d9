import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from semcache_core import SemanticCache, SetupError, scope
from semcache_core.stores import Record, Write, open_store
from tests.helpers import OTHER, PARAPHRASE, QUESTION, python


def execute(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        for statement in statements:
            db.execute(statement)


@pytest.mark.parametrize(
    "fill",
    [
        lambda path: path.write_text("notes\n" * 200),
        lambda path: path.write_text("x"),
        lambda path: execute(path, "CREATE TABLE records (x)"),
        lambda path: execute(path, "PRAGMA journal_mode = WAL", "CREATE TABLE t (x)"),
        lambda path: (SemanticCache(path).close(), execute(path, "PRAGMA user_version = 99")),
    ],
    ids=["text", "one byte", "another database", "another in WAL mode", "a later format"],
)
def test_a_file_that_is_not_ours_is_refused_and_untouched(tmp_path, fill):
    path = tmp_path / "file"
    fill(path)
    before = path.read_bytes()
    with pytest.raises(SetupError, match=r"(?i)name (a new|another)"):
        SemanticCache(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_the_bound_evicts_the_least_recently_used(make, clock):
    cache = make(max_entries=3)
    for tenant in "abc":
        clock.now += 1
        with scope(tenant=tenant):
            cache.store(QUESTION, tenant)
    clock.now += 1
    with scope(tenant="a"):
        assert cache.lookup(PARAPHRASE).hit
    with scope(tenant="d"):
        cache.store(QUESTION, "d")
    kept = []
    for tenant in "abcd":
        with scope(tenant=tenant):
            kept.append(cache.lookup(PARAPHRASE).answer)
    assert (kept, cache.stats().entries) == (["a", None, "c", "d"], 3)


def test_invalidated_text_leaves_the_files(make, tmp_path):
    cache = make(url=tmp_path / "answers.db")
    cache.store(QUESTION, "A very private answer. " * 500, sources=["doc"])
    cache.store(OTHER, "Paris")
    assert b"very private" in b"".join(path.read_bytes() for path in tmp_path.iterdir())
    cache.invalidate(source="doc")
    left = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"very private" not in left and b"two-step" not in left and b"Paris" in left


@pytest.mark.parametrize("damage", ["body = x'ff00'", "body = '{}'", "body = 7, vector = x'01'"])
def test_a_corrupt_entry_is_a_miss_and_is_replaced(make, on_file, damage):
    cache = make(**on_file)
    cache.store(QUESTION, "old")
    execute(on_file["url"], f"UPDATE records SET {damage}")
    assert not cache.lookup(PARAPHRASE).hit
    assert "corrupt" in cache.get_or_call(QUESTION, lambda: "new").reason
    assert cache.lookup(PARAPHRASE).answer == "new"


def test_processes_create_and_fill_one_file_at_once(make, on_file):
    script = f"""
import sys
from semcache_core import SemanticCache, scope
cache = SemanticCache(sys.argv[1], timeout=30)
for n in range(20):
    with scope(tenant=f"{{sys.argv[2]}} {{n}}"):
        assert cache.store({QUESTION!r}, sys.argv[2]).stored
"""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: python("-c", script, on_file["url"], name), "abc"))
    cache = make(**on_file, clock=time.time)
    with scope(tenant="b 7"):
        assert cache.lookup(PARAPHRASE).answer == "b"
    assert cache.stats().entries == 60


def test_the_environment_names_the_default_store(make, on_file, monkeypatch):
    make(**on_file).store(QUESTION, "kept")
    monkeypatch.setenv("SEMCACHE_URL", str(on_file["url"]))
    assert make().lookup(QUESTION).answer == "kept"


def test_the_bound_spares_published_answers_and_blocked_matches(make, clock):
    cache = make(max_entries=2)
    cache.publish(OTHER, "Lima")
    cache.store(QUESTION, "yes")
    cache.report_bad_hit(cache.lookup(PARAPHRASE))
    for thing in ("router", "doorbell", "printer", "thermostat"):
        clock.now += 1
        cache.store(f"How do I reset the {thing}?", "Hold its button.")
        assert cache.lookup(f"How can I reset the {thing}?").hit
        clock.now += 1
        assert cache.lookup(QUESTION).hit
    assert (cache.lookup(OTHER).answer, cache.lookup(PARAPHRASE).hit) == ("Lima", False)
    assert cache.stats().entries == 3


def test_the_log_stays_short_though_only_a_holder_of_the_write_lock_checkpoints(tmp_path):
    with closing(open_store(tmp_path / "answers.db")) as store:
        for number in range(40):
            store.write([Write(Record(str(number), "entry", bytes(500_000), frozenset(), 1e12))])
            assert (tmp_path / "answers.db-wal").stat().st_size < 5_000_000
        with store._database.transaction(write=True) as db:
            assert db.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
