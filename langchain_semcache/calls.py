"""Finds the model call on whose behalf the cache is being asked.

A cache is given only two strings. They lack the endpoint, the key, a string LLM's call
arguments, and changes made to a model after its first call, so they are not enough to tell
two calls apart. No hook offers the model itself; the calling frame does.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage

_DEPTH = 16  # room for a subclass or wrapper of the application's


@dataclass(frozen=True)
class Call:
    model: BaseLanguageModel[Any]
    prompt: str | Sequence[BaseMessage]
    arguments: dict[str, Any]
    manager: Any  # a chat call's run manager, or this prompt's callback manager
    batch: Sequence[Any] = ()  # the managers of a string LLM's whole batch

    @property
    def chat(self) -> bool:
        return not isinstance(self.prompt, str)


def current_call(prompt: str, llm_string: str) -> Call | None:
    """None if the cache is being called directly, not by a model."""
    frame = next(_model_frames(), None)
    if not (frame and frame.f_back and (here := frame.f_locals).get("llm_string") == llm_string):
        return None
    if "messages" in here:
        manager = here["run_manager"]
        return Call(here["self"], here["messages"], _arguments(here), manager) if manager else None
    caller = frame.f_back.f_locals
    managers = caller["callback_managers"]
    position = here["missing_prompt_idxs"][here["i"]] if "new_results" in here else here["i"]
    return Call(caller["self"], prompt, _arguments(caller), managers[position], managers)


def current_run_manager(model: object) -> Any:
    """LangChain does not pass one to `_stream`."""
    variables = (frame.f_locals for frame in _model_frames())
    return next((v.get("run_manager") for v in variables if v.get("self") is model), None)


def _model_frames() -> Iterator[FrameType]:
    def frames(frame: FrameType | None) -> Iterator[FrameType]:
        while frame:
            yield frame
            frame = frame.f_back

    return iter(
        [
            frame
            for frame in islice(frames(inspect.currentframe()), _DEPTH)
            if frame.f_globals.get("__name__", "").startswith("langchain_core.language_models.")
        ]
    )


def _arguments(variables: dict[str, Any]) -> dict[str, Any]:
    return {**variables["kwargs"], "stop": variables["stop"]}
