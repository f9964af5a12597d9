"""Where in the store a request's answers may be."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from semcache_core._runtime.digests import colocated, digest
from semcache_core.policy.options import Intent
from semcache_core.scope import LABEL, Names, checked, current_names, shard_key
from semcache_core.types import Bypass, Request, SetupError

_PUBLIC = "public:"
# Parameters that say who asked, and those that change only how an answer travels.
_LABELS = ("user", "safety_identifier")
_NO_EFFECT = {*_LABELS, "stream", "stream_options", "timeout", "store", "prompt_cache_key"}
# Any other header may choose an account or a route.
_PASSING_HEADER = re.compile(
    r"x-stainless-|content-|accept|connection|user-agent|cookie|idempotency|trace|baggage"
    r"|sentry-|x-b3-|x-datadog-|x-amzn-trace|.*(?:request|correlation)-id"
)


def lasting_headers(headers: Mapping[str, object]) -> dict[str, object]:
    return {k.lower(): v for k, v in headers.items() if not _PASSING_HEADER.match(k.lower())}


def request_names(request: Request, required: Sequence[str]) -> Names:
    """The names of `scope()` together with those that the request carries."""
    names = dict(current_names())
    for name, given in request.names.items():
        try:
            value = checked({name: given})[name]
        except SetupError:
            raise Bypass(f"the call's {name} is empty or not a plain value") from None
        if str(names.setdefault(name, value)) != str(value):
            raise Bypass(f"the call and scope() disagree on {name}")
    if labels := [str(label) for name in _LABELS if (label := request.parameters.get(name))]:
        scoped = names.get(LABEL, [])
        names[LABEL] = [*(scoped if isinstance(scoped, list) else [scoped]), *labels]
    if missing := [name for name in required if name not in names]:
        raise Bypass(f"the scope lacks {', '.join(missing)}")
    return names


def scope_digest(request: Request, names: Names, history: object) -> str:
    """All that changes the answer, apart from the question."""
    settings = {k: v for k, v in request.parameters.items() if k not in _NO_EFFECT}
    settings["extra_headers"] = lasting_headers(settings.get("extra_headers") or {})
    return colocated(
        shard_key(names),
        request.endpoint,
        request.model,
        {k: v for k, v in settings.items() if v is not None},
        request.system,
        request.output_schema,
        request.attachments,
        history,
        request.context,
        request.continuation,
    )


@dataclass(frozen=True)
class Space:
    """Entries that may answer for one another. Every key and partition derives from it."""

    id: str
    public: bool = False

    @classmethod
    def private(cls, scope: str, intent: Intent | None) -> "Space":
        return cls(colocated(scope, "private", intent.name if intent else None))

    @classmethod
    def published(cls, names: Names) -> "Space":
        return cls(digest("public", dict(names)), public=True)

    def verbatim_key(self, question: str) -> str:
        return colocated(self.id, "verbatim", question)

    def canonical_key(self, form: str) -> str:
        return colocated(self.id, "canonical", form)

    def wording_key(self, form: str, matcher: str) -> str:
        return colocated(self.id, "wording", form, matcher)

    def partition(self, embedder: str, size: int) -> str:
        return colocated(self.id, embedder, size)


def public_flag(names: Names) -> str:
    """Tells readers which of their names to look for published answers under."""
    return _PUBLIC + json.dumps(sorted(names))


def public_spaces(flags: Collection[str], names: Names) -> list[Space]:
    """The published spaces that these names may read, the most specific first."""
    shapes = [json.loads(f.removeprefix(_PUBLIC)) for f in sorted(flags) if f.startswith(_PUBLIC)]
    return [
        Space.published({name: names[name] for name in shape})
        for shape in sorted(shapes, key=len, reverse=True)
        if set(shape) <= names.keys()
    ]
