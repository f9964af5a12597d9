"""The store's contract in SQL, with a copy of the vectors in NumPy to search."""

import json
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from semcache_core._runtime.vectors import Vector, tidy
from semcache_core.stores.contract import (
    REMOVALS_REMEMBERED,
    Kind,
    Neighbour,
    Record,
    Snapshot,
    Store,
    Write,
)
from semcache_core.stores.sqlite.database import Database

_SWEPT = 1000  # expired records in one transaction
_PAGE = 200
_COMMON = 5000  # a tag with more records than this is not counted to the end
_EXACT_ROWS, _LEAST_DIMENSIONS, _SHORTLIST, _SORTED_FIRST = 12_000, 256, 1000, 32
_DELETE = "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE {} LIMIT ?)"
_LIST = "(SELECT value FROM json_each(?))"
_READ = (
    "SELECT NULL, max(id) FROM removal_log UNION ALL SELECT flag, NULL FROM flags UNION ALL "
    "SELECT key, CAST(body AS BLOB) FROM (VALUES (''){}) CROSS JOIN records ON key = column1"
)


class SQLiteStore(Store):
    def __init__(self, path: Path | None, max_entries: int, clock: Callable[[], float]) -> None:
        self._database = Database(path)
        self.shared = path is not None
        self._max_entries = max_entries
        self._clock = clock
        self._matrices: dict[str, Matrix] = {}
        self._loaded = 0
        self._used: dict[str, float] = {}  # saved with the next write, so a hit takes no lock

    def read(self, keys: Sequence[str]) -> Snapshot:
        with self._database.transaction() as db:
            return self._snapshot(db.execute(_reading(len(keys)), keys).fetchall())

    def read_within(self, keys: Sequence[str], seconds: float) -> Snapshot | None:
        rows = self._database.query_within(seconds, _reading(len(keys)), keys)
        return self._snapshot(rows) if rows else None

    def nearest(self, partitions: Sequence[str], vector: Vector, count: int) -> list[Neighbour]:
        with self._database.transaction() as db:
            if self._loaded > 2 * (_size(db, "entry") + _size(db, "note")) + 1000:  # mostly dead
                self._matrices, self._loaded = {}, 0
            found = [n for name in partitions for n in self._search(db, name, vector, count)]
        return sorted(found, key=lambda neighbour: neighbour.distance)[:count]

    def write(self, writes: Sequence[Write]) -> list[bool]:
        with self._database.transaction(write=True) as db:
            self._tidy(db)
            return [self._insert(db, write) for write in writes]

    def remove(self, *selections: Collection[str], keys: Collection[str] = ()) -> int:
        with self._database.transaction(write=True) as db:
            logged = [(" ".join(tags),) for tags in selections[-REMOVALS_REMEMBERED:]]
            db.executemany("INSERT INTO removal_log VALUES (NULL, ?)", logged)
            forgotten = _last_removal(db) - REMOVALS_REMEMBERED
            db.execute("DELETE FROM removal_log WHERE id <= ?", [forgotten])
            before = _live_entries(db, now := self._clock())
            for tags in selections:
                ids, values = _tagged(db, tags)
                db.execute(f"DELETE FROM records WHERE id IN ({ids})", values)
            db.execute(f"DELETE FROM records WHERE key IN {_LIST}", [json.dumps(list(keys))])
            removed = before - _live_entries(db, now)
        self.purge()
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
            return _live_entries(db, self._clock())

    def scan(
        self, kind: Kind, tags: Collection[str] = (), *, set_aside: bool = False
    ) -> Iterator[Record]:
        """Newest first."""
        with self._database.transaction() as db:
            query, values = _tagged(db, tags)
            ids = sorted((id_ for (id_,) in db.execute(query, values)), reverse=True)
        query = (
            "SELECT key, CAST(body AS BLOB), expires_at, partition, CAST(vector AS BLOB), pinned, "
            "(SELECT json_group_array(tag) FROM tags WHERE record = records.id) FROM records "
            f"WHERE id IN {_LIST} AND +kind = ? AND +expires_at > ? ORDER BY id DESC"
        )
        for start in range(0, len(ids), _PAGE):
            with self._database.transaction() as db:
                page = json.dumps(ids[start : start + _PAGE])
                rows = db.execute(query, [page, kind, self._clock()]).fetchall()
            for key, body, expires_at, partition, blob, pinned, own in rows:
                vector = np.frombuffer(blob, np.float32, len(blob) // 4) if blob else None
                labels = frozenset(json.loads(own))
                yield Record(key, kind, body, labels, expires_at, partition, vector, bool(pinned))

    def add_counts(
        self, amounts: Mapping[str, float], period: str = "", expires_at: float | None = None
    ) -> None:
        query = (
            "INSERT INTO counts VALUES (?, ?, ?, ?) "
            "ON CONFLICT (period, name) DO UPDATE SET amount = amount + excluded.amount"
        )
        with self._database.transaction(write=True) as db:
            self._tidy(db)  # counts come with any traffic, even if nothing is stored
            db.execute("DELETE FROM counts WHERE expires_at <= ?", [self._clock()])
            db.executemany(query, [(period, *count, expires_at) for count in amounts.items()])

    def counts(self, periods: Collection[str] = ("",)) -> dict[str, float]:
        query = (
            f"SELECT name, sum(amount) FROM counts WHERE period IN {_LIST} "
            "AND coalesce(expires_at > ?, true) GROUP BY name"
        )
        with self._database.transaction() as db:
            return dict(db.execute(query, [json.dumps(list(periods)), self._clock()]))

    def remove_counts(self, prefix: str = "") -> None:
        with self._database.transaction(write=True) as db:
            db.execute("DELETE FROM counts WHERE substr(name, 1, ?) = ?", [len(prefix), prefix])
        self.purge()
        self._database.scrub()  # their names may be a tenant's

    def purge(self) -> None:
        self._database.scrub()

    def close(self) -> None:
        self._database.close()
        self._matrices = {}

    def _snapshot(self, rows: list[Any]) -> Snapshot:
        flags = frozenset([name for name, body in rows[1:] if body is None])
        bodies = {key: body for key, body in rows[1:] if body is not None}
        self._used.update(dict.fromkeys(bodies, self._clock()))
        return Snapshot(str(rows[0][1] or 0), flags, bodies)

    def _search(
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
        return self._search(db, name, vector, count) if gone and len(found) < count else found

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
        excess = _size(db, record.kind, "NOT pinned") + 1 - self._max_entries
        if excess > 0 and not record.pinned:
            oldest = "kind = ? AND pinned = 0 ORDER BY used_at"
            db.execute(_DELETE.format(oldest), [record.kind, excess])
        vector = None if record.vector is None else record.vector.tobytes()
        values = record.key, record.kind, record.expires_at, self._clock(), record.partition
        id_ = db.execute(
            "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
            [*values, vector, record.body, record.pinned],
        ).lastrowid
        db.executemany("INSERT INTO tags VALUES (?, ?)", [(tag, id_) for tag in record.tags])
        return True

    def _tidy(self, db: sqlite3.Connection) -> None:
        """Note which records were read, and delete expired ones."""
        used, self._used = self._used, {}
        moments = [(moment, key) for key, moment in used.copy().items()]
        db.executemany("UPDATE records SET used_at = ? WHERE key = ?", moments)
        db.execute(_DELETE.format("expires_at <= ?"), [self._clock(), _SWEPT])


class Matrix:
    """One partition's vectors in memory.

    A small partition is scanned exactly. In a large one, each vector's signs pick a shortlist, and
    that is scanned exactly.
    """

    def __init__(self, dimensions: int, expected: int) -> None:
        room = _room_for(expected)  # at once, since the allocator would keep each outgrown copy
        self._vectors = np.empty((room, dimensions), np.float32)
        self._ids: list[int] = []
        self._centre: Vector | None = None
        self._signs = np.empty((-(-dimensions // 64), room), np.uint64)  # a column each
        self.last_id = 0

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Sequence[int], vectors: Vector) -> None:
        start, end = len(self), len(self) + len(ids)
        if end > len(self._vectors):
            room = _room_for(end)
            self._vectors = np.pad(self._vectors, [(0, room - len(self._vectors)), (0, 0)])
            self._signs = np.pad(self._signs, [(0, 0), (0, room - self._signs.shape[1])])
        self._vectors[start:end] = vectors
        self._ids += ids
        self.last_id = ids[-1]
        if self._centre is None and end > _EXACT_ROWS and vectors.shape[1] >= _LEAST_DIMENSIONS:
            self._centre, start = self._vectors[:end].mean(axis=0), 0
        if self._centre is not None:
            self._signs[:, start:end] = self._signs_of(self._vectors[start:end]).T

    def discard(self, rows: Sequence[int]) -> None:
        for row in sorted(rows, reverse=True):
            last, id_ = len(self) - 1, self._ids.pop()
            if row < last:
                self._ids[row], self._vectors[row] = id_, self._vectors[last]
                self._signs[:, row] = self._signs[:, last]

    def by_distance(self, vector: Vector) -> Iterator[tuple[int, int, float]]:
        """Rows with their ids, nearest first. Few are sorted unless more are asked for."""
        if self._centre is None or len(self) <= _EXACT_ROWS:
            rows, among = np.arange(len(self)), self._vectors[: len(self)]
        else:
            among = self._vectors[rows := self._shortlist(vector)]
        distances = 1 - np.vecdot(among, vector)  # `@` would keep a thread spinning on every core
        order = np.argpartition(distances, min(_SORTED_FIRST, len(rows) - 1)) if len(rows) else rows
        for part in (order[:_SORTED_FIRST], order[_SORTED_FIRST:]):
            for place in part[np.argsort(distances[part])]:
                yield int(row := rows[place]), self._ids[row], tidy(float(distances[place]))

    def _shortlist(self, vector: Vector) -> NDArray[np.intp]:
        unlike = np.zeros(len(self), np.uint16)
        for column, word in zip(self._signs, self._signs_of(vector[None])[0], strict=True):
            unlike += np.bitwise_count(column[: len(self)] ^ word)
        limit = np.searchsorted(np.bincount(unlike).cumsum(), _SHORTLIST)
        return np.flatnonzero(unlike <= limit)

    def _signs_of(self, vectors: Vector) -> NDArray[np.uint64]:
        assert self._centre is not None
        bits = np.zeros((len(vectors), 64 * len(self._signs)), bool)
        bits[:, : vectors.shape[1]] = vectors > self._centre
        return np.packbits(bits, axis=1).view(np.uint64)


@lru_cache
def _reading(keys: int) -> str:
    return _READ.format(", (?)" * keys)


def _room_for(rows: int) -> int:
    return rows + rows // 4


def _tagged(db: sqlite3.Connection, tags: Collection[str]) -> tuple[str, list[str]]:
    """A query for the ids of the records with all the tags. It reads only the rarest tag's."""
    if not tags:
        return "SELECT id FROM records", []
    size = f"SELECT count(*) FROM (SELECT 1 FROM tags WHERE tag = ? LIMIT {_COMMON})"
    also = " AND EXISTS (SELECT 1 FROM tags WHERE tag = ? AND record = rarest.record)"
    return (
        "SELECT record FROM tags AS rarest WHERE tag = ?" + also * (len(tags) - 1),
        sorted(tags, key=lambda tag: db.execute(size, [tag]).fetchone()),
    )


def _flags(db: sqlite3.Connection) -> frozenset[str]:
    return frozenset(flag for (flag,) in db.execute("SELECT flag FROM flags"))


def _size(db: sqlite3.Connection, kind: Kind, where: str = "true") -> int:
    query = f"SELECT total(size) FROM sizes WHERE kind = ? AND {where}"
    return int(db.execute(query, [kind]).fetchone()[0])


def _live_entries(db: sqlite3.Connection, now: float) -> int:
    query = "SELECT count(*) FROM records WHERE expires_at <= ? AND +kind = 'entry'"
    return _size(db, "entry") - int(db.execute(query, [now]).fetchone()[0])


def _last_removal(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT max(id) FROM removal_log").fetchone()[0] or 0)


def _removed_since(db: sqlite3.Connection, token: int, tags: frozenset[str]) -> bool:
    since = db.execute("SELECT tags FROM removal_log WHERE id > ?", [token]).fetchall()
    return len(since) >= REMOVALS_REMEMBERED or any(set(row[0].split()) <= tags for row in since)
