"""What an operator does to a store. None of it needs a model."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Self, TypeVar

from pydantic import BaseModel

from semcache_core.error_budget.fitting import learn
from semcache_core.error_budget.progress import progress
from semcache_core.error_budget.signals import Observation
from semcache_core.freshness import tags
from semcache_core.records import (
    ADOPTED,
    OFF,
    SLOTS,
    Entry,
    Sample,
    SampleKind,
    block_record,
    off_flag,
    parsed,
    sample_tags,
)
from semcache_core.scope import checked
from semcache_core.stats.costs import Costs
from semcache_core.stats.report import LiveReport, LiveStats, live_report
from semcache_core.stats.stats import summarise
from semcache_core.stats.tally import Tally
from semcache_core.stores.client import settle
from semcache_core.stores.contract import Record, Store, Write
from semcache_core.types import SetupError, StoreError

M = TypeVar("M", bound=BaseModel)


class Operations:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        self._tally = Tally(store)

    def invalidate(self, **conditions: object) -> int:
        """Remove the entries that meet all conditions, and count them.

        A condition is `source`, `intent`, `topic`, `entry_id` or any name given to `scope()`.
        """
        if not conditions:
            raise SetupError('Say what to invalidate, as in source="doc:1". For all, call clear().')
        with reaching_store("invalidate"):
            tagged = _tags(conditions)
            adopted = []
            with suppress(Exception):  # a server that is down keeps the removal from no other
                adopted = _parsed(Entry, self._store.scan("entry", tagged | ADOPTED))
            removed = self._store.remove(tagged)
            for entry in adopted if "source" in conditions else ():
                self._store.remove(tags({"entry_id": entry.id}))  # its older notes
            return removed

    async def ainvalidate(self, **conditions: object) -> int:
        return await asyncio.to_thread(self.invalidate, **conditions)

    def clear(self) -> int:
        """Remove every entry, of every scope. The kill switch and the statistics stay."""
        with reaching_store("clear"):
            return self._store.remove(())

    def disable(self, *, intent: str | None = None) -> None:
        """Stop serving and storing, for one intent or for all, in every process on this store."""
        with reaching_store("disable"):
            self._store.set_flags(add=[off_flag(intent)])

    def enable(self, *, intent: str | None = None) -> None:
        """Undo `disable` for one intent or, with no intent, every `disable`."""
        with reaching_store("enable"):
            flags = self._store.read([]).flags if intent is None else [off_flag(intent)]
            self._store.set_flags(drop=[flag for flag in flags if flag.startswith(OFF)])

    def disabled(self) -> list[str]:
        """The intents that are switched off; "*" is all of them."""
        with reaching_store():
            flags = self._store.read([]).flags
        return sorted(flag.removeprefix(OFF) or "*" for flag in flags if flag.startswith(OFF))

    def rule_on(self, match: str, observation: str | None = None, *, same: bool) -> None:
        """Take a person's verdict on a match. Questions that differ never answer each other."""
        with reaching_store("the verdict"):
            if not same:
                self._store.write([Write(block_record(match, self._clock()))])
            if seen := parsed(Observation, observation.encode() if observation else None):
                learn(self._store, [seen.model_copy(update={"wrong": not same})], self._clock())

    def entries(self, limit: int = 100, /, **conditions: object) -> list[Entry]:
        """Entries that meet the conditions, which are `invalidate`'s."""
        with reaching_store():
            found = _parsed(Entry, islice(self._store.scan("entry", _tags(conditions)), limit))
        return sorted(found, key=lambda entry: -entry.created_at)

    def samples(self, kind: SampleKind) -> list[Sample]:
        with reaching_store():
            return _parsed(Sample, islice(self._store.scan("note", sample_tags(kind)), SLOTS))

    def stats(self) -> LiveStats:
        """The figures of every process on this store."""
        entries, learning = None, []
        with suppress(StoreError), reaching_store():
            entries, learning = self._store.count(), progress(self._store)
        return LiveStats(**vars(summarise(self._tally.totals(), entries, learning)))

    def report(self, costs: Costs | None = None) -> LiveReport:
        """`stats()` with the cost model, and with the text of the worst matches."""
        furthest = sorted(self.samples("match"), key=lambda sample: -sample.distance)
        return live_report(
            self.stats(), costs, [*self.samples("found wrong"), *furthest], self.disabled()
        )

    def reset_stats(self) -> None:
        self._tally.flush()
        with reaching_store("reset_stats"):
            self._store.remove_counts()

    def close(self) -> None:
        self._tally.flush()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@contextmanager
def reaching_store(change: str | None = None) -> Iterator[None]:
    settle()  # an operator's act comes after the requests that have returned
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        what = f"{change} may not have taken effect" if change else "The store cannot be read"
        raise StoreError(f"{what}: {error}") from error


def _tags(conditions: Mapping[str, object]) -> frozenset[str]:
    values = checked(conditions)
    if "sources" in values:
        raise SetupError("Did you mean source=? It takes one id.")
    if any(isinstance(value, list) for value in values.values()):
        raise SetupError("Give one value for each name, and call again for the next.")
    return tags(values)


def _parsed(kind: type[M], records: Iterable[Record]) -> list[M]:
    return [found for record in records if (found := parsed(kind, record.body))]
