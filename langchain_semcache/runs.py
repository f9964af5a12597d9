"""Finds out what LangChain does not tell a cache: which call is asking, and what led to it.

A cache is given only two strings. They lack the endpoint, the key, the config, and changes made
to a model after its first call. No hook offers the model itself; the calling frame does. The
rest comes from a handler that watches every run.
"""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from pydantic import ValidationError

Config = Mapping[str, Any]

_DEPTH = 24  # frames, with room for a subclass or wrapper of the application's
_latest_chat: ContextVar[UUID | None] = ContextVar("semcache_latest_chat", default=None)
_QUESTION_NAMES = ("question", "query", "user_question", "user_query")
_INPUT_NAMES = ("input", "user_input")  # a question only beside a context


@dataclass(frozen=True)
class Lineage:
    """What led to a model call."""

    configs: Sequence[Config] = ()  # from the outermost to the call's own
    output_schema: Any = None
    question: str | None = None
    fillings: Sequence[str] = ()  # the prompt template's other values
    documents: Sequence[Document] = ()
    retried: bool = False


@dataclass(frozen=True)
class Call:
    model: BaseLanguageModel[Any]
    prompt: str | Sequence[BaseMessage]
    arguments: dict[str, Any]
    manager: Any  # a chat call's run manager, or this prompt's callback manager
    lineage: Lineage
    batch: Sequence[Any] = ()  # the managers of a string LLM's whole batch
    rewritten: Sequence[str] = ()  # the strings that a wrapper around the cache has changed

    @property
    def chat(self) -> bool:
        return not isinstance(self.prompt, str)


def current_call(prompt: str, llm_string: str) -> Call | None:
    """The call on whose behalf the cache is being asked, if it is in sight."""
    frames = _model_frames()
    if "llm_string" not in (here := next(frames, {})):
        return None
    strings = {"prompt": prompt, "llm_string": llm_string}
    rewritten = [text for name, text in strings.items() if here.get(name) != text]
    if "messages" in here:
        if not (manager := here["run_manager"]):
            return None
        lineage = runs.lineage(manager)
        return Call(
            here["self"], here["messages"], _arguments(here), manager, lineage, (), rewritten
        )
    caller = next(frames)
    managers = caller["callback_managers"]
    position = here["missing_prompt_idxs"][here["i"]] if "new_results" in here else here["i"]
    lineage = runs.lineage(managers[position], _configs(frames, position))
    model, arguments = caller["self"], _arguments(caller)
    return Call(model, here["prompt"], arguments, managers[position], lineage, managers, rewritten)


def current_run_manager(model: object) -> Any:
    """LangChain does not pass one to `_stream`."""
    return next((v.get("run_manager") for v in _model_frames() if v.get("self") is model), None)


def enclosing_configs() -> list[Config]:
    return [var_child_runnable_config.get() or {}]


def _model_frames() -> Iterator[dict[str, Any]]:
    """The variables of LangChain's model code on the stack, the nearest first."""
    frames, frame = [], inspect.currentframe()
    for _ in range(_DEPTH):
        if not (frame := frame and frame.f_back):
            break
        if frame.f_globals.get("__name__", "").startswith("langchain_core.language_models."):
            frames.append(frame)
    return (frame.f_locals for frame in frames)


def _configs(frames: Iterator[dict[str, Any]], position: int = 0) -> list[Config]:
    """The enclosing run's config and the call's. Handlers are not told of `configurable`."""
    own = next((variables["config"] for variables in frames if "config" in variables), None)
    own = own[position] if isinstance(own, list) else own
    return [*enclosing_configs(), own or {}]


def _arguments(variables: dict[str, Any]) -> dict[str, Any]:
    return {**variables["kwargs"], "stop": variables["stop"]}


@dataclass
class _Run:
    parent: UUID | None
    is_parser: bool = False
    query: str = ""
    output_schema: Any = None
    configs: Sequence[Config] = ()
    retried: bool = False
    # The latest of each beneath this run.
    variables: Mapping[str, Any] | None = None
    retrievals: deque[tuple[str, list[Document]]] = field(default_factory=lambda: deque(maxlen=32))
    forget_answer: Callable[[], None] | None = None


def sources_of(document: Document) -> list[str]:
    """Both, because a vector store invents ids that the application may never see."""
    return [str(name) for name in (document.id, document.metadata.get("source")) if name]


class Runs(BaseCallbackHandler):
    """Follows templates, retrievals and schemas to a model, and parse errors back from it."""

    run_inline = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: LRUCache[UUID | None, _Run] = LRUCache(20_000)  # an abandoned run never ends

    def lineage(self, manager: Any, configs: Sequence[Config] = ()) -> Lineage:
        with self._lock:
            own = self._open.get(getattr(manager, "run_id", None)) or _Run(None, configs=configs)
            above = list(self._upwards(manager.parent_run_id))
            variables = next((run.variables for run in above if run.variables), {})
            retrievals = list(next((run.retrievals for run in above if run.retrievals), ()))
        documents = [document for _, found in retrievals for document in found]
        lists = [value for value in variables.values() if isinstance(value, list)]
        documents += [item for value in lists for item in value if isinstance(item, Document)]
        question = _question(variables, [query for query, _ in retrievals])
        return Lineage(
            [*own.configs, {"metadata": manager.metadata}],
            own.output_schema,
            question,
            [str(value) for value in variables.values() if value is not question],
            documents,
            _is_retry(manager.tags) or any(run.retried for run in above),
        )

    def in_chat_call(self) -> bool:
        with self._lock:
            return _latest_chat.get() in self._open

    def answered(self, parent: UUID | None, forget: Callable[[], None]) -> None:
        with self._lock:
            if run := self._open.get(parent):
                run.forget_answer = forget

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        parent, kind = kwargs.get("parent_run_id"), kwargs.get("run_type")
        retried = _is_retry(kwargs.get("tags") or ())
        with self._lock:
            self._open[run_id] = _Run(parent, kind == "parser", retried=retried)
            if kind == "prompt" and (above := self._open.get(parent)):
                above.variables = inputs if isinstance(inputs, Mapping) else {"": inputs}

    def on_retriever_start(
        self, serialized: Any, query: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        with self._lock:
            self._open[run_id] = _Run(kwargs.get("parent_run_id"), query=query)

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any
    ) -> None:
        schema = kwargs.get("options", {}).get("ls_structured_output_format")
        run = _Run(None, output_schema=schema, configs=_configs(_model_frames()))
        _latest_chat.set(run_id)
        with self._lock:
            self._open[run_id] = run

    def on_retriever_end(
        self, documents: Sequence[Document], *, run_id: UUID, **kwargs: Any
    ) -> None:
        found = [document for document in documents if isinstance(document, Document)]
        with self._lock:
            if (run := self._open.pop(run_id, None)) is None:
                return
            above = list(self._upwards(run.parent))
            if not any(other.query for other in above):  # else only the outer one's choice counts
                for other in above:
                    other.retrievals.append((run.query, found))

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            run = self._open.pop(run_id, None)
            if run and (above := self._open.get(run.parent)):
                above.forget_answer = run.forget_answer or above.forget_answer
                above.variables = run.variables or above.variables

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            chain = list(self._upwards(run_id))
            self._open.pop(run_id, None)
            rejected = isinstance(error, OutputParserException | ValidationError | JSONDecodeError)
            if not (chain and isinstance(error, Exception) and (rejected or chain[0].is_parser)):
                return
            holder = next((run for run in chain if run.forget_answer), chain[0])
            forget, holder.forget_answer = holder.forget_answer, None
        if forget:
            forget()

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        self.on_chain_start(None, None, run_id=run_id, parent_run_id=kwargs.get("parent_run_id"))

    def _ended(self, outcome: Any, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            self._open.pop(run_id, None)

    on_llm_end = on_llm_error = on_tool_end = on_tool_error = on_retriever_error = _ended  # type: ignore[assignment]

    def _upwards(self, run_id: UUID | None) -> Iterator[_Run]:
        seen = set()  # an application may give nested runs one id
        while run_id not in seen and (run := self._open.get(run_id)):
            seen.add(run_id)
            yield run
            run_id = run.parent


def _question(variables: Mapping[str, Any], queries: list[str]) -> str | None:
    """The value that was retrieved for, else the one that is named as a question."""
    names = (*_QUESTION_NAMES, *(_INPUT_NAMES if "context" in variables else ()))
    texts = {name: value for name, value in variables.items() if isinstance(value, str)}
    named = (texts[name] for name in names if name in texts)
    return next((text for text in texts.values() if text in queries), None) or next(named, None)


def _is_retry(tags: Sequence[str]) -> bool:
    """`with_retry` tags each attempt after the first."""
    return any(str(tag).startswith("retry:attempt:") for tag in tags)


# On import, so that no run is half seen when the first cache is made or unpickled.
runs = Runs()
register_configure_hook(ContextVar("semcache_runs", default=runs), inheritable=True)
