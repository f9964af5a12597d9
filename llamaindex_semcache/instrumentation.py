"""Learns from LlamaIndex's instrumentation which nodes an answer used, and if it parsed."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any

from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent
from llama_index.core.output_parsers.base import OutputParserException
from llama_index.core.schema import NodeWithScore
from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.span import active_span_id
from llama_index_instrumentation.span_handlers import NullSpanHandler

from semcache_core.adapters import Exchange, run

_recent: ContextVar[tuple[tuple[str, list[str]], ...]] = ContextVar("semcache_nodes", default=())
_REMEMBERED = 256
_OPENING = 80  # a long node may be split over several prompts
_QUICKLY_SEARCHED = 1_000_000  # words, over all searches
_UNPARSED = ValueError | LookupError | TypeError | OutputParserException


@dataclass
class _Span:
    parent: str | None
    latest: Exchange[Any] | None = None  # the last model call within it


_open: dict[str | None, _Span] = {}


def sources_of(node: NodeWithScore) -> list[str]:
    return [node.node.ref_doc_id or node.node.node_id]


def retrieved_within(texts: Iterable[str]) -> dict[str, list[str]]:
    """The sources of each recent node whose opening words are in these texts."""
    if not (recent := _recent.get()):
        return {}
    text, openings = " ".join(texts), list(dict.fromkeys(opening for opening, _ in recent))
    if not all(_within(openings, text)):  # some are of earlier questions, or are spaced otherwise
        openings = _within_words(openings, text.split())
    present = {opening: _spaced(opening) for opening in openings}
    found: dict[str, list[str]] = {}
    for opening, sources in recent:
        if opening in present:
            found.setdefault(present[opening], []).extend(sources)
    return found


def _within(parts: Iterable[str], text: str) -> Iterator[bool]:
    """Each search begins where the last ended, as nodes mostly stand in their retrieval's order."""
    place = 0
    for part in parts:
        if (found := text.find(part, place)) < 0:
            found = text.find(part, 0, place + len(part))
        place = place if found < 0 else found
        yield found >= 0


def _within_words(openings: list[str], words: list[str]) -> list[str]:
    if len(openings) * len(words) > _QUICKLY_SEARCHED:
        known = set(words)  # an opening's first and last words may be parts of longer ones
        openings = [opening for opening in openings if known.issuperset(opening.split()[1:-1])]
    return list(compress(openings, _within(map(_spaced, openings), " ".join(words))))


def _spaced(text: str) -> str:
    return " ".join(text.split())


def note_call(exchange: Exchange[Any]) -> None:
    if span := _open.get(active_span_id.get()):
        span.latest = exchange


class _Failures(NullSpanHandler):
    """Forgets an answer that the step which asked for it could not use, so that a retry asks."""

    def span_enter(self, id_: str, *args: Any, parent_id: str | None = None, **_: Any) -> None:
        _open[id_] = _Span(parent_id)

    def span_exit(self, id_: str, *args: Any, **_: Any) -> None:
        span = _open.pop(id_, None)
        if span and span.latest and (parent := _open.get(span.parent)):
            parent.latest = span.latest

    def span_drop(self, id_: str, *args: Any, err: object = None, **_: Any) -> None:
        span = _open.pop(id_, None)
        only_parses = "predict-" in id_ and isinstance(err, Exception)
        if span and span.latest and (only_parses or isinstance(err, _UNPARSED)):
            run(span.latest.forget())


class _Retrievals(BaseEventHandler):
    def handle(self, event: Any, **kwargs: Any) -> None:
        if isinstance(event, RetrievalEndEvent):
            new = [(n.get_content()[:_OPENING].strip(), sources_of(n)) for n in event.nodes]
            _recent.set((*_recent.get()[-_REMEMBERED:], *(item for item in new if item[0])))


@cache
def instrument() -> None:
    get_dispatcher().add_event_handler(_Retrievals())
    get_dispatcher().add_span_handler(_Failures())
