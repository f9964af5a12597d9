"""Reads named columns from CSV and TSV files as people and spreadsheets save them."""

import csv
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50


def read_table(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the named cells of each row. A row that lacks one is an error, never dropped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8. Save it as CSV UTF-8.") from error
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for line in islice(reader, _LINES_ABOVE_HEADER):
            header = [cell.strip().lower() for cell in line]
            if not set(columns) <= set(header):
                continue
            rows = []
            for row in reader:
                cells = [cell.strip() for cell in row]
                if not any(cells):
                    continue
                where = f"{path}, line {reader.line_num}"
                if any(cells[len(header) :]):
                    raise ValueError(f"{where}: more cells than columns. Quote {separator!r}.")
                named = dict(zip(header, cells, strict=False))
                if missing := [column for column in columns if not named.get(column)]:
                    raise ValueError(f"{where}: no value for {', '.join(missing)}.")
                rows.append(tuple(named[column] for column in columns))
            return rows
    raise ValueError(f"{path} has no header with the columns {', '.join(columns)}.")
