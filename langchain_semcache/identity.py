"""Reads from a live LangChain model what its answers depend on."""

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import BaseLanguageModel

from semcache_core._runtime.digests import own_name
from semcache_core.adapters.identity import connection_of, settings_of


def identify(
    model: BaseLanguageModel[Any], overrides: Mapping[str, Any]
) -> tuple[list[object], dict[str, Any]]:
    """The model's endpoint, and the parameters of this call."""
    constructor: Mapping[str, Any] = model.to_json() if model.is_lc_serializable() else {}
    reported = {**constructor.get("kwargs", {}), **model._identifying_params}
    settings = settings_of(model, reported, _inner)
    extra = settings.pop("model_kwargs", None) or {}
    resources: list[Any] = [getattr(model, name, None) for name in ("client", "async_client")]
    endpoint: list[object] = [
        *(type(model).__module__, type(model).__qualname__),
        *(
            connection_of(resource._client)
            for resource in resources
            if hasattr(resource, "_client")
        ),
        None if reported else own_name(model),
    ]
    return endpoint, {**settings, **extra, **{k: v for k, v in overrides.items() if v is not None}}


def _inner(value: object) -> object:
    return identify(value, {}) if isinstance(value, BaseLanguageModel) else None
