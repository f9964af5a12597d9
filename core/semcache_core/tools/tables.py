"""Reads named columns from CSV, TSV and JSON, as people and spreadsheets save them."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, product
from operator import eq
from pathlib import Path

from semcache_core.display import tracked

Names = Mapping[str, Sequence[str]]  # each field, and the column names that it may go by
_Cells = list[tuple[str, object]]  # a list, since two columns may have one name
_Places = list[tuple[str, int]]  # each field with each of its columns, the preferred first
QUESTION = ("question", "text", "prompt", "query")
ANSWER = ("answer", "response")
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # no separator: a comma is then part of the text
_LINES_ABOVE_HEADER = 50
_MOST_BYTES = 500_000_000
_MOST_NAMED = 10
_MOST_SHARED = 50_000


class BadFile(ValueError):
    """The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    cells: dict[str, str]  # an optional field that is blank is left out
    ignored: tuple[str, ...]  # its other columns and nested fields, such as "metadata.team"
    nested: tuple[str, ...]  # the fields that held a list or an object, and are given as JSON


def read_table(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    rows = read_rows(path, {column: [column] for column in columns})
    return [tuple(row.cells[column] for column in columns) for row in rows]


def read_rows(
    path: Path, required: Names, optional: Names | None = None, *, progress: bool = False
) -> list[Row]:
    """A row that cannot be read is an error, never dropped."""
    lines = _lines(path)
    fields = {k: list(map(plain_name, v)) for k, v in {**required, **(optional or {})}.items()}
    known = {name for names in fields.values() for name in names}
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    is_array = is_json and next(filter(None, map(str.strip, lines)), "").startswith("[")
    lines = _array_as_lines(path, lines) if is_array else lines
    records = _objects(lines, known) if is_json else _records(path, lines, required)
    # A log repeats its columns and most of its texts, so each is worked out, or kept, once.
    places = lru_cache(1000)(partial(_places, fields))
    shared = lru_cache(_MOST_SHARED)(lambda text: text)
    rows, problems = [], []
    for number, record in tracked(records, "Reading", progress, len(lines)):
        where = f"{path}, {'item' if is_array else 'line'} {number}"
        if isinstance(record, str):
            problems.append(f"{where}: {record}")
            continue
        rows.append(row := _row(where, record, places, shared))
        if missing := [required[field][0] for field in required if field not in row.cells]:
            problems.append(f"{where}: no value for {', '.join(missing)}.")
    refuse(problems or ([] if rows else [f"{path} has no rows."]))
    return rows


def _places(fields: Names, *columns: str) -> _Places:
    plain = list(enumerate(map(plain_name, columns)))
    return [
        (field, place)
        for field, names in fields.items()
        for name in names
        for place, column in plain
        if column == name
    ]


def _row(
    where: str, record: _Cells, places: Callable[..., _Places], shared: Callable[[str], str]
) -> Row:
    """A field takes the first of its columns that has a value. One that differs is ignored."""
    cells, nested, used = {}, [], set()
    for field, place in places(*[name for name, _ in record]):
        text = _text(value := record[place][1])
        if text and field not in cells:
            cells[field] = shared(text)
            nested += [field] * isinstance(value, (list, dict))
        if not text or text == cells[field]:
            used.add(place)
    ignored = tuple([shared(name) for at, (name, _) in enumerate(record) if at not in used])
    return Row(where, cells, ignored, tuple(nested))


def unify(rows: Sequence[Row], field: str) -> None:
    """Give a category one spelling, its commonest, however it was typed in each row."""

    def plain(value: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")

    counts = Counter(row.cells[field] for row in rows if field in row.cells)
    usual = {plain(value): value for value in sorted(counts, key=lambda v: (counts[v], v))}
    spellings = {value: usual[plain(value)] for value in counts}
    for row in rows:
        if field in row.cells:
            row.cells[field] = spellings[row.cells[field]]


def refuse(problems: Sequence[str]) -> None:
    if problems:
        more = len(problems) - _MOST_NAMED
        raise BadFile("\n".join([*problems[:_MOST_NAMED], *[f"... and {more} more."] * (more > 0)]))


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadFile(f"{path} is over {_MOST_BYTES // 10**6} MB. Take a sample of it.")
        with path.open(encoding="utf-8-sig") as file:
            return list(file)
    except UnicodeDecodeError as error:
        raise BadFile(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except OSError as error:
        raise BadFile(f"{path} cannot be read: {error.strerror}.") from error


def _objects(lines: list[str], known: Collection[str]) -> Iterator[tuple[int, _Cells | str]]:
    def flat(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
        for key, value in fields.items():
            if isinstance(value, dict) and plain_name(prefix + key) not in known:
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, list(flat(json.loads(line)))
        except (ValueError, AttributeError, RecursionError):
            yield number, "not a JSON object. JSON Lines has one whole object on each line."


def _array_as_lines(path: Path, lines: list[str]) -> list[str]:
    try:
        return list(map(json.dumps, json.loads("".join(lines))))
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path} opens as a JSON array, but is not one: {error}.") from error


def _records(path: Path, lines: list[str], required: Names) -> Iterator[tuple[int, _Cells | str]]:
    separator, start, header = _find_header(path, lines, required)
    plain = list(map(plain_name, header))
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    done = start
    try:
        for row in reader:
            own = lines[done : start + reader.line_num]
            cells = [cell.strip() for cell in _checked(row, own, separator, len(header))]
            if any(cells[len(header) :]):
                yield done + 1, f"more cells than columns. Quote text that holds {separator!r}."
            elif any(cells) and not _is_header(cells, plain):
                named = enumerate(zip(header, cells, strict=False), 1)
                yield (
                    done + 1,
                    [(n or f"column {at}", cell) for at, (n, cell) in named if n or cell],
                )
            done += len(own)
    except csv.Error as error:
        yield done + 1, f"a quote is not closed, or a cell is too long ({error})."


def _is_header(cells: list[str], plain: list[str]) -> bool:
    """Files that were joined repeat it. The first cell nearly always tells."""
    return len(cells) >= len(plain) and all(map(eq, map(plain_name, cells), plain))


def _checked(row: list[str], lines: list[str], separator: str, columns: int) -> list[str]:
    """Raises where a stray quote has swallowed the rest of its line, or the rows below."""
    if len(lines) == 1 and '"' not in lines[0]:
        return row
    telling = columns > (2 if separator == "," else 1)  # prose often has one comma to a line
    if telling and len(lines) > 1 and all(x.count(separator) == columns - 1 for x in lines):
        raise csv.Error("each of its lines looks like a row")
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        if len(lines) > 1 or "end of data" in str(error):
            raise
    # A cell that merely starts with a quotation is as typed, if its line has no separator to hide.
    typed = lines[0].split(separator)
    return typed if separator != "," and len(typed) == len(row) else row


def _find_header(path: Path, lines: list[str], required: Names) -> tuple[str, int, list[str]]:
    opening = list(enumerate(islice(lines, _LINES_ABOVE_HEADER), 1))
    # A line of one word may be a title, so it is the header only if no other is.
    for separators, least in [(_SEPARATORS, 2), (_ONE_COLUMN, 1)]:
        for (number, line), separator in product(opening, separators):
            cells = next(
                csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True), []
            )
            header = [cell.strip() for cell in cells]
            while header and not header[-1]:
                header.pop()
            plain = list(map(plain_name, header))
            found = [
                next((n for n in map(plain_name, names) if n in plain), "")
                for names in required.values()
            ]
            if all(found) and len(cells) >= least:
                if twice := [name for name in found if plain.count(name) > 1]:
                    raise BadFile(f"{path}, line {number}: two columns are named {twice[0]}.")
                return separator, number, header
    wanted = ", ".join(names[0] for names in required.values())
    raise BadFile(f"{path} has no header with the columns {wanted}. Rename them, or name yours.")


@lru_cache(1000)
def plain_name(column: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", column).lower()


def _text(value: object) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)
