"""`warm`: publishes approved answers from a file."""

import os
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed, tracked
from semcache_core.matching.wording import canonical
from semcache_core.tools.tables import ANSWER, QUESTION, Names, Row, plain_name, read_rows
from semcache_core.types import SetupError

_NAMES = ("tenant", "user", "locale", "language", "plan")
_CONTENT = ("question", "answer", "source")


@dataclass(frozen=True, repr=False)
class Warming(Displayed):
    rows: int
    published: int
    repeats: int  # of a question; its last answer counts
    too_rare: int
    refused: list[str]  # each with its line and cause


def warm(
    cache: SemanticCache,
    file: str | os.PathLike[str],
    *,
    top: int | None = None,
    ttl: float | None = None,
    columns: Mapping[str, str] | None = None,
    ignore: Collection[str] = (),
    progress: bool = True,
    **names: Any,
) -> Warming:
    """Publish each row's answer, or only those of the `top` most frequent questions.

    A row is for the scopes that have `names`, and its own tenant, user, locale, language or plan.
    `columns` names other columns, as in `{"question": "title", "region": "area"}`; any field but
    question, answer and source is a scope name. A column that is not used must be in `ignore`.
    """
    named = {field: [column] for field, column in (columns or {}).items()}
    ignored = {
        plain_name(name) or name for name in ([ignore] if isinstance(ignore, str) else ignore)
    }
    usual = {
        name: [column for column in (name, f"{name}_id") if plain_name(column) not in ignored]
        for name in (*_NAMES, "source")
        if name not in named
    }
    required: Names = {"question": QUESTION, "answer": ANSWER, **named}
    rows = read_rows(Path(file), required, usual, progress=progress)
    _refuse_unknown(rows, ignored)
    private = {name for row in rows for name in ("tenant", "user") if name in row.cells}
    latest: dict[object, Row] = {}
    counts: Counter[object] = Counter()
    for row in rows:
        key = canonical(row.cells["question"][:1000]), *_audience(row).items()
        latest[key] = row
        counts[key] += 1
    chosen, refused = [latest[k] for k, _ in counts.most_common(top)], []
    for row in tracked(chosen, "Publishing", progress):
        cells, own = row.cells, _audience(row)
        try:
            if row.nested:
                raise SetupError(f"its {row.nested[0]} is a list or an object, not one value.")
            if blank := private - cells.keys():
                raise SetupError(
                    f"other rows name a {min(blank)}, so this one would reach them all."
                )
            if clash := [name for name in own if str(names.get(name, own[name])) != own[name]]:
                raise SetupError(f"its {clash[0]} is not the one that was given.")
            cache.publish(
                cells["question"],
                cells["answer"],
                sources=cells.get("source", ()),
                ttl=ttl,
                **names | own,
            )
        except SetupError as error:
            refused.append(f"{row.where}: {error}")
    return Warming(
        len(rows),
        len(chosen) - len(refused),
        len(rows) - len(latest),
        len(latest) - len(chosen),
        refused,
    )


def _audience(row: Row) -> dict[str, str]:
    return {name: value for name, value in row.cells.items() if name not in _CONTENT}


def _refuse_unknown(rows: Sequence[Row], ignored: set[str]) -> None:
    """Any column might say who an answer is for, so none is passed over in silence."""
    unknown = [
        column
        for column in dict.fromkeys(column for row in rows for column in row.ignored)
        if ignored.isdisjoint(
            plain_name(n) or n for n in accumulate(column.split("."), "{}.{}".format)
        )
    ]
    if unknown:
        first, listed = unknown[0], ", ".join(map(repr, unknown[:10]))
        raise SetupError(
            f"Nothing was published: warm does not understand {listed}, "
            "which may say who an answer is for. If it does, give it a scope name, as in "
            f"--column {shlex.quote(f'tenant={first}')} (columns= in Python). If not, pass "
            f"--ignore {shlex.quote(first)} (ignore= in Python)."
        )
