"""Reasons to bypass that lie in how the model is called, whatever the question."""

from collections.abc import Mapping
from typing import Any

from semcache_core.policy.options import Policy
from semcache_core.policy.sensitive import has_secret
from semcache_core.types import Request, strings_in

_SERVER_STATE = """conversation background previous_response_id use_previous_response_id
    track_previous_responses""".split()
_SERVER_TOOLS = """web_search_options search_parameters mcp_servers data_sources
    built_in_tools""".split()
_SEARCHING_MODELS = ("-search", "deep-research", "sonar", ":online")


def objection(request: Request, policy: Policy) -> str | None:
    texts = list(request.texts())
    if not any(text.strip() for text in texts):
        return "the request is empty"
    typed = [request.question, *strings_in([t for t in request.history if t.get("role") == "user"])]
    if any(has_secret(text, keys_only=text not in typed) for text in texts):
        return "the request holds a secret"
    settings = _flattened(request.parameters)
    if policy.matches_by_meaning and (settings.get("temperature") or 0) > policy.max_temperature:
        return f"the temperature is above max_temperature ({policy.max_temperature})"
    if any(settings.get(name) for name in _SERVER_STATE):
        return "the provider holds the conversation's state"
    if (
        any(settings.get(name) not in (None, []) for name in _SERVER_TOOLS)
        or not all(map(_run_by_application, settings.get("tools") or ()))
        or any(mark in (request.model or "") for mark in _SEARCHING_MODELS)
    ):
        return "the provider runs a tool, such as web search"
    return None


def wants_structure(request: Request) -> bool:
    """Whether plain text would not do for an answer."""
    settings = _flattened(request.parameters)
    formats = [settings.get(name) for name in ("response_format", "format", "response_schema")]
    return bool(
        request.output_schema
        or any(format_ and format_ != {"type": "text"} for format_ in formats)
        or settings.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    )


def offers_tools(request: Request) -> bool:
    settings = _flattened(request.parameters)
    return bool(settings.get("tools") or settings.get("functions"))


def _flattened(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Providers nest settings under names such as `extra_body` or `generation_config`."""
    nested = [group for group in parameters.values() if isinstance(group, Mapping)]
    return {k: v for group in (parameters, *nested) for k, v in group.items() if v is not None}


def _run_by_application(tool: object) -> bool:
    if not isinstance(tool, Mapping):
        return True
    if "type" in tool:
        return tool["type"] in ("function", "custom")
    return bool({"name", "function_declarations", "toolSpec"} & tool.keys())
