"""Who is asking: the names that partition the cache, and the rules that notice a lost one."""

import os
import weakref
from collections.abc import Collection, Mapping
from enum import Enum
from typing import TypeVar
from uuid import UUID

from semcache_core._runtime.blocks import Block, bindings, bound
from semcache_core._runtime.digests import digest
from semcache_core.types import Bypass, SetupError

T = TypeVar("T")
Value = str | int | float | bool
Names = Mapping[str, Value | list[Value]]

LABEL = "asked_by"  # the one name that marks entries without partitioning them
_NO_NAMES = digest({})
_open: set[Block] = set()  # in any thread
_guards: dict[int, weakref.ref["ScopeGuard"]] = {}


class LostScope(Bypass):
    """The request may not belong to the names that it has. `fix` tells the developer what to do."""

    def __init__(self, rule: str, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.rule = rule
        self.fix = f"requests are bypassed when {reason}. {fix}"


class _Scope(Block):
    def __enter__(self) -> None:
        _open.add(self)
        for reference in _guards.copy().values():
            if guard := reference():
                guard.notice(self.values)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if not self._open:
            _open.discard(self)


def scope(**names: object) -> Block:
    """Keep entries made inside this block apart from those with any other names.

    Blocks nest, and follow a request into the tasks that it starts. Once a name has been used,
    requests without it are bypassed, unless the cache lists it as `optional`.
    """
    return _Scope("names", checked(names))


def current_names() -> dict[str, Value | list[Value]]:
    return bound("names", strays=True)


class ScopeGuard:
    """One cache's rules on names: a name once used is required, and it has one value."""

    def __init__(self, require: Collection[str], optional: Collection[str]) -> None:
        self._require, self._exempt = require, {*optional, LABEL}
        self._in_use: dict[str, object] = {}  # with the first value of each
        self._varied: set[str] = set()
        key = id(self)
        _guards[key] = weakref.ref(self, lambda _: _guards.pop(key, None))
        for block in _open.copy():
            self.notice(block.values)

    def notice(self, names: Names) -> None:
        for name, value in names.items():
            if name not in self._exempt and self._in_use.setdefault(name, value) != value:
                self._varied.add(name)

    def names_for(
        self, carried: Mapping[str, object], labels: Collection[str], *, dry_run: bool
    ) -> Names:
        """The names of `scope()` together with those that a call carries. Raises `Bypass`."""
        given = {name: _carried(name, value) for name, value in carried.items()} if carried else {}
        if given and not dry_run:
            self.notice(given)
        names = self._bound()
        if given or labels or LABEL in names:
            _add(names, given, labels)
        if self._require and (missing := [name for name in self._require if name not in names]):
            raise Bypass(f"the scope lacks {', '.join(missing)}")
        self.insist_on(self._in_use.copy(), names)
        return names

    def guarded(self, names: Collection[str]) -> set[str]:
        return set(names) - self._exempt

    def known(self) -> set[str]:
        return {*self._require, *self._exempt, *self._in_use.copy()}

    def insist_on(self, in_use: Collection[str], names: Names) -> None:
        if in_use and (missing := sorted(self.guarded(in_use) - names.keys())):
            raise LostScope(
                "a name once used is required",
                f"the scope lacks {', '.join(missing)}, which other requests have",
                "If the scope was lost in a thread pool or a generator, carry it across: open "
                "scope() where the call is made, or use contextvars.copy_context().run. If such "
                f'callers have none, give them a value, as in scope({missing[0]}="anonymous"). '
                f"Or pass optional={missing} to the cache, which gives up this protection.",
            )

    def _bound(self) -> dict[str, Value | list[Value]]:
        for binding in bindings("names"):
            if binding.process != os.getpid() and (inherited := self.guarded(binding.values)):
                raise LostScope(
                    "a block holds only in its own process",
                    f"{min(inherited)} was bound before this process was forked",
                    "A pool's worker keeps the scope that it was forked in. Start the workers "
                    "outside any scope(), and open one in the function that they run.",
                )
            if twice := binding.overrides - self._exempt:
                raise LostScope(
                    "a name has one value",
                    f"{min(twice)} is bound to two values at once",
                    "Interleaved generators look like that. End one scope() before you open the "
                    "next, and do not yield inside one.",
                )
            if (varied := self._varied & binding.values.keys()) and not binding.encloses_caller():
                raise LostScope(
                    "a block holds only for the code inside it",
                    f"{min(varied)} was left bound by a paused generator",
                    "Do not yield inside a scope(), or make the call inside that generator.",
                )
        return current_names()


def _add(names: dict[str, Value | list[Value]], given: Names, labels: Collection[str]) -> None:
    askers = [*_listed(names.get(LABEL)), *_listed(given.get(LABEL)), *labels]
    for name, value in partitioning(given).items():
        if str(names.setdefault(name, value)) != str(value):
            raise Bypass(f"the call and scope() disagree on {name}")
    if askers := list(dict.fromkeys(askers)):
        names[LABEL] = askers if len(askers) > 1 else askers[0]


def _carried(name: str, value: object) -> Value | list[Value]:
    try:
        return _checked(name, value)
    except SetupError:
        raise Bypass(f"the call's {name} is empty, not a plain value, or given twice") from None


def _listed(value: Value | list[Value] | None) -> list[Value]:
    return [] if value is None else value if isinstance(value, list) else [value]


def partitioning(names: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in names.items() if name != LABEL}


def shard_key(names: Mapping[str, object]) -> str:
    """Every key of these callers is colocated with this one."""
    return digest(partitioning(names)) if names else _NO_NAMES


def person(names: Mapping[str, object]) -> str | None:
    """A digest of who is asking, if the names say."""
    who = names.get("user", names.get(LABEL))
    who = who[0] if isinstance(who, list) else who
    return None if who is None else digest(str(names.get("tenant")), str(who))


def checked(names: Mapping[str, object]) -> Names:
    return {name: _checked(name, value) for name, value in names.items()}


def _checked(name: str, value: object) -> Value | list[Value]:
    if isinstance(value, list | tuple | set | frozenset) and value:
        return sorted((_single(name, item) for item in value), key=repr)
    return _single(name, value)


def _single(name: str, value: object) -> Value:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, int | float) or (isinstance(value, str) and value.strip()):
        return value
    raise SetupError(
        f"{name} must be a non-empty string, a number, a UUID or a list of those, not {value!r}. "
        "Leave the name out where there is no value."
    )
