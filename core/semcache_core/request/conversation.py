"""Lets an earlier turn that the cache served or stored count as that entry, not as its wording."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from semcache_core._runtime.digests import colocated
from semcache_core._runtime.memo import Memo
from semcache_core._runtime.steps import Steps
from semcache_core._runtime.workers import Deadline
from semcache_core.freshness import tags
from semcache_core.options import Options
from semcache_core.policy import MAX_QUESTION_CHARACTERS, is_small_talk
from semcache_core.records import Entry, parsed
from semcache_core.request.keys import History
from semcache_core.request.stages import Admitted, Lookup, Query
from semcache_core.scope import current_names, shard_key
from semcache_core.stores.client import StoreClient
from semcache_core.stores.contract import Record, Write
from semcache_core.types import Fault, strings_in

Turn = Mapping[str, Any]
_OPENING_TURNS = 40  # two conversations that agree for longer than this are too rare to look for


class _Counted(BaseModel, frozen=True):
    """What a question counts as, once it is an earlier turn."""

    wording: str
    self_contained: bool


class Conversations:
    def __init__(self, client: StoreClient, options: Options) -> None:
        self._client, self._options = client, options
        self._noted: Memo[str, str] = Memo(10_000)  # the entry that each note was written for

    def histories(self, admitted: Admitted) -> Steps[list[History]]:
        """The ways of counting the request's earlier turns, from the strictest to the loosest."""
        request, policy = admitted.call.request, self._options.policy
        turns, question = list(request.history), request.question
        ways = [History(turns, question)]
        if not (turns or request.summary):
            return ways
        if request.summary:
            unseen = tuple(strings_in([[t.get("content"), t.get("calls")] for t in turns]))
            ways.append(History(request.summary, question, unseen, needs_meaning=True))
        elif policy.matches_by_meaning and admitted.control.match != "exact":
            counted = yield from self._counted(admitted, turns)
            last = max((i for i, turn in counted.items() if turn.self_contained), default=0)
            ways.append(_recounted(turns, question, counted, last, request.continuation))
            if not request.continuation:
                ways.append(_recounted(turns, question, counted, len(turns), False))
        if policy.share_across_conversations:
            ways.append(History([], question, needs_self_contained=True, read_only=True))
        return [way for i, way in enumerate(ways) if all(way.turns != w.turns for w in ways[:i])]

    def remember(self, query: Query, entry: Entry) -> None:
        """Note that the question counts as this entry's, if a later turn could gain by that."""
        request = query.call.request
        greeted = request.history and any(s.history.needs_self_contained for s in query.targets)
        if not (query.call.visible and query.intent and query.kind == "entry"):
            return
        if entry.question == request.question and not (greeted or query.wordings):
            return  # with a wording, it counted as another question until now
        key = _turn_key(query, request.question)
        if self._noted.get(key) != entry.id:
            self._noted.put(key, entry.id)
            counted = _Counted(wording=entry.question, self_contained=query.ruling.self_contained)
            labels = entry.tags() | tags(query.call.names)
            note = Record(key, "note", counted.model_dump_json().encode(), labels, entry.expires_at)
            with suppress(Fault):  # the answer stands without it
                self._client.put(Write(note, query.invalidation_token))

    def keep(self, id_: str, data: Any, hit: Lookup) -> Steps[None]:
        """Keep an adapter's data about a hit, for a later request that refers to it by id.

        It lasts for the cache's TTL, and is invalidated with the entry that was served.
        """
        query, entry = hit.query, hit.found.entry
        assert query and entry
        key, labels = _id_key(id_, query.call.names), entry.tags() | tags(query.call.names)
        expires_at = self._options.clock() + self._options.ttl
        note = Record(key, "note", json.dumps(data).encode(), labels, expires_at)
        # Waited for: the request that refers to it may reach another process at once.
        yield from self._client.write(
            Write(note, query.invalidation_token), Deadline(self._options.timeout)
        )

    def recall(self, id_: str) -> Steps[Any]:
        key = _id_key(id_, current_names())
        snapshot = yield from self._client.read([key], Deadline(self._options.timeout))
        return json.loads(snapshot.bodies.get(key, "null"))

    def _counted(self, admitted: Admitted, turns: Sequence[Turn]) -> Steps[dict[int, _Counted]]:
        keys = {
            place: _turn_key(admitted, text)
            for place, turn in enumerate(turns[:_OPENING_TURNS])
            if _is_user(turn)
            and isinstance(text := turn.get("content"), str)
            and len(text) <= MAX_QUESTION_CHARACTERS
        }
        if not keys:
            return {}
        notes = (yield from self._client.read(list(keys.values()), admitted.deadline)).bodies
        return {i: note for i, key in keys.items() if (note := parsed(_Counted, notes.get(key)))}


def _recounted(
    turns: Sequence[Turn],
    question: str,
    counted: Mapping[int, _Counted],
    self_contained_at: int,
    continuation: bool,
) -> History:
    """With each entry's wording, and with no small talk before the self-contained question."""
    dropped = set(_small_talk(turns[:self_contained_at]))
    reworded = {i: c.wording for i, c in counted.items() if c.wording != turns[i]["content"]}
    if continuation:  # the question is then the last of the asker's turns
        asked_at = max((i for i, turn in enumerate(turns) if _is_user(turn)), default=-1)
        question = reworded.get(asked_at, question)
    return History(
        [
            {**turn, "content": reworded[i]} if i in reworded else turn
            for i, turn in enumerate(turns)
            if i not in dropped
        ],
        question,
        unseen=tuple(turns[i]["content"] for i in sorted({*dropped, *reworded})),
        borrowed=tuple(reworded.values()),
        needs_self_contained=self_contained_at == len(turns),
    )


def _small_talk(turns: Sequence[Turn]) -> Iterator[int]:
    """The places of each greeting or thanks, and of its reply."""
    for place, (said, reply) in enumerate(pairwise(turns)):
        if _is_plain(said, "user") and is_small_talk(said["content"]):
            yield from (place, place + 1) if _is_plain(reply, "assistant") else ()


def _is_plain(turn: Turn, role: str) -> bool:
    return len(turn) == 2 and turn.get("role") == role and isinstance(turn.get("content"), str)


def _is_user(turn: Turn) -> bool:
    return turn.get("role") == "user"


def _turn_key(admitted: Admitted, question: str) -> str:
    return colocated(shard_key(admitted.call.names), "turn", admitted.call.request.model, question)


def _id_key(id_: str, names: Mapping[str, object]) -> str:
    return colocated(shard_key(names), "note", id_)
