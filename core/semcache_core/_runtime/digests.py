"""Digests that are equal, across processes too, only when the values mean the same."""

import dataclasses
import hashlib
import json
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, MethodType
from typing import Any
from uuid import UUID, uuid4

from pydantic import AnyUrl, BaseModel, SecretStr

from semcache_core._runtime.memo import Memo

_SIMPLE = str | int | float | None
_SAID_BY_REPR = bytes | PurePath | UUID | Decimal | date | time | timedelta | AnyUrl | complex
_LONG = 20_000  # characters
_own_names: dict[int, str] = {}
_remembered: Memo[str, str] = Memo(4096)


def digest(*values: object) -> str:
    try:  # the same JSON, several times as fast, for the usual case that all are strings
        text = f"[{', '.join(map(_quoted, values))}]"
    except TypeError:
        text = _encode(values)
    return _hashed(text)


def long_digest(*values: object) -> str:
    """The same as `digest`, and quicker where a value is a long text that comes again.

    Writing a text as JSON takes several times as long as hashing it as it is. So the result is
    remembered under the hashes of the texts, which are not kept themselves.
    """
    # Each value is read only once, since another thread may change it.
    values = tuple([value.copy() if type(value) is list else value for value in values])
    texts = list(map(_texts, values))
    if sum(map(len, chain.from_iterable(texts))) < _LONG:
        return digest(*values)
    parts = [
        [type(value) is str, *map(_hashed, own)] if own else _encode(value)
        for value, own in zip(values, texts, strict=True)
    ]
    if not (found := _remembered.get(name := digest(*parts))):
        encoded = (p if type(p) is str else _encode(v) for p, v in zip(parts, values, strict=True))
        _remembered.put(name, found := _hashed(f"[{', '.join(encoded)}]"))
    return found


def colocated(key: str, *values: object, by: Callable[..., str] = digest) -> str:
    """A digest that begins as the key does, so that a cluster keeps the two on one server."""
    return key[0] + by(key, *values)[1:]


def own_name(thing: object) -> str:
    """A name that lasts as long as the object; its address may be reused by another."""
    if id(thing) not in _own_names:
        weakref.finalize(thing, _own_names.pop, id(thing), None)
    return _own_names.setdefault(id(thing), uuid4().hex)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _texts(value: Any) -> Sequence[str]:
    """The value as texts, if it is one or a list of nothing else."""
    if type(value) is str:
        return [value]
    return value if type(value) is list and all(type(item) is str for item in value) else ()


def _describe(value: Any) -> object:
    """What JSON cannot say. An object that cannot be read whole equals only itself."""
    match value:
        case SecretStr():
            return value.get_secret_value()
        case Enum():
            return value.value
        case BaseModel() | Mapping():
            return dict(value)
        case Set():
            return sorted(map(digest, value))
        case type() if issubclass(value, BaseModel):
            return value.model_json_schema()
        case type() | BuiltinFunctionType():
            return [
                value.__module__,
                value.__qualname__,
                str(getattr(value, "__annotations__", "")),
            ]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            settings = [
                v for v in (*captured, *(value.__defaults__ or ())) if isinstance(v, _SIMPLE)
            ]
            return [value.__module__, value.__qualname__, value.__code__, settings]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, _SAID_BY_REPR | EllipsisType):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if read := getattr(value, "tobytes", None) or getattr(value, "getvalue", None):
        layout = [str(getattr(value, name, "")) for name in ("shape", "dtype", "size", "mode")]
        return [*layout, repr(read())]
    state = getattr(value, "__dict__", {})
    return [own_name(value), {k: v for k, v in state.items() if isinstance(v, _SIMPLE)}]


_quoted: Callable[[Any], str] = json.encoder.encode_basestring_ascii
_encode = json.JSONEncoder(sort_keys=True, default=_describe).encode
