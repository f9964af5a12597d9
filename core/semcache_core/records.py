"""What the cache keeps in a store: entries, notes and flags. A change needs a new store format."""

from operator import methodcaller
from typing import Literal, TypeVar

from pydantic import BaseModel, JsonValue, SkipValidation

from semcache_core._runtime.digests import colocated, digest
from semcache_core.freshness import tags
from semcache_core.matching.wording import canonical
from semcache_core.scope import Names, Value
from semcache_core.stores.contract import Record
from semcache_core.types import Usage

M = TypeVar("M", bound=BaseModel)
_Json = SkipValidation[JsonValue]  # what was parsed from JSON needs no second look
ADOPTED = tags({"semcache": "adopted"})
_LONGEST_QUESTION = 1000  # longer ones count as they are
_YEAR = 365 * 86400
SampleKind = Literal["match", "near miss", "found wrong"]
_SLOTS = 500  # samples of each kind in a shard; a new one takes the place of a random old one

# Flags
OFF = "off:"  # followed by an intent, or by nothing for all
OFF_TENANT = "off-tenant:"  # followed by a digest, so that the switch outlasts an erasure
TENANT_NAME = "tenant:"  # followed by the name of a tenant that is switched off, to show it
NAME_IN_USE = "name:"  # followed by a name that requests to this store have carried

_is_switch = methodcaller("startswith", (OFF, OFF_TENANT))

DISABLED = "the cache is disabled"


class Entry(BaseModel, frozen=True):
    id: str
    key: str
    space: str  # the digest of scope and intent, checked again on every read
    question: str
    answer: _Json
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
    reading: _Json = None
    findings: _Json = None

    @property
    def text(self) -> str:
        return str(self.answer) if self.spoken is None else self.spoken

    def tags(self) -> frozenset[str]:
        own = {"entry_id": self.id, "intent": self.intent, "topic": self.topic}
        found = tags(self.names) | tags({**own, "source": list(self.sources)})
        found |= call_tags(self.model, self.question)
        return found | ADOPTED if self.adopted else found


class Wording(BaseModel, frozen=True):
    """Points a verified wording at its entry. It has no vector, so it leads to no other match."""

    entry_key: str
    entry_id: str
    distance: float
    match: str
    reading: _Json = None  # of this wording, as in an entry


def call_tags(model: str | None, question: str | None) -> frozenset[str]:
    """A question counts in the form on which the exact tier matches it."""
    if question is not None and len(question) <= _LONGEST_QUESTION:
        question = canonical(question)
    return tags({"model": model, "question": question})


def block_record(match: str, now: float, entry_id: str | None = None) -> Record:
    """Says that two questions differ, or that one shared entry is wrong. It holds no text."""
    body = (entry_id or "wrong").encode()
    return Record(match, "note", body, frozenset(), now + _YEAR, pinned=True)


def blocks(body: bytes | None, entry_id: str) -> bool:
    return body in (b"wrong", entry_id.encode())


def parsed(kind: type[M], body: bytes | None) -> M | None:
    """None for a record that is absent or corrupt."""
    try:
        return None if body is None else kind.model_validate_json(body)
    except ValueError:
        return None


class Sample(BaseModel, frozen=True):
    """A match or a near miss, kept for a person to review."""

    kind: SampleKind
    a: str  # stored
    b: str  # asked
    distance: float
    reason: str
    intent: str | None
    match: str
    observation: str | None


def sample_tags(kind: SampleKind) -> frozenset[str]:
    return tags({"semcache sample": kind})


def sample_record(sample: Sample, entry: Entry, asker: frozenset[str]) -> Record:
    """It holds text, so it expires and is invalidated with the entry and with its asker's tags."""
    labels = entry.tags() | asker | sample_tags(sample.kind)
    key = colocated(sample.match[0], "sample", sample.kind, int(sample.match, 16) % _SLOTS)
    return Record(key, "note", sample.model_dump_json().encode(), labels, entry.expires_at)


def tenant_off_flag(tenant: object) -> str:
    return OFF_TENANT + digest(str(tenant))


def off_flags(intent: str | None, names: Names) -> set[str]:
    """Any of these stops a request of this intent with these names."""
    tenant = names.get("tenant", [])
    tenants = tenant if isinstance(tenant, list) else [tenant]
    return {OFF, f"{OFF}{intent or ''}", *map(tenant_off_flag, tenants)}


def switched_off(flags: frozenset[str], intent: str | None, names: Names) -> bool:
    return any(map(_is_switch, flags)) and not flags.isdisjoint(off_flags(intent, names))
