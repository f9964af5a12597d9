"""The format of our own stores, and what a record of format 1 becomes in it."""

import json
from dataclasses import replace

from semcache_core._runtime.digests import digest
from semcache_core.stores.contract import Record
from semcache_core.types import SetupError

FORMAT = 2
MIGRATED = digest("semcache", "migrated")  # marks entries that lack the tags added since format 1


def check_format(found: int, store: str) -> None:
    if found != FORMAT:
        raise SetupError(
            f"{store} has store format {found}, and this version uses format {FORMAT}. "
            "Upgrade safe-semcache, or name another store."
        )


def upgraded(record: Record) -> tuple[Record, set[str]]:
    """The record, and the flags that its request would set today: one for each name in use."""
    if record.body == b"wrong":  # a blocked match
        return replace(record, pinned=True), set()
    if record.kind == "entry":
        record = replace(record, tags=record.tags | {MIGRATED})
    try:
        entry = json.loads(record.body)
        if entry["reusable_because"] == "published":
            return replace(record, pinned=True), set()
        return record, {f"name:{name}" for name in entry["names"] if name != "asked_by"}
    except (ValueError, LookupError, TypeError):  # bookkeeping, or corrupt
        return record, set()
