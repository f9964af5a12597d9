"""`SemanticCache`: puts the parts together and gives them their public names."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from semcache_core.concurrency.steps import arun, run
from semcache_core.errors import SetupError, StoreError
from semcache_core.freshness import Sources, tags
from semcache_core.matching.setup import Matchers
from semcache_core.measurement.savings import Price
from semcache_core.measurement.stats import Stats
from semcache_core.measurement.tokens import load_vocabularies
from semcache_core.models.defaults import default_embedder
from semcache_core.options import Options, checked_ttl
from semcache_core.path.admission import Admission
from semcache_core.path.publishing import publish
from semcache_core.path.request_path import RequestPath
from semcache_core.path.switch import OFF, off_flag
from semcache_core.policy.options import Policy
from semcache_core.policy.screen import Screen
from semcache_core.request import Request
from semcache_core.results import Event, Result
from semcache_core.scoping import checked
from semcache_core.stores import open_store


class SemanticCache:
    """A cache of answers that verifies each match and never crosses a scope.

    `url` is a file, a Redis URL or ":memory:". Without one, `$SEMCACHE_URL` is used, and then
    memory. docs/reference.md describes every option.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        policy: Policy | None = None,
        require: Sequence[str] = (),
        ttl: float = 3600,
        timeout: float = 0.25,
        flight_timeout: float = 30,
        max_entries: int | None = None,
        namespace: str | None = None,
        embedder: Any = None,
        verifier: Callable[[str, str], object] | None = None,
        models: str | os.PathLike[str] | None = None,
        prices: Mapping[str, Price] | None = None,
        on_event: Callable[[Event], object] | None = None,
        text_in_events: bool = False,
        clock: Callable[[], float] = lambda: time.time(),
    ) -> None:
        models = models or os.environ.get("SEMCACHE_MODELS")
        self.options = options = Options(
            policy=Policy() if policy is None else policy,
            require=require,
            ttl=ttl,
            timeout=timeout,
            flight_timeout=flight_timeout,
            max_entries=max_entries,
            namespace=namespace,
            models=Path(models).expanduser().absolute() if models else None,
            prices=prices or {},
            on_event=on_event,
            text_in_events=text_in_events,
            clock=clock,
        )
        policy = options.policy
        self._store = open_store(url, namespace=namespace, max_entries=max_entries, clock=clock)
        matchers = Matchers(policy, embedder, verifier, options.models)
        reads = policy.screened or any(intent.examples for intent in policy.intents)
        screen = Screen(policy, default_embedder(options.models) if reads else None)
        load_vocabularies()
        self._admission = Admission(screen, matchers, options)
        self.path = RequestPath(self._store, self._admission)

    def get_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Any],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Answer from the cache, or call `ask` and keep what it returns: JSON data or a `Reply`."""
        return run(self.path.get_or_call(question, ask, sources, checked_ttl(ttl)))

    async def aget_or_call(
        self,
        question: str | Request,
        ask: Callable[[], Awaitable[Any]],
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.path.get_or_call(question, ask, sources, checked_ttl(ttl)))

    def lookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return run(self.path.lookup(question, sources))

    async def alookup(self, question: str | Request, *, sources: Sources = ()) -> Result:
        return await arun(self.path.lookup(question, sources))

    def store(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        """Keep an answer if the policy allows. The result has `stored` and `not_stored_because`."""
        return run(self.path.store(question, answer, sources, checked_ttl(ttl)))

    async def astore(
        self,
        question: str | Request,
        answer: Any,
        *,
        sources: Sources = (),
        ttl: float | None = None,
    ) -> Result:
        return await arun(self.path.store(question, answer, sources, checked_ttl(ttl)))

    def explain(self, question: str | Request, *, sources: Sources = ()) -> Result:
        """What a lookup would decide, with each candidate's verdict. Nothing is recorded."""
        return run(self.path.explain(question, sources))

    def publish(
        self,
        question: str,
        answer: str,
        *,
        sources: Sources = (),
        ttl: float | None = None,
        **names: object,
    ) -> str:
        """Offer an approved answer to every scope that has these names. Returns its entry id."""
        arguments = question, answer, checked(names), sources, checked_ttl(ttl)
        with _reaching_store("publish"):
            return run(publish(self._store, self._admission, self.path.writer, *arguments))

    def invalidate(self, **conditions: object) -> int:
        """Remove the entries that meet all conditions, and count them.

        A condition is `source`, `intent`, `topic`, `entry_id` or any name given to `scope()`.
        """
        values = checked(conditions)
        if not values:
            raise SetupError('Say what to invalidate, as in source="doc:1". For all, call clear().')
        if "sources" in values:
            raise SetupError("Did you mean source=? It takes one id.")
        if any(isinstance(value, list) for value in values.values()):
            raise SetupError(
                "Give one value for each name, and call invalidate again for the next."
            )
        with _reaching_store("invalidate"):
            return self._store.remove(tags(values))

    async def ainvalidate(self, **conditions: object) -> int:
        return await asyncio.to_thread(self.invalidate, **conditions)

    def clear(self) -> int:
        """Remove every entry, of every scope. The kill switch stays as it is."""
        with _reaching_store("clear"):
            return self._store.remove(())

    def disable(self, *, intent: str | None = None) -> None:
        """Stop serving and storing, for one intent or for all, in every process on this store."""
        if intent and intent not in [known.name for known in self.options.policy.intents]:
            message = f"this policy has no intent {intent!r}; only other processes' may have."
            self.path.recorder.advice.say_once(message)
        with _reaching_store("disable"):
            self._store.set_flags(add=[off_flag(intent)])

    def enable(self, *, intent: str | None = None) -> None:
        """Undo `disable` for one intent or, with no intent, every `disable`."""
        with _reaching_store("enable"):
            flags = self._store.read([]).flags if intent is None else [off_flag(intent)]
            self._store.set_flags(drop=[flag for flag in flags if flag.startswith(OFF)])

    def stats(self) -> Stats:
        """This object's decisions so far, and the size of the store."""
        try:
            entries = self._store.count()
        except Exception:
            entries = None
        return self.path.recorder.stats(entries)

    def close(self) -> None:
        self._store.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds the cache still uses the same cache."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@contextmanager
def _reaching_store(action: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise StoreError(f"{action} may not have taken effect: {error}. Call it again.") from error
