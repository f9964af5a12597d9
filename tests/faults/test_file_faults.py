"""SQLite files that are full, read-only or locked, and writers that are killed."""

import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from semcache_core import Policy, StoreError, scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION, python, recovers

SERVES_BUT_REFUSES = f"""
assert cache.get_or_call({OTHER!r}, lambda: "Lima. " * 9999).answer.startswith("Lima")
assert not cache.lookup({OTHER!r}).hit
assert cache.lookup({PARAPHRASE!r}).answer == "old"
for change in (cache.disable, lambda: cache.invalidate(source="doc")):
    with pytest.raises(StoreError):
        change()
"""


def in_a_process(path, break_it, mend_it):
    python(
        "-c",
        f"""
import os, pytest, resource, signal, sys
from semcache_core import SemanticCache, StoreError
from tests.helpers import recovers
path = sys.argv[1]
cache = SemanticCache(path, timeout=5)
cache.store({QUESTION!r}, "old", sources=["doc"])
cache.lookup({PARAPHRASE!r}), cache.flush()
{break_it}
{SERVES_BUT_REFUSES}
{mend_it}
assert cache.invalidate(source="doc") == 1
recovers(cache)
""",
        path,
    )


def test_a_full_disk(on_file):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))".format
    in_a_process(on_file["url"], limit(4096), limit(-1))


def test_a_read_only_file():
    # Permissions do not bind root, so root acts as another user, to whom the folder is open.
    break_it = """
cache.close()
os.chmod(path, 0o444)
os.seteuid(os.geteuid() or 65534)
cache = SemanticCache(path, timeout=5)
"""
    mend_it = """
os.seteuid(os.getuid())
for ending in ("", "-wal", "-shm"):
    os.chmod(path + ending, 0o644)
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        in_a_process(Path(folder) / "answers.db", break_it, mend_it)


def test_a_file_that_another_process_keeps_locked(make, on_file):
    cache = make(**on_file, timeout=0.5)
    cache.store(QUESTION, "old", sources=["doc"])
    with closing(sqlite3.connect(on_file["url"], isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        for _ in range(5):
            assert cache.get_or_call(OTHER, lambda: "Lima").answer == "Lima"
        assert cache.lookup(QUESTION).answer == "old"
        with pytest.raises(StoreError):
            cache.invalidate(source="doc")
    cache.clear()
    recovers(cache)


def test_a_file_that_is_locked_from_the_start(make, on_file, caplog):
    make(**on_file).close()
    with closing(sqlite3.connect(on_file["url"], isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        cache = make(**on_file, timeout=0.5)
        assert cache.get_or_call(QUESTION, lambda: "fresh").answer == "fresh"
    assert "requests miss until" in caplog.text
    recovers(cache)


def test_killing_a_writer_leaves_a_whole_store(make, on_file):
    script = f"""
import itertools, sys
from semcache_core import SemanticCache, scope
cache = SemanticCache(sys.argv[1], timeout=30)
for n in itertools.count():
    with scope(tenant=n):
        cache.get_or_call({QUESTION!r}, lambda: f"{{n}} " * 2000, sources=["doc"])
    if n == 200:
        cache.flush()
    print(flush=True)
"""
    command = [sys.executable, "-c", script, on_file["url"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        assert all(writer.stdout.readline() for _ in range(300))
        writer.kill()
    with closing(sqlite3.connect(on_file["url"])) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    cache = make(**on_file, clock=time.time)
    count = cache.stats().entries
    assert count > 200
    for n in range(count):
        with scope(tenant=n):
            assert cache.lookup(QUESTION).answer == f"{n} " * 2000
    assert cache.invalidate(source="doc") == count


def test_expired_entries_leave_the_file_with_their_bookkeeping(make, on_file, clock):
    cache = make(**on_file, policy=Policy.unscreened())
    cache.get_or_call(QUESTION, lambda: "yes", sources=["doc"])
    assert cache.get_or_call(PARAPHRASE, lambda: "yes").hit
    cache.flush()
    clock.now += 3601
    cache.lookup(OTHER)
    cache.close()
    with closing(sqlite3.connect(on_file["url"])) as db:
        assert [db.execute(f"SELECT * FROM {t}").fetchall() for t in ("records", "tags")] == [
            [],
            [],
        ]


def test_invalidate_raises_while_a_long_read_keeps_the_text_in_the_log(make, on_file):
    cache = make(**on_file)
    cache.store(QUESTION, "old", sources=["doc"])
    with closing(sqlite3.connect(on_file["url"], isolation_level=None)) as other:
        other.executescript("BEGIN; SELECT * FROM records")
        with pytest.raises(StoreError, match="long read"):
            cache.invalidate(source="doc")
    assert not cache.lookup(QUESTION).hit
