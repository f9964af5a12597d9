"""Opens our SQLite file, and no other, and hands out transactions on it."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from semcache_core.errors import SetupError
from semcache_core.stores.contract import FORMAT, check_format

_APPLICATION_ID = int.from_bytes(b"SemC")
_LOCK_SECONDS = 10  # requests stop waiting much sooner; an invalidation waits it out


class Database:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        if path and not path.parent.is_dir():
            raise SetupError(f"The folder {path.parent} does not exist. Create it first.")
        try:
            self._open()
        except sqlite3.Error as error:
            raise SetupError(
                f"{path} cannot be opened as a SemCache store ({error}). Name another file."
            ) from error

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        if self._path and self._process != os.getpid():
            self._inherited = self._connection  # a child must not use, or even close, its parent's
            self._open()
        with self._lock, self._connection as connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def scrub(self) -> None:
        """Empty the write-ahead log, which still holds the text of deleted rows."""
        with self._lock:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _open(self) -> None:
        # Measured first: a file that another process has begun to fill is then already ours.
        occupied = bool(self._path and self._path.exists() and self._path.stat().st_size)
        connection = sqlite3.connect(
            self._path or ":memory:", _LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            if not occupied:
                _create(connection)
            self._check(connection)
        except BaseException:
            connection.close()
            raise
        # This does not wait for locks, and whoever holds one is making the same switch.
        with suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode = WAL")
        for setting in ("synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {setting}")
        self._connection, self._lock, self._process = connection, threading.Lock(), os.getpid()

    def _check(self, connection: sqlite3.Connection) -> None:
        if _pragma(connection, "application_id") != _APPLICATION_ID:
            raise SetupError(f"{self._path} is not a SemCache store. Name a new file.")
        check_format(_pragma(connection, "user_version"), str(self._path))


def _create(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _pragma(connection, "schema_version"):
            return
        # `executescript` would commit first, and let two processes create the tables.
        for statement in Path(__file__).with_name("schema.sql").read_text("utf-8").split("\n\n"):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])
