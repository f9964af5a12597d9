"""Watches every LangChain run for two things that no cache is told."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from json import JSONDecodeError
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import OutputParserException
from langchain_core.tracers.context import register_configure_hook
from pydantic import ValidationError


@dataclass
class _Run:
    parent: UUID | None
    is_parser: bool = False
    output_schema: Any = None
    forget_answer: Callable[[], None] | None = None  # the latest answer given beneath this run


class Runs(BaseCallbackHandler):
    """Knows a call's output schema, and forgets an answer that a later parser rejects."""

    run_inline = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: LRUCache[UUID | None, _Run] = LRUCache(50_000)  # an abandoned run never ends

    def output_schema(self, run_id: UUID) -> Any:
        with self._lock:
            return run.output_schema if (run := self._open.get(run_id)) else None

    def answered(self, parent: UUID | None, forget: Callable[[], None]) -> None:
        with self._lock:
            if run := self._open.get(parent):
                run.forget_answer = forget

    def on_chat_model_start(
        self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if schema := kwargs.get("options", {}).get("ls_structured_output_format"):
            with self._lock:
                self._open[run_id] = _Run(None, output_schema=schema)

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            self._open[run_id] = _Run(
                kwargs.get("parent_run_id"), kwargs.get("run_type") == "parser"
            )

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            run = self._open.pop(run_id, None)
        if run and run.forget_answer:
            self.answered(run.parent, run.forget_answer)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        with self._lock:
            run = self._open.pop(run_id, None)
            rejected = isinstance(error, OutputParserException | ValidationError | JSONDecodeError)
            if not (run and isinstance(error, Exception) and (rejected or run.is_parser)):
                return
            while run and not run.forget_answer:
                run = self._open.get(run.parent)
            if not run:
                return
            forget, run.forget_answer = run.forget_answer, None
        if forget:
            forget()

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chain_end(None, run_id=run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chain_end(None, run_id=run_id)


@cache
def watch_runs() -> Runs:
    runs = Runs()
    register_configure_hook(ContextVar("semcache_runs", default=runs), inheritable=True)
    return runs
