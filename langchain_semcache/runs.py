"""Watches every LangChain run for what no cache is told."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from json import JSONDecodeError
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.exceptions import OutputParserException
from langchain_core.tracers.context import register_configure_hook
from pydantic import ValidationError

_latest_chat: ContextVar[UUID | None] = ContextVar("semcache_latest_chat", default=None)
_QUESTION_NAMES = ("question", "query", "user_question", "user_query")
_INPUT_NAMES = ("input", "user_input")  # a question only beside a context


@dataclass(frozen=True)
class Lineage:
    """What led to a model call."""

    question: str | None
    fillings: list[str]  # the prompt template's other values
    sources: list[str]
    documents: list[str]
    output_schema: Any


@dataclass
class _Run:
    parent: UUID | None
    is_parser: bool = False
    query: str = ""
    output_schema: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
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

    def lineage(self, parent: UUID | None, own: UUID | None) -> Lineage:
        with self._lock:
            above = list(self._upwards(parent))
            variables = next((run.variables for run in above if run.variables), {})
            retrievals = list(next((run.retrievals for run in above if run.retrievals), ()))
            schema = run.output_schema if (run := self._open.get(own)) else None
        documents = [document for _, found in retrievals for document in found]
        lists = [value for value in variables.values() if isinstance(value, list)]
        documents += [item for value in lists for item in value if isinstance(item, Document)]
        question = _question(variables, [query for query, _ in retrievals])
        return Lineage(
            question,
            [str(value) for value in variables.values() if value is not question],
            [source for document in documents for source in sources_of(document)],
            [document.page_content for document in documents],
            schema,
        )

    def current_metadata(self) -> Mapping[str, Any]:
        """That of the chat call under way in this context, if there is one."""
        with self._lock:
            return run.metadata if (run := self._open.get(_latest_chat.get())) else {}

    def answered(self, parent: UUID | None, forget: Callable[[], None]) -> None:
        with self._lock:
            if run := self._open.get(parent):
                run.forget_answer = forget

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        parent, kind = kwargs.get("parent_run_id"), kwargs.get("run_type")
        with self._lock:
            self._open[run_id] = _Run(parent, is_parser=kind == "parser")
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
        _latest_chat.set(run_id)
        with self._lock:
            self._open[run_id] = _Run(
                None, output_schema=schema, metadata=kwargs.get("metadata") or {}
            )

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


@cache
def watch_runs() -> Runs:
    runs = Runs()
    register_configure_hook(ContextVar("semcache_runs", default=runs), inheritable=True)
    return runs
