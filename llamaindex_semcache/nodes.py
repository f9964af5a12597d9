"""Remembers the nodes that a request has just retrieved, to make them its answer's sources."""

from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent
from llama_index.core.schema import NodeWithScore
from llama_index_instrumentation import get_dispatcher

_recent: ContextVar[tuple[tuple[str, list[str]], ...]] = ContextVar("semcache_nodes", default=())
_REMEMBERED = 256
_OPENING = 80  # a long node may be split over several prompts


def sources_of(node: NodeWithScore) -> list[str]:
    return [node.node.ref_doc_id or node.node.node_id]


def retrieved_within(texts: Iterable[str]) -> dict[str, list[str]]:
    """The sources of each recent node whose opening words are in these texts."""
    prompt = " ".join(" ".join(texts).split())
    found: dict[str, list[str]] = {}
    for opening, sources in _recent.get():
        if opening in prompt:
            found.setdefault(opening, []).extend(sources)
    return found


class _Watcher(BaseEventHandler):
    def handle(self, event: Any, **kwargs: Any) -> None:
        if isinstance(event, RetrievalEndEvent):
            new = [
                (" ".join(n.get_content()[:_OPENING].split()), sources_of(n)) for n in event.nodes
            ]
            _recent.set((*_recent.get()[-_REMEMBERED:], *(item for item in new if item[0])))


@cache
def watch_retrievals() -> None:
    get_dispatcher().add_event_handler(_Watcher())
