"""Reads from a LlamaIndex LLM what its answers depend on."""

import inspect
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from cachetools import LRUCache, cached
from llama_index.core.llms import LLM
from pydantic import SecretStr

from semcache_core import Request
from semcache_core.adapters import (
    Steps,
    connection_of,
    control_in,
    current_task,
    own_name,
    settings_of,
    token_identity,
)

_PLUMBING = ("callback_manager", "rate_limiter", "query_wrapper_prompt", "output_parser")
_DATA = (str, int, float, list, tuple, dict, SecretStr)
_REPLACED_BY_A_CALL = {"model": ["openai"], "temperature": ["openai", "bedrock_converse"]}
# Where the first release put a client's address. Stored entries have it in their keys.
_NO_CLIENTS: list[object] = [["", "", "", None, {}, None], [{}, None], [{}, None]]


def made_by(llm: LLM, integration: str) -> bool:
    prefix = f"llama_index.llms.{integration}."
    return any(kind.__module__.startswith(prefix) for kind in type(llm).__mro__)


def identified(
    request: Request, llm: LLM, arguments: Mapping[str, Any], max_temperature: float
) -> Steps[Request]:
    """The request, with all that the LLM and this call's arguments add to it."""
    kind, name = type(llm), llm.metadata.model_name
    settings = settings_of(llm, {**_reported(llm), "model": name})
    extra = settings.pop("additional_kwargs", None) or {}
    if getattr(llm, "use_azure_ad", False):  # it keeps its latest token as its key
        token, provider = settings.pop("api_key", None), llm.azure_ad_token_provider  # type: ignore[attr-defined]
        settings["signed_in_as"] = None if provider else token_identity(token) or own_name(llm)
    connection = yield from connection_of((yield from _clients(llm)), settings)
    if _chose_own_temperature(llm) and (settings.get("temperature") or 0) > max_temperature:
        settings["default_temperature"] = settings.pop("temperature")
    given = {**extra, **arguments}
    # Integrations differ on which of two values wins, so a clash keeps both.
    clashes = {key: value for key, value in extra.items() if key in arguments}
    overridden = {
        key: settings[key]
        for key, value in given.items()
        if settings.get(key) not in (None, value)
        and not any(made_by(llm, name) for name in _REPLACED_BY_A_CALL.get(key, ()))
    }
    given |= {key: _joined(own, given[key]) for key, own in overridden.items()}
    endpoint = [kind.__module__, kind.__qualname__, *_NO_CLIENTS]
    endpoint += [own_name(llm) if name == "unknown" else None, _first_seen(llm)]
    implied = _implied(settings)
    endpoint += [fact for fact in connection.facts if fact[1] not in implied]
    parameters = {**settings, **given, "additional_kwargs": clashes}
    return replace(
        request,
        model=str(parameters["model"]),
        endpoint=endpoint + ([overridden] if overridden else []),
        host=connection.host,
        control=control_in(parameters.get("extra_headers") or {}),
        parameters={**parameters, **request.parameters},
    )


@lru_cache(256)
def _integration(kind: type[LLM]) -> type[LLM] | None:
    return next((c for c in kind.__mro__ if c.__module__.startswith("llama_index.llms.")), None)


def _reported(llm: LLM) -> dict[str, Any]:
    """All that a provider's integration holds is a setting, though some of it is private."""
    if not (integration := _integration(type(llm))):
        return {}
    fields = {n: getattr(llm, n) for n in integration.model_fields if n not in _PLUMBING}
    private = {n: getattr(llm, n, None) for n in integration.__private_attributes__}
    private.pop("_boto_client_kwargs", None)  # which repeats the fields
    return {n[1:]: _set(value) for n, value in private.items() if isinstance(value, _DATA)} | fields


def _set(value: Any) -> Any:
    """Without the options that are not set, which a dump of Google's types lists too."""
    if isinstance(value, dict):
        return {key: _set(item) for key, item in value.items() if item is not None}
    return list(map(_set, value)) if isinstance(value, list) else value


@cached(LRUCache(10_000), key=own_name, lock=threading.Lock())
def _first_seen(llm: LLM) -> dict[str, object] | None:
    """An application's class has no way to report its settings. What changes later is a log."""
    kind, integration = type(llm), _integration(type(llm))
    known = [*integration.model_fields, *integration.__private_attributes__] if integration else []
    defaults = {n: f.get_default(call_default_factory=True) for n, f in kind.model_fields.items()}
    own: dict[str, object] = {}
    for name, value in {**vars(llm), **(llm.__pydantic_private__ or {})}.items():
        if name in known:
            continue
        if isinstance(value, str | SecretStr):
            own[name] = value
        elif isinstance(value, _DATA) and value != defaults.get(name):
            own[name] = repr(value)
        elif isinstance(value, LLM):
            own[name] = own_name(value)
        elif inspect.isfunction(value) and not value.__module__.startswith("llama_index."):
            own[name] = value
    return own if own or not integration else None


def _clients(llm: Any) -> Steps[object]:
    """What holds this call's client. A lazy one is made now, since it reads the environment."""
    asynchronous = (yield from current_task()) is not None
    if made_by(llm, "ollama"):
        return SimpleNamespace(client=llm.async_client if asynchronous else llm.client)
    if not (made_by(llm, "openai") and hasattr(llm, "_get_client")):
        return llm
    if getattr(llm, "use_azure_ad", False) and not llm.azure_ad_token_provider:
        # Making its client would sign in.
        return SimpleNamespace(client=llm._async_http_client if asynchronous else llm._http_client)
    return SimpleNamespace(client=llm._get_aclient() if asynchronous else llm._get_client())


def _implied(settings: Mapping[str, Any]) -> list[object]:
    """What Azure's and Bedrock's clients derive from the settings. Stored keys do not repeat it."""
    azure = f"{str(settings.get('azure_endpoint')).rstrip('/')}/openai"
    aws = map(settings.get, ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"))
    keys = dict(zip(("access_key", "secret_key", "token"), aws, strict=True))
    return [azure, f"{azure}/deployments/{settings.get('azure_deployment')}", keys]


def _chose_own_temperature(llm: LLM) -> bool:
    """Only a temperature that the user set asks for variety."""
    temperature = getattr(llm, "temperature", None)
    reasoning = getattr(sys.modules.get("llama_index.llms.openai.utils"), "O1_MODELS", ())
    thinking = (getattr(llm, "thinking_dict", None) or {}).get("type") == "enabled"
    if thinking or (made_by(llm, "openai") and getattr(llm, "model", None) in reasoning):
        return temperature == 1  # which the constructor forces
    return temperature == _default_temperature(_integration(type(llm)))


@lru_cache(256)
def _default_temperature(integration: type[LLM] | None) -> object:
    parameters = inspect.signature(integration.__init__).parameters if integration else {}
    return getattr(parameters.get("temperature"), "default", inspect.Parameter.empty)


def _joined(own: Any, given: Any) -> Any:
    """Tools and groups of settings add up, and the policy must see them all."""
    if isinstance(own, list) and isinstance(given, list):
        return own + given
    return own | given if isinstance(own, dict) and isinstance(given, dict) else given
