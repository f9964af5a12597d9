"""What is kept in a store. A change here needs a new store format."""

from typing import TypeVar

from pydantic import BaseModel, JsonValue

from semcache_core.freshness import tags
from semcache_core.scope import Value
from semcache_core.stores.contract import Record
from semcache_core.types import Usage

M = TypeVar("M", bound=BaseModel)
ADOPTED = tags({"semcache": "adopted"})
_YEAR = 365 * 86400


class Entry(BaseModel, frozen=True):
    id: str
    key: str
    space: str  # the digest of scope and intent, checked again on every read
    question: str
    answer: JsonValue
    spoken: str | None  # the start of the answer as a person would read it, unless it is just that
    names: dict[str, Value | list[Value]]
    model: str | None
    intent: str | None
    topic: str | None
    reusable_because: str
    by_meaning: bool  # whether it has a vector
    sources: dict[str, str | None]
    adopted: bool = False  # it has taken on sources, which the notes made before lack
    usage: Usage
    generation_seconds: float
    created_at: float
    expires_at: float
    # What the policy made of the question and of the answer, for a reader's policy to judge.
    reading: JsonValue = None
    findings: JsonValue = None

    @property
    def text(self) -> str:
        return str(self.answer) if self.spoken is None else self.spoken

    def tags(self) -> frozenset[str]:
        own = {"entry_id": self.id, "intent": self.intent, "topic": self.topic}
        found = tags(self.names) | tags({**own, "source": list(self.sources)})
        return found | ADOPTED if self.adopted else found


class Wording(BaseModel, frozen=True):
    """Points a verified wording at its entry. It has no vector, so it leads to no other match."""

    entry_key: str
    entry_id: str
    distance: float
    match: str
    reading: JsonValue = None  # of this wording, as in an entry


def block_record(match: str, now: float) -> Record:
    """Says that two questions differ. It holds no text, and outlives their entries."""
    return Record(match, "note", b"wrong", frozenset(), now + _YEAR, pinned=True)


def parsed(kind: type[M], body: bytes | None) -> M | None:
    """None for a record that is absent or corrupt."""
    try:
        return None if body is None else kind.model_validate_json(body)
    except ValueError:
        return None
