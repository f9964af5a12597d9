"""One model call of an adapter, plain or streamed, sync or async."""

import functools
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast, get_args

from semcache_core._runtime.blocks import CallContext
from semcache_core._runtime.steps import Steps, arun, call, run
from semcache_core.cache import SemanticCache
from semcache_core.policy import Reported, reported_finish
from semcache_core.request.pipeline import Lookup
from semcache_core.types import Finish, Reply, Request, Result, SetupError, details_of

A = TypeVar("A")  # the framework's answer
R = TypeVar("R")  # what its method returns
C = TypeVar("C")  # one chunk of its stream
_REPORTED = (*get_args(Finish), "unstated", None)  # any other reason is a provider's own word


def core_of(cache: object) -> SemanticCache:
    """The `SemanticCache` in what a user passed as a cache."""
    core = getattr(cache, "core", cache)
    if not isinstance(core, SemanticCache):
        raise SetupError(f"Pass a SemanticCache or a SemCache, not {type(cache).__name__}.")
    return core


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _same(value: Any) -> Any:
    return value


class Exchange(Generic[A]):
    """Subclasses translate. A fault in translating is a miss, like any other.

    Only `describe` must be written if the answer is text or other JSON data.
    """

    def __init__(self, cache: SemanticCache, call_context: CallContext | None = None) -> None:
        self._call_context = call_context or CallContext()
        self._pipeline = cache.pipeline
        self._lookup: Lookup | None = None
        self._hit: Lookup | None = None
        self.request = Request("")
        # One dict for the whole call, so that a stream's early chunks learn how it ended.
        self.details = details_of(Result("miss", "the cache could not read the request"))

    def describe(self) -> Request | Steps[Request]:
        """All that the model is about to read, and all that tells it from another model.

        It may be a generator of steps, as it must be to use `connection_of`.
        """
        raise NotImplementedError

    def restore(self, stored: Any) -> A:
        """Build a fresh answer from what `to_reply` gave, or from published text."""
        return cast(A, stored)

    def mark(self, answer: A, details: dict[str, Any]) -> None:
        """Put the details on an answer, whether it is the cache's or the model's."""

    def to_reply(self, answer: A) -> tuple[Reply, Sequence[Reported]]:
        """The answer as plain data, and the finish reason of each of its choices."""
        return Reply(answer), []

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

        return self._pipeline.failing_open(self._begin(audit if fresh else None))

    def finish(self, answer: Callable[[], A], *, streamed: bool) -> Steps[None]:
        """Store the model's answer if the policy allows, and mark it."""
        answer = functools.cache(answer)
        lookup, self._lookup = self._lookup, None
        if lookup:
            reply = self._reply(answer, streamed=streamed)
            self.details.update(details_of((yield from self._pipeline.finish(lookup, reply))))
        with suppress(Exception):  # an answer that we cannot read is still the caller's
            self.mark(answer(), self.details)

    def abandon(self) -> None:
        lookup, self._lookup = self._lookup, None
        if lookup:
            self._pipeline.abandon(lookup)

    def forget(self) -> Steps[None]:
        """Remove the answer just served or stored, because its reader could not parse it."""
        if self.details["hit"] or self.details["stored"]:
            yield from self._pipeline.forget(
                self.details["entry_id"], published=self.details["published"]
            )

    def recall_note(self, id_: str) -> Steps[Any]:
        return self._pipeline.failing_open(self._pipeline.notes.recall(id_))

    def keep_note(self, id_: str, data: Any) -> Steps[None]:
        """Keep data about a hit, for a later request in the same scope to recall by its id."""
        if self._hit:
            yield from self._pipeline.failing_open(self._pipeline.notes.keep(id_, data, self._hit))

    def answer(
        self,
        ask: Steps[R],
        of_hit: Callable[[A], R] = _same,
        to_answer: Callable[[R], A] = _same,
    ) -> Steps[R]:
        """A hit, or what `ask` returns. The two functions convert, if the types differ."""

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
        merge: Callable[[list[Any]], A],
        keep: Callable[[C], object] = _same,
    ) -> Iterator[C]:
        """Pass chunks on as they come, and at the end store what they merge into.

        `replay` cuts a hit into chunks. `keep` gives what `merge` needs of each chunk.
        """

        def whole() -> A:
            return merge(list(map(keep, ask())))

        if (hit := run(self.begin(lambda: call(whole), streamed=True))) is not None:
            yield from replay(hit)
            return
        with ExitStack() as ending:
            ending.callback(self.abandon)
            chunks, source = [], ask()
            if hasattr(source, "close"):
                ending.callback(source.close)
            for chunk in source:
                chunks.append(keep(chunk))
                with self.handing_over():
                    yield chunk
            run(self.finish(lambda: merge(chunks), streamed=True))

    async def astream(
        self,
        ask: Callable[[], Any],
        replay: Callable[[A], Iterable[C]],
        merge: Callable[[list[Any]], A],
        keep: Callable[[C], object] = _same,
    ) -> AsyncGenerator[C, None]:
        async def whole() -> A:
            return merge([keep(chunk) async for chunk in await arun(call(ask))])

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
                chunks.append(keep(chunk))
                with self.handing_over():
                    yield chunk
            await arun(self.finish(lambda: merge(chunks), streamed=True))

    def quotes_another(self, text: str) -> bool:
        """Whether this part of a hit, such as its reasoning, has a word of another asker's."""
        stored = self._hit.result.matched if self._hit else None
        theirs = _words(stored or "") - _words(self.request.question)
        return bool(theirs and theirs & _words(text))

    def handing_over(self) -> AbstractContextManager[None]:
        """Around a wait for a stream's reader, who may have left. Others then stop waiting too."""
        return self._lookup.handing_over() if self._lookup else nullcontext()

    def _reply(self, answer: Callable[[], A], *, streamed: bool) -> Reply:
        try:
            reply, reported = self.to_reply(answer())
            model = [self.request.endpoint, self.request.model]
            words = [r if r in _REPORTED else reported_finish({"status": r}) for r in reported]
            finish = self._pipeline.finishes.settle(model, words, streamed=streamed)
        except Exception as error:
            message = f"an adapter could not read an answer ({type(error).__name__})."
            self._pipeline.recorder.advice.say_once(message)
            return Reply(None, finish="unreadable")
        return reply if reply.finish != "complete" else replace(reply, finish=finish)

    def _begin(self, audit: Callable[[], Steps[Reply]] | None) -> Steps[A | None]:
        with self._call_context.restored():
            described = self.describe()
            self.request = described if isinstance(described, Request) else (yield from described)
            lookup = yield from self._pipeline.begin(
                self.request, restore=self.restore, fresh=audit
            )
        self.request = lookup.request
        self.details.update(details_of(lookup.result))
        if not lookup.result.hit:
            self._lookup = lookup
            return None
        self._hit = lookup
        answer: A = lookup.result.answer
        try:
            self.mark(answer, self.details)
        except Exception:
            self.details.update(details_of(Result("miss", "the adapter could not replay the hit")))
            raise
        return answer
