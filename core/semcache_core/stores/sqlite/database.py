"""Opens our SQLite file, and no other, and hands out transactions on it."""

import logging
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from semcache_core._runtime.forks import at_fork
from semcache_core.stores.contract import Record
from semcache_core.stores.formats import FORMAT, check_format, upgraded
from semcache_core.types import SetupError

log = logging.getLogger("semcache")
_APPLICATION_ID = int.from_bytes(b"SemC")
_LOCK_SECONDS = 5  # requests stop waiting much sooner; an invalidation waits it out
_MIGRATION_SECONDS = 60  # for another process's
_LOG_BYTES = 4 << 20  # SQLite's own mark for a checkpoint
_SETTINGS = (
    "synchronous = NORMAL",
    "foreign_keys = ON",
    "secure_delete = ON",
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {_LOG_BYTES}",
)
_channels: weakref.WeakSet["_Channel"] = weakref.WeakSet()
_paused: list["_Channel"] = []
_forking = threading.Lock()


class Database:
    def __init__(self, path: Path | None) -> None:
        if path and not path.parent.is_dir():
            raise SetupError(f"The folder {path.parent} does not exist. Create it first.")
        self._path = path
        self._writing = _Channel(path)
        # Its own, so that a write which waits for another process holds up no read.
        self._reading = _Channel(path) if path else self._writing
        self._hurried = _Channel(path, lock_seconds=0) if path else self._writing
        try:
            self._reading.connection()
        except sqlite3.Error as error:
            if not (isinstance(error, sqlite3.OperationalError) and path and path.is_file()):
                raise SetupError(
                    f"{path} cannot be opened as a SemCache store ({error}). Name another file."
                ) from error
            log.warning(
                "SemCache: %s cannot be read (%s); requests miss until it can.", path, error
            )

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        channel = self._writing if write else self._reading
        if not channel.lock.acquire(timeout=2 * _LOCK_SECONDS):
            raise TimeoutError("the database is locked")
        try:
            with channel.connection() as connection:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
            if write:
                self._checkpoint(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_READONLY"):
                channel.disconnect()  # it would stay read-only after the file is mended
            raise
        finally:
            channel.lock.release()

    def query_within(
        self, seconds: float, query: str, values: Sequence[object]
    ) -> list[Any] | None:
        """It waits only for this process's other threads, and raises if the file is locked."""
        channel = self._hurried
        if seconds and self._path:  # this lock's holders never wait, so its queue is the CPU's
            seconds = max(seconds, _LOCK_SECONDS)
        if not (self._reading.connected and channel.lock.acquire(timeout=seconds)):
            return None
        try:
            return channel.connection().execute(query, values).fetchall()
        finally:
            channel.lock.release()

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the text of deleted rows."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with self._writing.lock:
            while _pragma(self._writing.connection(), "wal_checkpoint(TRUNCATE)"):  # it was busy
                if time.monotonic() > deadline:
                    raise TimeoutError("a long read keeps the removed text in the write-ahead log")
                time.sleep(0.005)

    def close(self) -> None:
        for channel in (self._hurried, self._reading, self._writing):
            with channel.lock:
                channel.close()

    def _checkpoint(self, writer: sqlite3.Connection) -> None:
        """Move a long write-ahead log into the file, while holding the lock that writers need.

        SQLite's automatic checkpoint holds no such lock, and before 3.51.3 a commit by another
        process at that instant could corrupt the file.
        """
        with suppress(OSError, sqlite3.OperationalError):  # the next write tries again
            if self._path and Path(f"{self._path.resolve()}-wal").stat().st_size > _LOG_BYTES:
                with writer, closing(sqlite3.connect(self._path)) as other:
                    writer.execute("BEGIN IMMEDIATE")
                    other.execute("PRAGMA wal_checkpoint(PASSIVE)")


class _Channel:
    """A connection, opened when it is first needed, for one thread at a time."""

    def __init__(self, path: Path | None, lock_seconds: float = _LOCK_SECONDS) -> None:
        self.lock = threading.RLock()
        self._path, self._lock_seconds = path, lock_seconds
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        _channels.add(self)

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def connection(self) -> sqlite3.Connection:
        if self._closed:
            raise sqlite3.ProgrammingError("the cache is closed")
        self._connection = self._connection or _connect(self._path, self._lock_seconds)
        return self._connection

    def disconnect(self) -> None:
        if self._connection and (self._path or self._closed):
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        self._closed = True
        self.disconnect()


def _connect(path: Path | None, lock_seconds: float) -> sqlite3.Connection:
    # Not `stat` after the fact: a file that another process has begun to fill is already ours.
    occupied = bool(path and path.exists() and path.stat().st_size)
    connection = sqlite3.connect(
        path or ":memory:", lock_seconds, isolation_level=None, check_same_thread=False
    )
    try:
        for setting in _SETTINGS:
            connection.execute(f"PRAGMA {setting}")
        if not occupied:
            _create(connection)
        if _pragma(connection, "application_id") != _APPLICATION_ID:
            raise SetupError(f"{path} is not a SemCache store. Name a new file.")
        if _pragma(connection, "user_version") == 1:
            _migrate(connection)
        check_format(_pragma(connection, "user_version"), str(path))
    except BaseException:
        connection.close()
        raise
    # This does not wait for locks, and whoever holds one is making the same switch.
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA journal_mode = WAL")
    return connection


def _create(db: sqlite3.Connection) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _pragma(db, "schema_version"):
            _build(db)


def _migrate(db: sqlite3.Connection) -> None:
    """From format 1, in one transaction."""
    with db:
        db.execute(f"PRAGMA busy_timeout = {_MIGRATION_SECONDS * 1000}")
        db.execute("BEGIN IMMEDIATE")
        db.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000}")
        if _pragma(db, "user_version") != 1:  # another process was first
            return
        # Without `removals`, a process of the old version misses, and its invalidations raise.
        for part in (
            "TABLE removals",
            "TABLE sizes",
            "INDEX by_use",
            "TRIGGER grow",
            "TRIGGER shrink",
        ):
            db.execute(f"DROP {part}")
        db.execute("ALTER TABLE records ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0")
        db.execute("ALTER TABLE counts RENAME TO old_counts")
        for id_, kind, body in db.execute("SELECT id, kind, CAST(body AS BLOB) FROM records"):
            record, flags = upgraded(Record("", kind, body, frozenset(), 0))
            db.executemany("INSERT OR IGNORE INTO flags VALUES (?)", [(flag,) for flag in flags])
            db.executemany(
                "INSERT OR IGNORE INTO tags VALUES (?, ?)", [(t, id_) for t in record.tags]
            )
            if record.pinned:
                db.execute("UPDATE records SET pinned = 1 WHERE id = ?", [id_])
        _build(db)
        db.execute("INSERT INTO counts SELECT '', name, amount, NULL FROM old_counts")
        db.execute("DROP TABLE old_counts")


def _build(db: sqlite3.Connection) -> None:
    # `executescript` would commit first, and let two processes create the tables.
    for statement in Path(__file__).with_name("schema.sql").read_text("utf-8").split("\n\n"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _pause() -> None:
    """SQLite's file locks do not survive a fork, so no open file may cross one."""
    _forking.acquire()
    for channel in list(_channels):
        channel.lock.acquire()
        _paused.append(channel)
        channel.disconnect()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
