"""Matches and near misses, kept for a person to review."""

from typing import Literal

from pydantic import BaseModel

from semcache_core._runtime.digests import colocated
from semcache_core.freshness import tags
from semcache_core.state.entries import Entry
from semcache_core.stores.contract import Record

SampleKind = Literal["match", "near miss", "found wrong"]
SLOTS = 500  # for each kind and home; a new sample takes the place of a random old one


class Sample(BaseModel, frozen=True):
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
    key = colocated(sample.match[0], "sample", sample.kind, int(sample.match, 16) % SLOTS)
    return Record(key, "note", sample.model_dump_json().encode(), labels, entry.expires_at)
