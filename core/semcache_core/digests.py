"""Digests that are equal across processes exactly when the values mean the same."""

import hashlib
import json
import re
from collections.abc import Mapping, Set
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from pydantic import BaseModel, SecretStr

_SIMPLE = str | int | float | None


def digest(*values: object) -> str:
    text = json.dumps(values, sort_keys=True, default=_describe)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _describe(value: Any) -> object:
    """What JSON cannot say about a value, without its address in memory."""
    match value:
        case SecretStr():
            return value.get_secret_value()
        case Enum():
            return value.value
        case BaseModel():
            return dict(value)
        case Mapping():
            return dict(value)
        case Set():
            return sorted(map(digest, value))
        case type() if issubclass(value, BaseModel):
            return value.model_json_schema()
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
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    if repr(value) != object.__repr__(value):
        return text
    return [
        text,
        {k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, _SIMPLE)},
    ]
