"""What an operator does to a store. Only a search by meaning needs a model."""

import asyncio
import difflib
import heapq
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, Self

from semcache_core import transfer
from semcache_core._runtime.vectors import distance
from semcache_core.error_budget.evidence import learn, progress
from semcache_core.error_budget.rule import Observation
from semcache_core.freshness import tags
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.wording import trim
from semcache_core.records import (
    ADOPTED,
    NAME_IN_USE,
    OFF,
    OFF_TENANT,
    TENANT_NAME,
    Entry,
    Sample,
    SampleKind,
    block_record,
    call_tags,
    parsed,
    sample_tags,
    tenant_off_flag,
)
from semcache_core.request.keys import partition
from semcache_core.scope import LABEL, checked
from semcache_core.stats.costs import Costs
from semcache_core.stats.report import LiveReport, LiveStats, live_report
from semcache_core.stats.stats import summarise
from semcache_core.stats.tally import FLUSH_SECONDS, Tally, Window
from semcache_core.stores.client import settle
from semcache_core.stores.contract import Record, Store, Write
from semcache_core.stores.formats import MIGRATED
from semcache_core.types import SetupError, StoreError, strings_in

_CONDITIONS = (
    *("source", "intent", "topic", "entry_id", "model", "question"),
    *("containing", "older_than", "newer_than", "tenant", "user", LABEL),
)


@dataclass(frozen=True)
class Found:
    entry: Entry
    contains_text: bool
    distance: float | None  # None if it has no vector from this embedder


class Switch(NamedTuple):
    """Something that is switched off."""

    kind: Literal["everything", "intent", "tenant", "erased tenant"]
    name: str = ""

    def __str__(self) -> str:
        return {
            "everything": "*",
            "intent": self.name,
            "tenant": f"tenant {self.name}",
            "erased tenant": "an erased tenant",
        }[self.kind]


@dataclass(frozen=True)
class _Selection:
    """The entries that meet some conditions. Tags find them, and the rest is read in each."""

    tags: frozenset[str]
    call_tags: frozenset[str]  # those of the model and the question, which format 1 lacks
    names: frozenset[str]  # of scopes, apart from the usual ones
    containing: str | None
    after: float
    before: float

    @classmethod
    def of(cls, conditions: Mapping[str, object], now: float) -> Self:
        if "sources" in conditions:
            raise SetupError("Did you mean source=? It takes one id.")
        given = dict(conditions)
        before = now - _seconds(given.pop("older_than")) if "older_than" in given else math.inf
        after = now - _seconds(given.pop("newer_than")) if "newer_than" in given else -math.inf
        values = {name: _one(name, value) for name, value in given.items()}
        containing = values.pop("containing", None)
        of_call = call_tags(values.pop("model", None), values.pop("question", None))
        names = frozenset(values.keys() - _CONDITIONS)
        return cls(tags(values), of_call, names, containing, after, before)

    @property
    def by_tags_alone(self) -> bool:
        return (self.containing, self.after, self.before) == (None, -math.inf, math.inf)

    def holds(self, entry: Entry) -> bool:
        return (
            self.after <= entry.created_at <= self.before
            and (not self.call_tags or self.call_tags <= entry.tags())
            and (self.containing is None or _contains(entry, self.containing))
        )


class Operations:
    def __init__(
        self, store: Store, clock: Callable[[], float], embedder: Embedder | None = None
    ) -> None:
        self._store, self._clock, self._embedder = store, clock, embedder
        self._tally = Tally(store, clock)

    def invalidate(self, *, dry_run: bool = False, **conditions: Any) -> int:
        """Remove the entries that meet all conditions, and count them. A dry run only counts.

        A condition is `source`, `intent`, `topic`, `entry_id`, `model`, `question`, `containing`
        (text), `older_than` or `newer_than` (seconds), or any name given to `scope()`. With
        `tenant` alone, the tenant's counts go too, so that nothing keeps its name.
        """
        if not conditions:
            raise SetupError('Say what to invalidate, as in source="doc:1". For all, call clear().')
        selection = _Selection.of(conditions, self._clock())
        with reaching_store(None if dry_run else "invalidate"):
            if dry_run:
                return sum(1 for _ in self._select(selection))
            removed = self._remove(selection, by_source="source" in conditions)
            if conditions.keys() == {"tenant"}:
                tenant = _one("tenant", conditions["tenant"])
                self._store.set_flags(drop=[TENANT_NAME + tenant])
                self._tally.remove("tenant", tenant)
            return removed

    async def ainvalidate(self, **conditions: Any) -> int:
        return await asyncio.to_thread(self.invalidate, **conditions)

    def erase(self, **who: Any) -> int:
        """`invalidate` a `tenant` or a `user`, and rid the store's logs and snapshots of them."""
        if not who or who.keys() - {"tenant", "user", LABEL}:
            raise SetupError("Say whom to erase, with tenant=, user= or both.")
        removed = self.invalidate(**who)
        if self._store.shared:
            time.sleep(2 * FLUSH_SECONDS)  # for the counts that other processes have yet to send
            removed += self.invalidate(**who)
        with reaching_store("The entries are gone, but the rewrite of the store's files"):
            self._store.purge()
        return removed

    def clear(self) -> int:
        """Remove every entry, and the store's list of names in use. Switches and counts stay."""
        with reaching_store("clear"):
            removed = self._store.remove(())
            self._store.set_flags(drop=self._flags(NAME_IN_USE))
            return removed

    def restore(self) -> int:
        """Bring back the entries that the store set aside after a crash, and count them."""
        with reaching_store("restore"):
            return self._store.restore()

    def disable(self, *, intent: str | None = None, tenant: object = None) -> None:
        """Stop serving and storing in every process: for one intent, one tenant or all."""
        flags = _switch(intent, tenant) or [OFF]
        with reaching_store("disable"):
            self._store.set_flags(add=flags)

    def enable(self, *, intent: str | None = None, tenant: object = None) -> None:
        """Undo `disable` for one intent or one tenant or, with neither, every `disable`."""
        flags = _switch(intent, tenant)
        with reaching_store("enable"):
            self._store.set_flags(drop=flags or self._flags(OFF, OFF_TENANT, TENANT_NAME))

    def disabled(self) -> list[str]:
        """What is switched off: intents, "tenant NAME", and "*" for everything."""
        return list(map(str, self.switches()))

    def switches(self) -> list[Switch]:
        """`disabled()`, with each one's kind apart from its name."""
        with reaching_store():
            flags = self._flags(OFF, OFF_TENANT, TENANT_NAME)
        intents = [flag.removeprefix(OFF) for flag in flags if flag.startswith(OFF)]
        known = [flag.removeprefix(TENANT_NAME) for flag in flags if flag.startswith(TENANT_NAME)]
        off = [flag for flag in flags if flag.startswith(OFF_TENANT)]
        if len(known) < len(off):  # one was erased, and its requests since may have named it again
            known += [value for dimension, value in self._tally.totals() if dimension == "tenant"]
        named = {tenant_off_flag(tenant): Switch("tenant", tenant) for tenant in known}
        wide = [Switch("intent", name) if name else Switch("everything") for name in intents]
        tenants = [named.get(flag, Switch("erased tenant")) for flag in off]
        return sorted(wide, key=str) + sorted(tenants, key=str)

    def rule_on(
        self, match: str, observation: str | None = None, *, same: bool, entry_id: str | None = None
    ) -> None:
        """Take a person's verdict on a match. Questions that differ never answer each other."""
        with reaching_store("the verdict"):
            if not same:
                self._store.write([Write(block_record(match, self._clock(), entry_id))])
            if seen := parsed(Observation, observation.encode() if observation else None):
                learn(self._store, [seen.model_copy(update={"wrong": not same})], self._clock())

    def entries(self, limit: int = 100, **conditions: object) -> list[Entry]:
        """Up to so many entries that meet the conditions, which are `invalidate`'s."""
        selection = _Selection.of(conditions, self._clock())
        with reaching_store():
            found = [entry for _, entry in islice(self._select(selection), limit)]
        return sorted(found, key=lambda entry: -entry.created_at)

    def search(self, text: str, limit: int = 10, **conditions: object) -> list[Found]:
        """Entries of any scope that contain the text, then those nearest to it in meaning."""
        selection, text = _Selection.of(conditions, self._clock()), _one("text", text)
        embedder = self._embedder
        vector = embedder(trim(text)) if embedder else None

        def found(record: Record, entry: Entry) -> Found:
            apart = None
            if embedder and vector is not None and record.vector is not None:
                ours = partition(entry.space, embedder.name, len(vector))
                apart = distance(vector, record.vector) if record.partition == ours else None
            return Found(entry, _contains(entry, text), apart)

        with reaching_store():
            every = (found(record, entry) for record, entry in self._select(selection))
            return heapq.nsmallest(
                limit,
                (one for one in every if one.contains_text or one.distance is not None),
                key=lambda one: (
                    not one.contains_text,
                    2 if one.distance is None else one.distance,
                ),
            )

    def samples(self, kind: SampleKind) -> list[Sample]:
        with reaching_store():
            notes = self._store.scan("note", sample_tags(kind))
            return [sample for note in notes if (sample := parsed(Sample, note.body))]

    def export(self, file: str | os.PathLike[str], *, progress: bool = False) -> transfer.Transfer:
        """Write all but the counts to a file of JSON Lines, for `import_` into any store."""
        path = transfer.writable(file)
        with reaching_store("export"):
            return transfer.export(self._store, path, progress)

    def import_(self, file: str | os.PathLike[str], *, progress: bool = False) -> transfer.Transfer:
        """Add what `export` wrote. Of two answers to one request, the newer is kept."""
        export = transfer.check(file, progress)
        with reaching_store("import"):
            return transfer.import_(self._store, export, self._clock(), progress)

    def stats(self, last: Window | None = None) -> LiveStats:
        """The figures of every process on this store: all, or the last "hour", "day" or "week"."""
        counts, entries, learning = self._tally.totals(last), None, []
        with suppress(StoreError), reaching_store():
            entries, learning = self._store.count(), progress(self._store)
        return LiveStats(**vars(summarise(counts, entries, learning)), last=last)

    def report(self, costs: Costs | None = None, *, last: Window | None = None) -> LiveReport:
        """`stats()` with the cost model, and with the text of the worst matches."""
        furthest = sorted(self.samples("match"), key=lambda sample: -sample.distance)
        return live_report(
            self.stats(last), costs, [*self.samples("found wrong"), *furthest], self.disabled()
        )

    def reset_stats(self) -> None:
        with reaching_store("reset_stats"):
            self._tally.remove()

    def close(self) -> None:
        self._tally.flush()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _own_names(self) -> Collection[str]:
        """Scope names that this process knows of, whether or not the store has seen them."""
        return ()

    def _flags(self, *prefixes: str) -> list[str]:
        return [flag for flag in self._store.read([]).flags if flag.startswith(prefixes)]

    def _remove(self, selection: _Selection, *, by_source: bool) -> int:
        tagged = [selection.tags | selection.call_tags] if selection.by_tags_alone else []
        others: list[frozenset[str]] = []
        try:
            self._check_names(selection)
            # Those that the tags miss, or whose older notes they miss.
            within = [selection.tags | {MIGRATED}] if selection.call_tags else []
            if by_source or not tagged:
                within.append(selection.tags | selection.call_tags | (ADOPTED if tagged else set()))
            for _, entry in self._scan(selection, within, set_aside=True):
                others.append(tags({"entry_id": entry.id}))
        finally:  # a server that is down keeps the removal from no other
            removed = self._store.remove(*tagged, *others)
        return removed

    def _select(self, selection: _Selection) -> Iterator[tuple[Record, Entry]]:
        self._check_names(selection)
        older = [selection.tags | {MIGRATED}] if selection.call_tags else []
        return self._scan(selection, [selection.tags | selection.call_tags, *older])

    def _scan(
        self, selection: _Selection, within: Iterable[frozenset[str]], *, set_aside: bool = False
    ) -> Iterator[tuple[Record, Entry]]:
        seen = set()
        scans = (self._store.scan("entry", tagged, set_aside=set_aside) for tagged in within)
        for record in chain.from_iterable(scans):
            entry = parsed(Entry, record.body)
            if entry and entry.id not in seen and selection.holds(entry):
                seen.add(entry.id)
                yield record, entry

    def _check_names(self, selection: _Selection) -> None:
        """A misspelt condition would look as if there were nothing to remove."""
        if not selection.names:
            return
        in_use = [flag.removeprefix(NAME_IN_USE) for flag in self._flags(NAME_IN_USE)]
        known, empty = {*_CONDITIONS, "dry_run", *in_use, *self._own_names()}, True
        # Published answers and those of format 1 have names without a flag.
        entries = self._store.scan("entry", set_aside=True)
        while not selection.names <= known and (record := next(entries, None)):
            entry, empty = parsed(Entry, record.body), False
            known.update(entry.names if entry else ())
        for name in sorted(selection.names - known):
            similar = [other for other in known if abs(len(other) - len(name)) <= 2]
            meant = difflib.get_close_matches(name.lower(), similar, 1, 0.75)
            if meant or not empty:  # an empty store cannot tell which names it will meet
                raise SetupError(
                    f"{name} is not a condition, nor a scope name that this store has seen. "
                    + (f"Did you mean {meant[0]}?" if meant else f"Use {', '.join(sorted(known))}.")
                )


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


def _switch(intent: str | None, tenant: object) -> list[str]:
    if tenant is None:
        return [] if intent is None else [OFF + _one("intent", intent)]
    if intent is not None:
        raise SetupError("The kill switch takes an intent or a tenant, not both.")
    name = _one("tenant", tenant)
    return [tenant_off_flag(name), TENANT_NAME + name]


def _one(name: str, given: object) -> str:
    if isinstance(value := checked({name: given})[name], list):
        raise SetupError("Give one value for each name, and call again for the next.")
    return str(value)


def _seconds(age: object) -> float:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and 0 <= seconds < math.inf
    ):
        raise SetupError(f"An age is a number of seconds or a timedelta, not {age!r}.")
    return seconds


def _contains(entry: Entry, text: str) -> bool:
    wanted = " ".join(text.casefold().split())
    texts = strings_in([entry.question, entry.answer])
    return any(wanted in " ".join(held.casefold().split()) for held in texts)
