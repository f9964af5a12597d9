"""Where in the store a request's answers may be."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from semcache_core._runtime.digests import colocated, digest, long_digest
from semcache_core.matching.wording import canonical
from semcache_core.policy import Ruling
from semcache_core.scope import Names, shard_key
from semcache_core.types import Request

_PUBLIC = "public:"
# Parameters that say who asked, and those that change only how an answer travels.
_LABELS = ("user", "safety_identifier")
_NO_EFFECT = {*_LABELS, "stream", "stream_options", "timeout", "store", "prompt_cache_key"}

# Any other HTTP header may choose an account, a route or a language.
_PASSING_HEADER = re.compile(
    r"""
    # transport
      accept(-encoding|-charset)? | content-(type|length|encoding) | transfer-encoding | te | expect
    | connection | keep-alive | cache-control | pragma | (x-)?idempotency-key | x-server-timeout
    | (x-(ms|amz)-)?user-?agent | x-stainless-.* | x-goog-api-client | amz-sdk-.*
    # tracing
    | traceparent | tracestate | baggage | b3 | newrelic | sentry-trace | langsmith-trace
    | x-(b3|datadog)-.* | x-cloud-trace-context | (.*-)?(request|correlation|trace|span)-?id
    # what a signature is made over
    | (x-((amz|ms)-)?)?(date|timestamp|nonce|content-sha256) | (content-)?digest
    | content-md5 | dpop
    """,
    re.VERBOSE,
)
_SIGNATURE = re.compile(r"(x-(.*-)?)?signature(-input)?")
_SIGNER = re.compile(r'^AWS4-\S+ Credential=([^/]+)/|\bkeyid="([^"]+)"', re.IGNORECASE)


class History(NamedTuple):
    """One way of counting a request's earlier turns. The first is always the turns as they are."""

    turns: object
    question: str
    unseen: tuple[str, ...] = ()  # the asker's texts that it leaves out
    borrowed: tuple[str, ...] = ()  # other askers' wordings that stand in their place
    needs_meaning: bool = False
    needs_self_contained: bool = False
    read_only: bool = False

    def suits(self, ruling: Ruling) -> bool:
        independent = ruling.stands_alone if self.read_only else ruling.self_contained
        if self.needs_self_contained and not independent:
            return False
        return ruling.reuse == "meaning" or not self.needs_meaning


class Space(NamedTuple):
    """Entries that may answer for one another. Every key and vector partition derives from it."""

    id: str
    history: History
    verbatim_key: str
    key: str  # where the answer is, unless it fits only its own wording
    scope: str = ""
    intent: str | None = None
    private_to_user: bool | None = None  # None if the request names no user
    published: bool = False

    @property
    def shared(self) -> bool:
        """Others own its entries, so a reported one is blocked for this scope, not removed."""
        return self.published or self.history.read_only

    def wording_key(self, matcher: str) -> str:
        return colocated(self.id, "wording", canonical(self.history.question), matcher)

    def suits(self, ruling: Ruling) -> bool:
        return self.history.suits(ruling) and self.private_to_user in (None, ruling.private_to_user)


def partition(space: str, embedder: str, size: int) -> str:
    return colocated(space, embedder, size)


def askers_in(request: Request) -> list[str]:
    return [*map(str, filter(None, map(request.parameters.get, _LABELS)))]


def lasting_headers(
    headers: Mapping[str, object], set_by_server: Collection[str] = ()
) -> dict[str, object]:
    """Those that can change an answer. `set_by_server` holds cookies, as "name=value"."""
    lasting: dict[str, object] = {}
    for name, value in ((name.lower(), value) for name, value in headers.items()):
        signature = _SIGNATURE.fullmatch(name)
        if name == "cookie":
            if cookies := {c.strip() for c in str(value).split(";")} - {"", *set_by_server}:
                lasting[name] = sorted(cookies)
        elif (signature or name == "authorization") and (signer := _SIGNER.search(str(value))):
            lasting[name] = signer[1] or signer[2]  # who signed counts, the signature does not
        elif not (signature or _PASSING_HEADER.fullmatch(name)):
            lasting[name] = value
    return lasting


def own_spaces(
    request: Request, names: Names, histories: Sequence[History], intents: Sequence[str]
) -> Iterator[Space]:
    """Every space that the policy could choose, so that one read comes before it has to."""
    askers = askers_in(request)
    for history in histories:
        scope = _scope_digest(request, names, history.turns)
        for intent in (None, *intents):
            id_ = _space_id(scope, intent)
            for private in (False, True) if askers else (None,):
                id_ = colocated(id_, askers) if private else id_
                verbatim = colocated(id_, "verbatim", history.question)
                key = _canonical_key(id_, history.question) if intent else verbatim
                yield Space(id_, history, verbatim, key, scope, intent, private)


def published_space(names: Names, question: str) -> Space:
    """Values count as text, since a file of answers cannot tell 42 from "42"."""
    texts = {n: sorted(map(str, v)) if isinstance(v, list) else str(v) for n, v in names.items()}
    return _published(texts, question)


def published_spaces(flags: Collection[str], names: Names, question: str) -> list[Space]:
    """Those that these names may read, the most specific first."""
    shapes = [json.loads(f.removeprefix(_PUBLIC)) for f in sorted(flags) if f.startswith(_PUBLIC)]
    spaces = {}
    for shape in sorted(shapes, key=len, reverse=True):
        if set(shape) <= names.keys():
            values = {name: names[name] for name in shape}
            # Store format 1 kept each value's type.
            for space in (published_space(values, question), _published(values, question)):
                spaces[space.id] = space
    return list(spaces.values())


def published_flag(names: Names) -> str:
    """Tells readers which of their names to look for published answers under."""
    return _PUBLIC + json.dumps(sorted(names))


def match_key(names: Names, asked: str, stored: str) -> str:
    """Names a pair of questions for these callers, whatever the model or the documents."""
    return colocated(shard_key(names), "match", sorted([canonical(asked), canonical(stored)]))


@lru_cache(4096)
def _space_id(scope: str, intent: str | None) -> str:
    return colocated(scope, "private", intent)


def _published(names: object, question: str) -> Space:
    key = _canonical_key(id_ := digest("public", names), question)
    return Space(id_, History([], question), key, key, published=True)


def _canonical_key(space: str, question: str) -> str:
    return colocated(space, "canonical", canonical(question))


def _scope_digest(request: Request, names: Names, history: object) -> str:
    """All that changes the answer, apart from the question."""
    settings = {
        k: v for k, v in request.parameters.items() if v is not None and k not in _NO_EFFECT
    }
    headers = settings.get("extra_headers")
    settings["extra_headers"] = lasting_headers(headers) if headers else {}
    return colocated(
        shard_key(names),
        request.endpoint,
        request.model,
        settings,
        request.system,
        request.output_schema,
        request.attachments,
        history,
        request.context,
        request.continuation,
        by=long_digest if request.system or request.context else digest,
    )
