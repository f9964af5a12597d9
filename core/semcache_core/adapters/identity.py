"""Reads from a model object what its answers depend on: its settings and its connection.

The providers' clients share no interface, so they are read by the names of their attributes.
Nothing here refreshes credentials. The only code that it runs is a token provider function.
"""

import base64
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from http.cookiejar import Cookie
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import SecretStr

from semcache_core._runtime.digests import own_name
from semcache_core._runtime.steps import Steps, call, current_task
from semcache_core.request.keys import lasting_headers

# Models that report little still keep these in fields. Other fields may be mere counters.
_SETTING = re.compile(
    r"model$|model_(?:name|id|kwargs|path)|temperature|top_|max_\w*tokens|num_predict|penalty|seed"
    r"|^stop|system|format|url|endpoint|api_base|host|deployment|region|_key$|headers$|default_query"
)
_NO_EFFECT = frozenset(
    """max_retries request_timeout default_request_timeout stream_chunk_timeout streaming
    stream_usage disable_streaming require_finish_signal include_response_headers name profile
    openai_proxy anthropic_proxy http_socket_options reuse_client cache_idx keep_alive
    validate_model_on_init default_metadata""".split()
)
_MACHINERY = re.compile(r"client|session|connection|transport|handler|callback|limiter", re.I)
_TOKEN_PROVIDER = re.compile(r"api_key|token_provider")

# The attributes of a client that lead on towards the wire, and those that end up on it.
_LINK = re.compile(r"(client|client_wrapper|http_options|^meta|request_signer|transport)$")
_SENT = re.compile(
    r"(^|_)(url|host|region|region_name|location|organization|project|project_id|api_version|key"
    r"|token|aws_profile|tenant|user|headers|query|^params|extra_body|cookies|event_hooks|events"
    r"|auth|token_provider|api_key_provider|token_cache|credentials|workload_identity|^provider)$"
)
_NOT_SENT = re.compile(r"webhook|admin|unchosen|workload_identity_auth|custom_auth")
_ACCOUNT = """_service_account_email _subject _target_principal _audience _client_id _refresh_token
    _quota_project_id access_key secret_key""".split()
_BOTO_EVENTS = "provide-client-params before-call request-created before-sign before-send".split()
_BOTO_CALLS = "Converse ConverseStream InvokeModel".split()
_LIBRARIES = ("openai.", "anthropic.", "botocore.", "boto3.", "langchain_aws.", "llama_index.")
_SENT_BY_DEFAULT = ("anthropic-version", "2023-06-01")
# Claims that give one subject other rights or another tenant.
_CLAIMS = "iss sub aud tid tenant tenant_id org_id scope scp roles".split()


class Connection(NamedTuple):
    facts: list[tuple[str, object]]  # what the clients send, and the settings do not say
    host: str | None


def settings_of(
    model: object, reported: Mapping[str, Any], inner: Callable[[Any], object] = lambda _: None
) -> dict[str, Any]:
    """What the model reports, and its telling fields. `inner` describes a model within it."""

    def data(key: str, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping) and key.endswith("headers"):
            kept = lasting_headers(value)
            return {name: kept[name.lower()] for name in value if name.lower() in kept} or None
        if isinstance(value, Mapping):
            return {str(name): data(str(name), item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [data(key, item) for item in value]
        if callable(value) and _TOKEN_PROVIDER.search(key):
            return None  # `connection_of` asks it for its token
        if key == "credentials":
            return _account(value)
        if type(value).__module__ == "botocore.config":
            return None
        kind = type(value).__qualname__
        return inner(value) or (kind if _MACHINERY.search(f"{key} {kind}") else value)

    fields = {key: value for key, value in vars(model).items() if _is_setting(key)}
    return {k: data(k, v) for k, v in {**reported, **fields}.items() if k not in _NO_EFFECT}


def connection_of(model: object, settings: Mapping[str, Any]) -> Steps[Connection]:
    """Where the model's clients send, and as whom. The environment may have told them."""
    asynchronous = (yield from current_task()) is not None
    found = list(_sent(model, asynchronous, set()))
    facts = [(name, value) for name, value in found if not _is_provider(name, value)]
    providers = [value for name, value in found if _is_provider(name, value)]
    # A model's own provider is the one that it gave to its client, if it has one in sight.
    own = {k: v for k, v in vars(model).items() if callable(v) and _is_provider(k, v)}
    for provider in dict.fromkeys(providers or _in_use(own, asynchronous)):
        facts = [fact for fact in facts if fact[0] != "api_key"]  # only the latest token
        facts.append(("provided", token_identity((yield from call(provider)))))
    urls = [*facts, *settings.items()]
    hosts = (urlsplit(v).hostname for k, v in urls if isinstance(v, str) and _is_address(k))
    said = [_SENT_BY_DEFAULT, *_said(settings)]
    news = [fact for fact in facts if fact not in said and fact[1] not in said]
    return Connection(sorted(news, key=itemgetter(0)), next(filter(None, hosts), None))


def token_identity(token: object) -> object:
    """A rotating token counts by its issuer and subject if it names them, else by its value."""
    try:
        _, payload, _ = str(token).split(".")
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        return [claims.get(name) for name in _CLAIMS] if claims["iss"] and claims["sub"] else token
    except (ValueError, KeyError, TypeError):
        return token


def server_cookies(client: Any) -> list[str]:
    """The cookies of an httpx client that came in replies, as `lasting_headers` takes them."""
    return [f"{c.name}={c.value}" for c in client.cookies.jar if _set_by_server(c)]


def _set_by_server(cookie: Cookie) -> bool:
    """The jar does not say, but `cookies.set` always makes a cookie of one shape."""
    by_caller = cookie.domain_specified and cookie.has_nonstandard_attr("HttpOnly")
    return bool(cookie.domain) and not (by_caller and cookie.discard and not cookie.secure)


def _sent(owner: object, asynchronous: bool, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What each client within the owner puts in its requests."""
    links = {name: getattr(owner, name, None) for name in ("_client", "_async_client")}
    state = {**vars(owner), **(getattr(owner, "__pydantic_private__", None) or {})}
    links |= {name: value for name, value in state.items() if _role(name) == "link"}
    for client in _in_use(links, asynchronous):
        if id(client) not in seen and hasattr(client, "__dict__") and not callable(client):
            seen.add(id(client))
            for name, value in tuple(vars(client).items()):
                if value is not None and _role(name) == "sent":
                    yield from _facts(name.lstrip("_"), value, client)
            yield from _sent(client, asynchronous, seen)


def _facts(name: str, value: Any, client: Any) -> Iterator[tuple[str, Any]]:
    if name.endswith("headers") and isinstance(value, Mapping):
        yield from lasting_headers(value).items()
    elif name.endswith(("query", "params")) and isinstance(value, Mapping):
        yield from ((f"?{key}", item) for key, item in value.items())
    elif name == "cookies" and hasattr(value, "jar"):
        yield from ((name, [c.name, c.value]) for c in value.jar if not _set_by_server(c))
    elif name == "event_hooks":
        yield from _own_hooks(value["request"])
    elif name == "events" and hasattr(value, "_emitter"):
        service, handlers = client.service_model.service_id.hyphenize(), value._emitter._handlers
        events = [f"{event}.{service}.{act}" for event in _BOTO_EVENTS for act in _BOTO_CALLS]
        yield from _own_hooks(hook for event in events for hook in handlers.prefix_search(event))
    elif name == "token_cache":  # Anthropic's, which has the client's `credentials`
        if _is_function(client.credentials):
            asynchronous = inspect.iscoroutinefunction(client.close)
            yield "token_provider", value.async_get_token if asynchronous else value.get_token
    elif name.endswith("url"):
        yield from [(name, url)] if (url := str(value).rstrip("/")) else []
    elif name in ("credentials", "auth_token") and not isinstance(value, str):
        yield name, _account(value)
    elif name == "auth" and hasattr(value, "__dict__"):
        yield name, [type(value), vars(value)]
    else:
        yield name, value


def _account(credentials: Any) -> object:
    """Whose credentials these are, read from their state: a property might refresh them."""
    if _is_function(credentials):
        return None  # its token counts
    state = getattr(credentials, "_asdict", lambda: vars(credentials))()
    if account := {name: state[name] for name in _ACCOUNT if state.get(name)}:
        return account | {"token": state.get("token") if "access_key" in account else None}
    refresh = state.get("_refresh_using")  # botocore's credentials that rotate
    if role := getattr(getattr(refresh, "__self__", None), "_role_arn", None):
        return role
    if state.get("method") in ("iam-role", "container-role"):  # a machine has only one
        return state["method"]
    return token_identity(state["token"]) if state.get("token") else own_name(credentials)


def _own_hooks(hooks: Iterable[object]) -> list[tuple[str, object]]:
    """The application's functions that can change a request. They count by their code."""
    modules = {hook: getattr(hook, "__module__", "") for hook in hooks}
    return [("hook", hook) for hook, module in modules.items() if not module.startswith(_LIBRARIES)]


def _in_use(parts: Mapping[str, Any], asynchronous: bool) -> list[Any]:
    """Of a sync part and its async twin, the one for this call. Either may stand in for the
    other, unless it is an HTTP client."""
    chosen: dict[str, Any] = {}
    for name, part in parts.items():
        if part is not None and ("async" in name) == asynchronous:
            chosen[name.replace("async_", "")] = part
        elif part is not None and not re.search(r"http.*client", name):
            chosen.setdefault(name.replace("async_", ""), part)
    return [chosen[name] for name in sorted(chosen)]


def _said(settings: Mapping[str, Any]) -> Iterator[object]:
    for name, value in settings.items():
        if isinstance(value, str | SecretStr):
            text = value if isinstance(value, str) else value.get_secret_value()
            yield text.rstrip("/") if _is_address(name) else text
        elif isinstance(value, Mapping) and name.endswith("headers"):
            yield from lasting_headers(value).items()
        elif isinstance(value, Mapping) and name.endswith("query"):
            yield from ((f"?{key}", item) for key, item in value.items())


def _is_function(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, partial)


def _is_provider(name: str, value: object) -> bool:
    return callable(value) and bool(_TOKEN_PROVIDER.search(name))


def _is_address(name: str) -> bool:
    return name.endswith(("url", "endpoint", "api_base"))


@lru_cache(4096)
def _is_setting(name: str) -> bool:
    return bool(_SETTING.search(name))


@lru_cache(4096)
def _role(attribute: str) -> str | None:
    name = attribute.lstrip("_")
    if _LINK.search(name):
        return "link"
    return "sent" if _SENT.search(name) and not _NOT_SENT.search(name) else None
