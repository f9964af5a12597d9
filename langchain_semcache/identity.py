"""Reads from a live LangChain model what its answers depend on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from pydantic import SecretStr

from semcache_core import Policy, Request
from semcache_core.adapters import Steps, connection_of, own_name, run, settings_of

_INTEGRATION = re.compile(r"langchain_(?!core|semcache)\w+\.(?!.*fake)")
_USUAL_LIMIT = Policy().max_temperature


def identified(
    request: Request, model: BaseLanguageModel[Any], arguments: Mapping[str, Any]
) -> Steps[Request]:
    """The request, with all that the model and this call's arguments add to it."""
    constructor: Mapping[str, Any] = model.to_json() if model.is_lc_serializable() else {}
    reported = {**constructor.get("kwargs", {}), **model._identifying_params}
    for name, default in _integration_fields(type(model)).items():
        value = getattr(model, name)
        secret = isinstance(value, SecretStr)  # `to_json` gives only its name
        if secret or (name not in reported and value is not default and value != default):
            reported[name] = value
    settings = settings_of(model, reported, _inner)
    openai = _openai_address(model)
    connection = yield from connection_of(model, settings | openai)
    endpoint: list[object] = [
        *(type(model).__module__, type(model).__qualname__),
        *([[*openai.values(), {}, None]] * 2 if openai else []),  # as stored entries have it
        None if reported else own_name(model),
        *connection.facts,
    ]
    if _default_is_hot(model, settings.get("temperature")):
        settings["default_temperature"] = settings.pop("temperature")
    extra = settings.pop("model_kwargs", None) or {}
    # A `stop` of None is always there. Any other None unsets the model's own value.
    given = {key: value for key, value in arguments.items() if key != "stop" or value is not None}
    if not openai:  # other integrations differ on which of them wins, so a clash keeps all
        clashes = (settings.keys() & {*extra, *given}) | (extra.keys() & given.keys())
        endpoint += [(key, settings.get(key), extra.get(key)) for key in sorted(clashes)]
    parameters = {**settings, **extra, **given, **request.parameters}
    named = next(filter(None, map(parameters.get, ("model", "model_name", "model_id"))), None)
    return replace(
        request,
        model=named if isinstance(named, str) else None,
        endpoint=endpoint,
        host=connection.host,
        parameters=parameters,
    )


@lru_cache(256)
def _integration_fields(kind: type[BaseLanguageModel[Any]]) -> dict[str, Any]:
    """Each field of a provider's integration is a setting. An application's may be a counter."""
    integration = next((c for c in kind.__mro__ if _INTEGRATION.match(c.__module__)), None)
    return {
        name: field.default
        for name, field in getattr(integration, "model_fields", {}).items()
        if name not in BaseChatModel.model_fields and "client" not in name
    }


def _openai_address(model: object) -> dict[str, Any]:
    resource = getattr(model, "client", None) or getattr(model, "async_client", None)
    client: Any = getattr(resource, "_client", None)
    if not hasattr(client, "_api_key_provider"):
        return {}
    names = ("base_url", "organization", "project")
    key = None if client._api_key_provider else client.api_key
    return {name: str(getattr(client, name)) for name in names} | {"api_key": key}


def _default_is_hot(model: BaseLanguageModel[Any], temperature: object) -> bool:
    """Only a temperature that the user chose asks for variety. ChatOpenAI sets o1's itself."""
    name = str(getattr(model, "model_name", ""))
    chosen = "temperature" in model.model_fields_set and not name.startswith("o1")
    return not chosen and isinstance(temperature, int | float) and temperature > _USUAL_LIMIT


def _inner(value: object) -> object:
    if not isinstance(value, BaseLanguageModel):
        return None
    request = run(identified(Request(""), value, {}))
    return request.endpoint, request.parameters
