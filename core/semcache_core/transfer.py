"""Copies a store's records to JSON Lines and back, with their vectors, so no model is needed."""

import base64
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from semcache_core._runtime.vectors import Vector, unit
from semcache_core.display import Displayed, tracked
from semcache_core.records import Entry, parsed
from semcache_core.stores.contract import Record, Store, Write
from semcache_core.types import SetupError

_BATCH = 50  # Redis indexes each vector as it is written, and serves nobody meanwhile
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]


@dataclass(frozen=True, repr=False)
class Transfer(Displayed):
    entries: int
    published: int  # of those entries
    skipped: int  # corrupt, expired, or no newer than the store's own


@dataclass(frozen=True)
class Checked(os.PathLike[str]):
    """An export that has been read through, so that a bad file changes nothing."""

    path: Path
    lines: int

    def __fspath__(self) -> str:
        return str(self.path)


class _Line(BaseModel, extra="forbid"):
    """One flag, note or entry. Each line stands alone, so a file may be filtered by line."""

    format: Literal[2]
    flag: str | None = None
    note: str | None = None
    entry: Entry | None = None
    pinned: bool = False
    expires_at: FiniteFloat = 0
    key: _Digest = ""
    tags: list[_Digest] = []
    partition: _Digest | None = None
    vector: str | None = None  # little-endian float32, in base64

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if [self.flag, self.note, self.entry].count(None) != 2:
            raise ValueError("a line holds one flag, note or entry")
        if self.flag is None and not (self.key and self.expires_at):
            raise ValueError("a record needs its key and its expiry")
        if (self.partition is None) != (self.vector is None):
            raise ValueError("a vector needs its partition")
        self._decoded()
        return self

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """None for a corrupt entry."""
        entry = parsed(Entry, record.body) if record.kind == "entry" else None
        if record.kind == "entry" and not entry:
            return None
        vector = None if record.vector is None else record.vector.astype("<f4").tobytes()
        return cls.model_construct(
            format=2,
            note=None if entry else record.body.decode(errors="replace"),
            entry=entry,
            pinned=record.pinned,
            expires_at=record.expires_at,
            key=record.key,
            tags=sorted(record.tags),
            partition=record.partition if vector else None,
            vector=base64.b64encode(vector).decode() if vector else None,
        )

    def record(self) -> Record:
        entry = self.entry
        return Record(
            self.key,
            "entry" if entry else "note",
            (entry.model_dump_json() if entry else self.note or "").encode(),
            frozenset(self.tags).union(entry.tags() if entry else ()),
            entry.expires_at if entry else self.expires_at,
            self.partition,
            self._decoded(),
            self.pinned,
        )

    def _decoded(self) -> Vector | None:
        if self.vector is None:
            return None
        return unit(np.frombuffer(base64.b64decode(self.vector, validate=True), "<f4"))


def export(store: Store, path: Path, progress: bool) -> Transfer:
    """Entries come last, so that a file cut short never has one without its blocked matches."""
    done: Counter[str] = Counter()
    # An earlier export is replaced only by a whole one.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            for line in tracked(_lines_of(store), "Exporting", progress):
                if line:
                    file.write(line.model_dump_json(exclude_defaults=True) + "\n")
                if not line or line.entry:
                    done[_counted(line)] += 1
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    return _transfer(done)


def writable(file: str | os.PathLike[str]) -> Path:
    path = Path(file).expanduser().resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise SetupError(f"{file} is not a plain file, or its folder does not exist.")
    if path.exists():
        with path.open("rb") as existing:
            if existing.read(6) == b"SQLite":
                raise SetupError(f"{file} is a database. Name another file to write.")
    return path


def check(file: str | os.PathLike[str], progress: bool) -> Checked:
    if isinstance(file, Checked):
        return file
    path = Path(file).expanduser()
    if path.exists() and not path.is_file():  # a pipe would be empty at the second reading
        raise SetupError(f"{path} is not a plain file. Save the export to one first.")
    return Checked(path, sum(1 for _ in tracked(_lines_in(path), "Checking", progress)))


def import_(store: Store, file: Checked, now: float, progress: bool) -> Transfer:
    done: Counter[str] = Counter()
    # One for each shard, from the start: an invalidation during the import holds for all of it.
    tokens = {digit: store.read([digit * 32]).invalidation_token for digit in "0123456789abcdef"}
    lines = iter(tracked(_lines_in(file.path), "Importing", progress, file.lines))
    while batch := list(islice(lines, _BATCH)):
        if flags := [line.flag for line in batch if line.flag is not None]:
            store.set_flags(add=flags)
        records = [line for line in batch if line.flag is None]
        fresh = _newer(store, records, now)
        taken = store.write([Write(line.record(), tokens[line.key[0]]) for line in fresh])
        written = [line for line, took in zip(fresh, taken, strict=True) if took and line.entry]
        done.update(map(_counted, written))
        done["skipped"] += sum(line.entry is not None for line in records) - len(written)
    return _transfer(done)


def _newer(store: Store, lines: Sequence[_Line], now: float) -> list[_Line]:
    """Those that are alive, and would not replace something newer."""
    held = store.read([line.key for line in lines]).bodies

    def wanted(line: _Line) -> bool:
        if not line.entry:
            return line.expires_at > now and (line.pinned or line.key not in held)
        own = parsed(Entry, held.get(line.key))
        outdone = own and own.expires_at > now and own.created_at >= line.entry.created_at
        return line.entry.expires_at > now and not outdone

    return list(filter(wanted, lines))


def _lines_of(store: Store) -> Iterator[_Line | None]:
    yield from (_Line(format=2, flag=flag) for flag in sorted(store.read([]).flags))
    yield from map(_Line.of, store.scan("note"))
    yield from map(_Line.of, store.scan("entry"))


def _lines_in(path: Path) -> Iterator[_Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(file, 1):
                try:
                    if text.strip():
                        yield _Line.model_validate_json(text)
                except ValidationError as error:
                    problem = error.errors()[0]
                    cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
                    raise SetupError(
                        f"{path}, line {number} is not as `semcache export` writes it ({cause}). "
                        "To load questions and answers of your own, use `semcache warm`."
                    ) from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text, as `semcache export` writes it.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from error


def _counted(line: _Line | None) -> str:
    return "skipped" if not line else "published" if line.pinned else "own"


def _transfer(done: Counter[str]) -> Transfer:
    return Transfer(done["own"] + done["published"], done["published"], done["skipped"])
