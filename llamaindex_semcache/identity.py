"""Reads from a LlamaIndex LLM what its answers depend on."""

import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache, cached
from llama_index.core.llms import LLM

from semcache_core.adapters import Steps, connection_of, own_name, settings_of

_PLUMBING = ("callback_manager", "rate_limiter", "query_wrapper_prompt", "output_parser")


@cached(LRUCache(10_000), key=own_name, lock=threading.Lock())
def _first_seen(llm: LLM) -> dict[str, str]:
    """An application's LLM has no way to report its settings. What changes later is a log."""
    return {name: value for name, value in vars(llm).items() if isinstance(value, str)}


def identify(llm: LLM, overrides: Mapping[str, Any]) -> Steps[tuple[list[object], dict[str, Any]]]:
    """The LLM's endpoint, and the parameters of this call."""
    kind = type(llm)
    # Every field of a provider's integration is a setting; an application's may be a counter.
    provider = next((c for c in kind.__mro__ if c.__module__.startswith("llama_index.llms.")), None)
    fields = [name for name in getattr(provider, "model_fields", ()) if name not in _PLUMBING]
    name = llm.metadata.model_name
    settings = settings_of(llm, {**{field: getattr(llm, field) for field in fields}, "model": name})
    extra = settings.pop("additional_kwargs", None) or {}
    connection = yield from connection_of(llm, settings)
    endpoint: list[object] = [
        *(kind.__module__, kind.__qualname__),
        *(["", "", "", None, {}, None], [{}, None], [{}, None]),  # as stored entries have it
        *connection.facts,
        own_name(llm) if name == "unknown" else None,
        None if provider else _first_seen(llm),
    ]
    # Integrations differ on which of the two wins, so a clash keeps both.
    clashes = {key: value for key, value in extra.items() if key in overrides}
    return endpoint, {**settings, **extra, **overrides, "additional_kwargs": clashes}
