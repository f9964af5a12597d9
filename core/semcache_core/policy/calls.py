"""How a model is called, whatever the question: its settings, its tools and the call's size."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, JsonValue

from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import Deadline, WorkerPool
from semcache_core.policy.options import Intent
from semcache_core.policy.sensitive import has_secret
from semcache_core.scope import Names
from semcache_core.types import Bypass, Request, strings_in

Reuse = Literal["never", "exact", "meaning"]
_SERVER_STATE = set(
    """conversation conversation_id thread_id background previous_response_id
    use_previous_response_id track_previous_responses""".split()
)
_SERVER_TOOLS = set(
    """web_search web_search_options search_parameters enable_search enable_web_search
    search_domain_filter search_recency_filter connectors mcp_servers data_sources built_in_tool
    built_in_tools compound_custom""".split()
)
_SYSTEM_PROMPTS = ("system", "instructions", "system_instruction", "system_prompt", "preamble")
_FORMATS = """response_format format response_schema response_json_schema json_mode grammar
    structured_outputs guided_choice guided_json guided_regex guided_grammar logit_bias logprobs
    top_logprobs""".split()
_SEARCHING_MODEL = re.compile(r"-search|deep-research|sonar|:online|(?:^|/)compound\b")
# Groups whose keys are the caller's own words, and so are no settings.
_NOT_SETTINGS = re.compile(r"(?i)metadata|labels|headers|query|schema|format|variables|speaker")
# These hosts use the `user` field against abuse only.
_IMPERSONAL_HOST = re.compile(
    r"(?:^|\.)(?:api\.openai\.com|api\.anthropic\.com"
    r"|(?:openai|cognitiveservices|ai)\.azure\.(?:com|us)|api\.cognitive\.microsoft\.com)$"
)


@dataclass(frozen=True)
class Call:
    """What the policy rules on."""

    request: Request
    names: Names
    visible: bool  # False around a bare string, whose function may read anything
    match: Literal["exact", "meaning"] | None = None  # "meaning" vouches for a general question
    published: bool = False  # the answer is an operator's, written for everyone
    settings: dict[str, Any] = field(init=False)
    texts: list[str] = field(init=False)

    def __post_init__(self) -> None:
        request = self.request
        vars(self).update(settings=_flattened(request.parameters), texts=request.texts())

    @property
    def temperature(self) -> float | None:
        temperature = self.settings.get("temperature")
        return None if temperature is None else float(temperature)

    def is_empty(self) -> bool:
        return not any(map(str.strip, self.texts))

    def holds_secret(self) -> bool:
        typed = {self.request.question}
        if history := self.request.history:
            typed.update(strings_in([turn for turn in history if turn.get("role") == "user"]))
        return any(has_secret(text, keys_only=text not in typed) for text in set(self.texts))

    def has_server_state(self) -> bool:
        return any(map(self.settings.get, _SERVER_STATE.intersection(self.settings)))

    def has_server_tool(self) -> bool:
        settings = self.settings
        return bool(
            any(settings[name] not in ([], False, "off") for name in _SERVER_TOOLS & {*settings})
            or ("plugins" in settings and "web" in strings_in(settings["plugins"]))
            or not all(map(_run_by_application, settings.get("tools") or ()))
            or _SEARCHING_MODEL.search(self.request.model or "")
        )

    def tools(self) -> set[str | None]:
        """The names of the tools that are offered, apart from one that only carries the output."""
        offered = [*(self.settings.get("tools") or ()), *(self.settings.get("functions") or ())]
        names = {name for tool in offered for name in _tool_names(tool)}
        if "Action Input:" in (system := self.request.system or ""):  # a ReAct agent's prompt
            return names | set(re.findall(r"Tool Name: (\S+)", system) or [None])
        return set() if self.request.output_schema and len(names) == 1 else names

    def tool_results(self) -> Iterator[str]:
        for turn in self.request.history:
            if is_tool_result(turn):
                yield str(turn.get("content"))

    def may_know_its_user(self) -> bool:
        """Whether the asker is named to a server that may look them up."""
        named = self.settings.get("user") or self.settings.get("safety_identifier")
        return bool(named) and not _IMPERSONAL_HOST.search(self.request.host or "")


class Ruling(NamedTuple):
    reuse: Reuse
    reason: str
    intent: Intent | None = None  # set when reuse is "meaning"
    self_contained: bool = False  # the question needs no earlier turn
    stands_alone: bool = False  # surely enough to be answered from outside its conversation
    private_to_user: bool = False  # the server is told who asks, and the answer may depend on it
    reading: BaseModel | None = None  # what was made of the request
    own_limit: float | None = None  # for the gate; None where the answer may say anything
    material: bool = False
    general: bool = False  # a general question, which asks for no act and nothing of the asker's

    @property
    def record(self) -> JsonValue:
        """The reading, to be kept with the entry."""
        return self.reading.model_dump(exclude_defaults=True) if self.reading else None


def is_tool_result(turn: Mapping[str, Any]) -> bool:
    content = turn.get("content")
    blocks = content if isinstance(content, list) else ()
    return turn.get("role") in ("tool", "function") or any(
        isinstance(block, Mapping) and block.get("type") == "tool_result" for block in blocks
    )


def wants_structure(request: Request) -> bool:
    """Whether plain text would not do for an answer."""
    settings = _flattened(request.parameters)
    return bool(
        request.output_schema
        or any(format_ and format_ != {"type": "text"} for format_ in map(settings.get, _FORMATS))
        or settings.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    )


def is_question_alone(request: Request) -> bool:
    """Whether the model gets no system prompt, context or tools with the question."""
    tools = map(_flattened(request.parameters).get, ("tools", "functions"))
    return not (system_prompts(request) or request.context or any(tools))


def system_prompts(request: Request) -> list[str]:
    """Some integrations take theirs as a setting."""
    settings = _flattened(request.parameters)
    given = [*filter(None, [request.system, *map(settings.get, _SYSTEM_PROMPTS)])]
    return [*filter(None, strings_in(given))] if given else []


def _flattened(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Providers nest settings under names such as `extra_body` or `generation_config`."""
    if not parameters:
        return {}
    settings = {name: value for name, value in parameters.items() if value is not None}
    for name, group in parameters.items():
        if isinstance(group, Mapping) and not _NOT_SETTINGS.search(str(name)):
            settings |= _flattened(group)
    return settings


def _run_by_application(tool: object) -> bool:
    if not isinstance(tool, Mapping):
        return True
    if "type" in tool:
        return tool["type"] in ("function", "custom")
    return any(map(tool.get, ("name", "function_declarations", "functionDeclarations", "toolSpec")))


def _tool_names(tool: object) -> list[str | None]:
    """In any provider's dialect. None stands for a tool whose name cannot be read."""
    if isinstance(tool, list | tuple):
        return [name for part in tool for name in _tool_names(part)]
    if not isinstance(tool, Mapping):
        return [tool if isinstance(tool, str) else getattr(tool, "name", None)]
    if "name" in tool:
        return [tool["name"]]
    parts = [part for part in tool.values() if isinstance(part, Mapping | list | tuple)]
    return _tool_names(parts[0]) if parts else [None]


T = TypeVar("T")

MAX_QUESTION_CHARACTERS = 500
MAX_REQUEST_CHARACTERS = 4_000_000
MAX_ANSWER_CHARACTERS = 2_000_000
MAX_SCOPE_VALUES, MAX_SCOPE_CHARACTERS = 2000, 100_000
MAX_SOURCES = 2000
_READ_INLINE = 20_000  # characters; more would hold up an event loop
_READER = WorkerPool("reader of long texts", 4, local_model=True)


def check_size(call: Call, sources: Sized) -> None:
    if sum(map(len, call.texts)) > MAX_REQUEST_CHARACTERS:
        raise Bypass(f"the request is over {MAX_REQUEST_CHARACTERS:,} characters")
    values: list[object] = []
    for value in call.names.values():
        values += value if isinstance(value, list) else [value]
    if len(values) > MAX_SCOPE_VALUES:
        raise Bypass(f"the scope has over {MAX_SCOPE_VALUES:,} values")
    if values and sum(map(len, map(str, (*call.names, *values)))) > MAX_SCOPE_CHARACTERS:
        raise Bypass(f"the scope is over {MAX_SCOPE_CHARACTERS:,} characters")
    if len(sources) > MAX_SOURCES:
        raise Bypass(f"the request has over {MAX_SOURCES:,} sources")


def scanned(texts: Iterable[str], job: Callable[[], T], deadline: Deadline) -> Steps[T]:
    """Run a job that reads these texts: here if they are short, else in a worker thread."""
    if sum(map(len, texts)) <= _READ_INLINE:
        return job()
    return (yield from deadline.spend(_READER, job))
