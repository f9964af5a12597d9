"""Reads from a live model what its answers depend on."""

import re
import weakref
from collections.abc import Mapping
from enum import Enum
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseLanguageModel
from pydantic import BaseModel, SecretStr

# Models that report little still keep these in fields. Other fields may be mere counters.
_SETTING = re.compile(
    r"model$|model_(?:name|id|kwargs)|temperature|top_|max_\w*tokens|num_predict|penalty|seed|stop"
    r"|system|format|url|endpoint|api_base|host|deployment|region|_key$|headers$|query$"
)
_NO_EFFECT = frozenset(
    """max_retries request_timeout default_request_timeout stream_chunk_timeout streaming
    stream_usage disable_streaming require_finish_signal include_response_headers name profile
    openai_proxy""".split()
)
_own_names: dict[int, str] = {}


def parameters_of(model: BaseLanguageModel[Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    fields = {k: v for k, v in vars(model).items() if _SETTING.search(k)}
    settings = {k: _data(v) for k, v in (_reported(model) | fields).items() if k not in _NO_EFFECT}
    extra = settings.pop("model_kwargs", None) or {}
    return {**settings, **extra, **{k: v for k, v in overrides.items() if v is not None}}


def endpoint_of(model: BaseLanguageModel[Any]) -> list[object]:
    # An OpenAI client may have taken its address and key from the environment.
    client = getattr(getattr(model, "client", None), "_client", None)
    connection = [
        str(getattr(client, n, "")) for n in ("base_url", "api_key", "organization", "project")
    ]
    own_name = None if _reported(model) else _own_name(model)
    return [type(model).__module__, type(model).__qualname__, *connection, own_name]


def _reported(model: BaseLanguageModel[Any]) -> dict[str, Any]:
    constructor: Mapping[str, Any] = model.to_json() if model.is_lc_serializable() else {}
    return {**constructor.get("kwargs", {}), **model._identifying_params}


def _own_name(model: BaseLanguageModel[Any]) -> str:
    """A name that lasts as long as the object; its address may be reused by another."""
    name = uuid4().hex
    if _own_names.setdefault(id(model), name) == name:
        weakref.finalize(model, _own_names.pop, id(model), None)
    return _own_names[id(model)]


def _data(value: Any) -> Any:
    """Settings as they are; clients and other machinery by their class alone."""
    if isinstance(value, BaseLanguageModel):
        return [endpoint_of(value), parameters_of(value, {})]
    if isinstance(value, Mapping):
        return {str(key): _data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_data(item) for item in value]
    is_data = isinstance(value, str | int | float | SecretStr | Enum | BaseModel | type | None)
    return value if is_data else type(value).__qualname__
