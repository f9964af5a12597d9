"""One model call of an adapter, plain or streamed, sync or async."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any, Generic, TypeVar

from semcache_core._runtime.steps import Steps, arun, call, run
from semcache_core.adapters.call_context import CallContext
from semcache_core.cache import SemanticCache
from semcache_core.policy.finishing import Reported
from semcache_core.request.pipeline import Lookup
from semcache_core.types import Reply, Request, Result, SetupError

A = TypeVar("A")  # the framework's answer
R = TypeVar("R")  # what its method returns
C = TypeVar("C")  # one chunk of its stream


def core_of(cache: object) -> SemanticCache:
    core = getattr(cache, "core", cache)
    if not isinstance(core, SemanticCache):
        raise SetupError(f"Pass a SemanticCache or a SemCache, not {type(cache).__name__}.")
    return core


class Exchange(Generic[A]):
    """Subclasses translate. A fault in translating is a miss, like any other."""

    def __init__(self, cache: SemanticCache, call_context: CallContext | None = None) -> None:
        self._call_context = call_context or CallContext()
        self._path = cache.path
        self._lookup: Lookup | None = None
        self._hit: Lookup | None = None
        self._entry_id: str | None = None
        self.request = Request("")

    def describe(self) -> Request:
        raise NotImplementedError

    def restore(self, stored: Any) -> A:
        """Build a fresh answer from what `to_reply` gave, or from published text."""
        raise NotImplementedError

    def mark(self, answer: A, hit: Result) -> None:
        raise NotImplementedError

    def to_reply(self, answer: A) -> tuple[Reply, Sequence[Reported]]:
        """The answer as plain data, and the finish reason of each of its choices."""
        raise NotImplementedError

    def begin(
        self, fresh: Callable[[], Steps[A]] | None = None, *, streamed: bool = False
    ) -> Steps[A | None]:
        """A hit or, if None, an open request that needs `finish` or `abandon`.

        `fresh` asks the model, should a hit be audited.
        """

        def audit() -> Steps[Reply]:
            assert fresh
            answer = yield from fresh()
            return self._reply(lambda: answer, streamed=streamed)

        return self._path.failing_open(self._begin(audit if fresh else None))

    def finish(self, answer: Callable[[], A], *, streamed: bool) -> Steps[None]:
        lookup, self._lookup = self._lookup, None
        if lookup:
            reply = self._reply(answer, streamed=streamed)
            self._entry_id = (yield from self._path.finish(lookup, reply)).entry_id

    def abandon(self) -> None:
        lookup, self._lookup = self._lookup, None
        if lookup:
            self._path.abandon(lookup)

    def forget(self) -> Steps[None]:
        """Remove the answer just served or stored, because its reader could not parse it."""
        if self._entry_id:
            yield from self._path.forget(self._entry_id)

    def keep_note(self, id_: str, data: Any) -> Steps[None]:
        if self._hit:
            yield from self._path.failing_open(self._path.notes.keep(id_, data, self._hit))

    def answer(
        self, ask: Steps[R], of_hit: Callable[[A], R], to_answer: Callable[[R], A]
    ) -> Steps[R]:
        def fresh() -> Steps[A]:
            return to_answer((yield from ask))

        if (hit := (yield from self.begin(fresh))) is not None:
            return of_hit(hit)
        try:
            response = yield from ask
            yield from self.finish(lambda: to_answer(response), streamed=False)
        finally:
            self.abandon()
        return response

    def stream(
        self,
        ask: Callable[[], Iterable[C]],
        replay: Callable[[A], Iterable[C]],
        merge: Callable[[list[C]], A],
    ) -> Iterator[C]:
        """Pass chunks on as they come, and at the end store what they merge into."""
        if (
            hit := run(self.begin(lambda: call(lambda: merge(list(ask()))), streamed=True))
        ) is not None:
            yield from replay(hit)
            return
        with ExitStack() as ending:
            ending.callback(self.abandon)
            chunks, source = [], ask()
            if hasattr(source, "close"):
                ending.callback(source.close)
            for chunk in source:
                chunks.append(chunk)
                yield chunk
            run(self.finish(lambda: merge(chunks), streamed=True))

    async def astream(
        self,
        ask: Callable[[], Any],
        replay: Callable[[A], Iterable[C]],
        merge: Callable[[list[C]], A],
    ) -> AsyncGenerator[C, None]:
        async def whole() -> A:
            return merge([chunk async for chunk in await arun(call(ask))])

        if (hit := await arun(self.begin(lambda: call(whole), streamed=True))) is not None:
            for chunk in replay(hit):
                yield chunk
            return
        async with AsyncExitStack() as ending:
            ending.callback(self.abandon)
            chunks, source = [], await arun(call(ask))
            if hasattr(source, "aclose"):
                ending.push_async_callback(source.aclose)
            async for chunk in source:
                chunks.append(chunk)
                yield chunk
            await arun(self.finish(lambda: merge(chunks), streamed=True))

    def _reply(self, answer: Callable[[], A], *, streamed: bool) -> Reply:
        try:
            reply, reported = self.to_reply(answer())
            model = [self.request.endpoint, self.request.model]
            finish = self._path.finishes.settle(model, reported, streamed=streamed)
        except Exception:
            return Reply(None, finish="other")
        return reply if reply.finish != "complete" else replace(reply, finish=finish)

    def _begin(self, audit: Callable[[], Steps[Reply]] | None) -> Steps[A | None]:
        with self._call_context.restored():
            self.request = self.describe()
            lookup = yield from self._path.begin(self.request, restore=self.restore, fresh=audit)
        self.request = lookup.request
        if not lookup.result.hit:
            self._lookup = lookup
            return None
        self._hit, self._entry_id = lookup, lookup.result.entry_id
        answer: A = lookup.result.answer
        self.mark(answer, lookup.result)
        return answer
