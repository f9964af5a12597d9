"""Describes one call of a LangChain model, whether it comes through `SemCache` or `cached`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from langchain_core.outputs import Generation

from langchain_semcache import generations
from langchain_semcache.identity import identified
from langchain_semcache.runs import Call, Config, runs, sources_of
from semcache_core import Reply, Request, SemanticCache
from semcache_core.adapters import (
    CallContext,
    Exchange,
    Message,
    Reported,
    Steps,
    around,
    chat_request,
    run,
)

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_ALIASES = {"tenant": "tenant_id", "user": "user_id"}
_DETAILS = "additional_kwargs tool_calls invalid_tool_calls tool_call_id name status".split()
_ABSENT = object()


class ModelExchange(Exchange[list[Generation]]):
    def __init__(
        self, cache: SemanticCache, call: Call, call_context: CallContext | None = None
    ) -> None:
        super().__init__(cache, call_context)
        self.call = call
        self._cache = cache
        runs.answered(getattr(call.manager, "parent_run_id", None), lambda: run(self.forget()))

    def describe(self) -> Steps[Request]:
        call, lineage = self.call, self.call.lineage
        if isinstance(call.prompt, str):
            request = Request(call.prompt)
        else:
            # As `dict(m)`, which takes several times as long.
            request = request_of(vars(m) | (m.model_extra or {}) for m in call.prompt)
        if lineage.question:
            request = around(request, lineage.question, lineage.fillings)
        request = replace(
            configured(request, self._cache, lineage.configs),
            output_schema=lineage.output_schema,
            sources=dict.fromkeys(id_ for found in lineage.documents for id_ in sources_of(found)),
        )
        if lineage.retried or _node_attempt(lineage.configs) > 1:  # the answer may be to blame
            request = replace(request, control={"refresh": True, **request.control})
        request = yield from identified(request, call.model, call.arguments)
        return replace(request, endpoint=[*request.endpoint, *call.rewritten])

    def restore(self, stored: Any) -> list[Generation]:
        parse_as = self.call.arguments.get("response_format")
        return generations.restore(stored, chat=self.call.chat, parse_as=parse_as)

    def mark(self, answer: list[Generation], details: dict[str, Any]) -> None:
        for generation in answer:
            generations.mark(generation, details)

    def to_reply(self, answer: list[Generation]) -> tuple[Reply, Sequence[Reported]]:
        return generations.to_reply(answer, self.call.lineage.output_schema)


def configured(request: Request, cache: SemanticCache, configs: Sequence[Config]) -> Request:
    """The request, with the names and the options of `control` that its configs carry."""
    required = cache.options.require
    names: dict[str, object] = {}
    for name in ("tenant", *required):
        alias = _ALIASES.get(name, name)
        if values := _values(configs, [name] if alias in required else [name, alias]):
            names[name] = values[0] if len(set(map(str, values))) == 1 else None
    people = _values(configs, ["asked_by", *(() if "user" in required else ("user", "user_id"))])
    if labels := [p for p in people if isinstance(p, str | int | UUID) and str(p).strip()]:
        names["asked_by"] = list(dict.fromkeys(labels))
    options = [(config.get("metadata") or {}).get("semcache") or {} for config in configs]
    return replace(request, names=names, control={k: v for o in options for k, v in o.items()})


def _values(configs: Sequence[Config], keys: Sequence[str]) -> list[Any]:
    """What the configs give under these keys, in metadata, `configurable` and a graph's context.

    An inner config overrides an outer one, but a model's own metadata hides no caller's.
    """
    holders = [
        [config.get("metadata") for config in configs],
        [config.get("metadata") for config in configs[-2:-1]],
        [config.get("configurable") for config in configs],
        [getattr(_runtime(config), "context", None) for config in configs],
    ]
    found = (_innermost(layers, key) for layers in holders for key in keys)
    return [value for value in found if value is not _ABSENT]


def _innermost(layers: Sequence[object], key: str) -> object:
    for layer in filter(None, reversed(layers)):
        if key in layer if isinstance(layer, Mapping) else hasattr(layer, key):
            return layer[key] if isinstance(layer, Mapping) else getattr(layer, key)
    return _ABSENT


def _runtime(config: Config) -> object:
    return (config.get("configurable") or {}).get("__pregel_runtime")


def _node_attempt(configs: Sequence[Config]) -> int:
    """Which attempt of a LangGraph node this is, under a `RetryPolicy`."""
    executions = (getattr(_runtime(config), "execution_info", None) for config in configs)
    return max((execution.node_attempt for execution in executions if execution), default=1)


def request_of(messages: Iterable[Mapping[str, Any]]) -> Request:
    """From each message's fields."""
    return chat_request(map(_message, messages))


def serialized_request(prompt: str) -> Request | None:
    """From the string that a cache is given; None if that is not a list of messages."""
    try:
        return request_of([message["kwargs"] for message in json.loads(prompt)])
    except (ValueError, TypeError, KeyError):
        return None


def _message(fields: Mapping[str, Any]) -> Message:
    role = fields.get("role") or _ROLES.get(fields["type"], fields["type"])
    if not any(map(fields.get, _DETAILS)):  # as below, but a long history feels the difference
        return Message(role, fields.get("content", ""))
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    extra = dict(
        fields.get("additional_kwargs", {}), name=fields.get("name"), status=fields.get("status")
    )
    return Message(
        role,
        fields.get("content", ""),
        [(call.get("id"), call["name"], call["args"]) for call in calls],
        fields.get("tool_call_id"),
        {key: value for key, value in extra.items() if key not in ("parsed", "tool_calls")},
    )
