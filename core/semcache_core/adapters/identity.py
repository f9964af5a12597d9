"""Reads from a model object what its answers depend on."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from semcache_core.headers import lasting_headers

# Models that report little still keep these in fields. Other fields may be mere counters.
_SETTING = re.compile(
    r"model$|model_(?:name|id|kwargs|path)|temperature|top_|max_\w*tokens|num_predict|penalty|seed"
    r"|^stop|system|format|url|endpoint|api_base|host|deployment|region|_key$|headers$|default_query"
)
_NO_EFFECT = frozenset(
    """max_retries request_timeout default_request_timeout stream_chunk_timeout streaming
    stream_usage disable_streaming require_finish_signal include_response_headers name profile
    openai_proxy reuse_client cache_idx""".split()
)
_MACHINERY = re.compile(r"client|session|connection|transport|handler|callback|limiter", re.I)


def settings_of(
    model: object, reported: Mapping[str, Any], inner: Callable[[Any], object] = lambda _: None
) -> dict[str, Any]:
    """What the model reports, and its telling fields. `inner` describes a model within it."""

    def data(key: str, value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {str(name): data(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [data(key, item) for item in value]
        if isinstance(value, str | int | float | None):
            return value
        kind = type(value).__qualname__
        return inner(value) or (kind if _MACHINERY.search(f"{key} {kind}") else value)

    fields = {key: value for key, value in vars(model).items() if _SETTING.search(key)}
    return {k: data(k, v) for k, v in {**reported, **fields}.items() if k not in _NO_EFFECT}


def connection_of(client: object) -> list[object]:
    """Where an OpenAI or Anthropic client sends, and as whom. The environment may have said."""
    # A client that is given a function for its key holds the latest one that it returned.
    key = getattr(client, "_api_key_provider", None) or getattr(client, "api_key", None)
    address = [str(getattr(client, name, "")) for name in ("base_url", "organization", "project")]
    return [*address, key, *http_settings(getattr(client, "_client", None))]


def http_settings(client: object) -> list[object]:
    return [lasting_headers(getattr(client, "headers", {})), getattr(client, "auth", None)]
