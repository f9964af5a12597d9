"""The store's contract, in SQL."""

import json
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from semcache_core._runtime.vectors import Vector
from semcache_core.stores.contract import REMOVALS_REMEMBERED, Kind, Neighbour, Snapshot, Write
from semcache_core.stores.sqlite.database import Database
from semcache_core.stores.sqlite.matrix import Matrix

_SWEPT = 1000  # expired records in one transaction
_DELETE = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE {} LIMIT ?)"
_LIST = "(SELECT value FROM json_each(?))"


class SQLiteStore:
    concurrency = 1

    def __init__(self, path: Path | None, max_entries: int, clock: Callable[[], float]) -> None:
        self._database = Database(path)
        self.shared = path is not None
        self._max_entries = max_entries
        self._clock = clock
        self._matrices: dict[str, Matrix] = {}
        self._loaded = 0
        self._used: dict[str, float] = {}  # saved with the next write, so a hit takes no lock

    def part_of(self, key: str) -> str:
        return ""

    def read(self, keys: Sequence[str]) -> Snapshot:
        with self._database.transaction() as db:
            query = f"SELECT key, CAST(body AS BLOB) FROM records WHERE key IN {_LIST}"
            bodies = dict(db.execute(query, [json.dumps(keys)]))
            self._used.update(dict.fromkeys(bodies, self._clock()))
            return Snapshot(str(_last_removal(db)), _flags(db), bodies)

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        with self._database.transaction() as db:
            if self._loaded > 2 * (_size(db, "entry") + _size(db, "note")) + 1000:  # mostly dead
                self._matrices, self._loaded = {}, 0
            found = [n for name in partitions for n in self._scan(db, name, vector, count)]
        return sorted(found, key=lambda neighbour: neighbour.distance)[:count]

    def write(self, writes: Sequence[Write]) -> list[bool]:
        with self._database.transaction(write=True) as db:
            self._tidy(db)
            return [self._insert(db, write) for write in writes]

    def remove(self, tags: Collection[str]) -> int:
        with self._database.transaction(write=True) as db:
            latest = db.execute("INSERT INTO removals VALUES (NULL, ?)", [" ".join(tags)]).lastrowid
            db.execute("DELETE FROM removals WHERE id <= ? - ?", [latest, REMOVALS_REMEMBERED])
            before = _size(db, "entry")
            db.execute(f"DELETE FROM records WHERE {_tagged(tags)}", list(tags))
            removed = before - _size(db, "entry")
        self._database.scrub()
        return removed

    def set_flags(self, add: Collection[str] = (), drop: Collection[str] = ()) -> None:
        with self._database.transaction(write=True) as db:
            db.executemany("INSERT OR IGNORE INTO flags VALUES (?)", [(flag,) for flag in add])
            db.executemany("DELETE FROM flags WHERE flag = ?", [(flag,) for flag in drop])

    def claim(self, key: str, holder: str, seconds: float) -> str:
        now = time.time()
        with self._database.transaction(write=True) as db:
            query = "DELETE FROM claims WHERE ends <= ? OR (key = ? AND holder = ?)"
            db.execute(query, [now, key, holder])
            if other := db.execute("SELECT holder FROM claims WHERE key = ?", [key]).fetchone():
                return str(other[0])
            if seconds:
                db.execute("INSERT INTO claims VALUES (?, ?, ?)", [key, holder, now + seconds])
            return holder

    def count(self) -> int:
        with self._database.transaction() as db:
            query = "SELECT count(*) FROM records WHERE expires_at <= ? AND +kind = 'entry'"
            return _size(db, "entry") - int(db.execute(query, [self._clock()]).fetchone()[0])

    def scan(self, kind: Kind, tags: Collection[str], limit: int) -> list[bytes]:
        query = (
            f"SELECT CAST(body AS BLOB) FROM records WHERE {_tagged(tags)} "
            "AND +kind = ? AND +expires_at > ? ORDER BY id DESC LIMIT ?"
        )
        with self._database.transaction() as db:
            return [body for (body,) in db.execute(query, [*tags, kind, self._clock(), limit])]

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        query = (
            "INSERT INTO counts VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET amount = amount + excluded.amount"
        )
        with self._database.transaction(write=True) as db:
            db.executemany(query, amounts.items())
            self._tidy(db)  # counts come with any traffic, even if nothing is stored

    def counts(self) -> dict[str, float]:
        with self._database.transaction() as db:
            return dict(db.execute("SELECT name, amount FROM counts"))

    def reset_counts(self) -> None:
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM counts")

    def hazards(self) -> list[str]:
        return []

    def close(self) -> None:
        self._database.close()
        self._matrices = {}

    def _scan(
        self, db: sqlite3.Connection, name: str, vector: Vector, count: int
    ) -> list[Neighbour]:
        if (matrix := self._matrices.get(name)) is None:
            (size,) = db.execute(
                "SELECT count(*) FROM records WHERE partition = ?", [name]
            ).fetchone()
            matrix = Matrix(len(vector), size)
        new_rows = db.execute(
            "SELECT id, vector FROM records WHERE partition = ? AND id > ? "
            "AND typeof(vector) = 'blob' AND length(vector) = ? ORDER BY id",
            [name, matrix.last_id, vector.nbytes],
        )
        while rows := new_rows.fetchmany(256):
            ids, blobs = zip(*rows, strict=True)
            matrix.add(ids, np.frombuffer(b"".join(blobs), np.float32).reshape(len(ids), -1))
            self._matrices[name] = matrix
            self._loaded += len(ids)
        found, gone = [], []
        query = "SELECT CAST(body AS BLOB) FROM records WHERE id = ? AND expires_at > ?"
        for place, id_, distance in matrix.by_distance(vector):
            if row := db.execute(query, [id_, self._clock()]).fetchone():
                found.append(Neighbour(row[0], distance))
            else:
                gone.append(place)
            if len(found) == count:
                break
        matrix.discard(gone)
        # A shortlist of dead records may have hidden live ones.
        return self._scan(db, name, vector, count) if gone and len(found) < count else found

    def _insert(self, db: sqlite3.Connection, write: Write) -> bool:
        record, invalidation_token, unless, replacing = write
        if _flags(db) & set(unless) or (
            invalidation_token and _removed_since(db, int(invalidation_token), record.tags)
        ):
            return False
        query = "SELECT CAST(body AS BLOB) FROM records WHERE key = ?"
        if replacing and db.execute(query, [record.key]).fetchone() != (replacing,):
            return False
        db.execute("DELETE FROM records WHERE key = ?", [record.key])
        if (excess := _size(db, record.kind) + 1 - self._max_entries) > 0:
            db.execute(_DELETE.format("kind = ? ORDER BY used_at"), [record.kind, excess])
        vector = None if record.vector is None else record.vector.tobytes()
        values = record.key, record.kind, record.expires_at, self._clock(), record.partition
        id_ = db.execute(
            "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", [*values, vector, record.body]
        ).lastrowid
        db.executemany("INSERT INTO tags VALUES (?, ?)", [(tag, id_) for tag in record.tags])
        return True

    def _tidy(self, db: sqlite3.Connection) -> None:
        """Note which records were read, and delete expired ones."""
        used, self._used = self._used, {}
        moments = [(moment, key) for key, moment in used.copy().items()]
        db.executemany("UPDATE records SET used_at = ? WHERE key = ?", moments)
        db.execute(_DELETE.format("expires_at <= ?"), [self._clock(), _SWEPT])


def _tagged(tags: Collection[str]) -> str:
    each = " INTERSECT ".join(["SELECT record FROM tags WHERE tag = ?"] * len(tags))
    return f"id IN ({each})" if tags else "true"


def _flags(db: sqlite3.Connection) -> frozenset[str]:
    return frozenset(flag for (flag,) in db.execute("SELECT flag FROM flags"))


def _size(db: sqlite3.Connection, kind: str) -> int:
    return int(db.execute("SELECT size FROM sizes WHERE kind = ?", [kind]).fetchone()[0])


def _last_removal(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT max(id) FROM removals").fetchone()[0] or 0)


def _removed_since(db: sqlite3.Connection, invalidation_token: int, tags: frozenset[str]) -> bool:
    since = db.execute("SELECT tags FROM removals WHERE id > ?", [invalidation_token]).fetchall()
    return len(since) >= REMOVALS_REMEMBERED or any(set(row[0].split()) <= tags for row in since)
