"""`warm`: publishes approved answers from a file."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from semcache_core.cache import SemanticCache
from semcache_core.display import Displayed
from semcache_core.matching.wording import canonical
from semcache_core.tools.replay import QUESTION
from semcache_core.tools.tables import Row, read_rows
from semcache_core.types import SetupError

_NAMES = ("tenant", "user", "locale", "language", "plan")
_AUDIENCE = re.compile(r"tenant|^org|customer|account|user|client|company|workspace|team|role|acl")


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
    progress: bool = True,
    **names: Any,
) -> Warming:
    """Publish each row's answer, or only those of the `top` most frequent questions.

    A row is for the scopes that have `names`, and its own tenant, user, locale, language or plan.
    """
    optional = {name: [name, f"{name}_id"] for name in (*_NAMES, "source")}
    rows = read_rows(Path(file), {"question": QUESTION, "answer": ["answer", "response"]}, optional)
    if audience := sorted({name for row in rows for name in row.ignored if _AUDIENCE.search(name)}):
        raise SetupError(
            f"The column {audience[0]} may say who an answer is for, and is not understood. "
            "Rename it to tenant or user, or remove it to publish for everyone."
        )
    private = {name for row in rows for name in ("tenant", "user") if name in row.cells}

    def key(row: Row) -> tuple[str | None, ...]:
        return canonical(row.cells["question"][:1000]), *map(row.cells.get, _NAMES)

    latest, counts = {key(row): row for row in rows}, Counter(map(key, rows))
    chosen, refused = [latest[k] for k, _ in counts.most_common(top)], []
    for row in tqdm(chosen, "Publishing", disable=None if progress else True, leave=False):
        cells = row.cells
        try:
            if blank := private - cells.keys():
                raise SetupError(
                    f"other rows name a {min(blank)}, so this one would reach them all."
                )
            own = {name: cells[name] for name in _NAMES if name in cells}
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
