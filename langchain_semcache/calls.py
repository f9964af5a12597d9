"""Finds the model call on whose behalf LangChain is asking the cache.

A cache is given only two strings. They lack the endpoint, the key, a string LLM's call
arguments, and changes made to a model after its first call, so they are not enough to tell
two calls apart. No hook offers the model itself; the calling frame does.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel

from semcache_core.path.turn import Lookup

_DEPTH = 12  # room for a subclass or wrapper of the application's


class Pending(BaseCallbackHandler):
    """The misses of one call. It lives among the call's handlers, to hear of its failure."""

    run_inline = True

    def __init__(self, abandon: Callable[[Lookup], None]) -> None:
        self._abandon = abandon
        self.lookups: list[Lookup | None] = []  # in the order in which their answers will come
        self.streamed = False

    def on_llm_new_token(self, *args: Any, **kwargs: Any) -> None:
        self.streamed = True

    def on_stream_event(self, *args: Any, **kwargs: Any) -> None:
        self.streamed = True

    def on_llm_error(self, *args: Any, **kwargs: Any) -> None:
        self.give_up()

    def give_up(self) -> None:
        while self.lookups:
            if lookup := self.lookups.pop():
                self._abandon(lookup)


@dataclass(frozen=True)
class Call:
    model: BaseLanguageModel[Any]
    chat: bool
    arguments: dict[str, Any]
    manager: Any  # a chat call's run manager, or this prompt's callback manager
    managers: list[Any]  # those of the whole batch

    def pending(self, abandon: Callable[[Lookup], None]) -> Pending:
        for handler in self.manager.handlers:
            if isinstance(handler, Pending) and handler._abandon == abandon:
                return handler
        pending = Pending(abandon)
        for manager in dict.fromkeys(self.managers):
            manager.handlers = [*manager.handlers, pending]  # the old list may be shared
        return pending


def current_call(llm_string: str) -> Call | None:
    """None if the cache is being called directly, not by a model."""
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None or frame.f_back is None:
            break
        module = frame.f_globals.get("__name__", "")
        if module.startswith("langchain_core.language_models."):
            here = frame.f_locals
            if here.get("llm_string") != llm_string:
                break
            if module.endswith("chat_models"):
                manager = here["run_manager"]
                return manager and Call(here["self"], True, _arguments(here), manager, [manager])
            batch = frame.f_back.f_locals
            managers = batch["callback_managers"]
            position = (
                here["missing_prompt_idxs"][here["i"]] if "new_results" in here else here["i"]
            )
            return Call(batch["self"], False, _arguments(batch), managers[position], managers)
        frame = frame.f_back
    return None


def _arguments(variables: dict[str, Any]) -> dict[str, Any]:
    return {**variables["kwargs"], "stop": variables["stop"]}
