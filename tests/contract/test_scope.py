"""A request that lost its scope never looks like one that has none, or like another's."""

import asyncio
import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semcache_core import Policy, Request, SemanticCache, scope
from tests.helpers import PARAPHRASE, QUESTION, python


def outcome(cache, **names):
    with scope(**names):
        return cache.get_or_call(QUESTION, lambda: "In settings.").outcome


def test_a_thread_pool_that_drops_the_scope_shares_nothing(cache, caplog):
    with ThreadPoolExecutor(1) as pool:
        for tenant in ("north", "south"):
            with scope(tenant=tenant):
                cache.lookup(PARAPHRASE)
                lost = pool.submit(cache.get_or_call, QUESTION, tenant.upper).result()
                carry = contextvars.copy_context().run
                kept = pool.submit(carry, cache.get_or_call, QUESTION, tenant.upper).result()
            assert (lost.outcome, lost.answer, kept.stored) == ("bypass", tenant.upper(), True)
    (message,) = caplog.messages
    assert all(fix in message for fix in ("copy_context", "anonymous", "optional=['tenant']"))


def test_a_name_is_in_use_from_its_first_block_and_no_clock_ends_that(cache, clock):
    assert [outcome(cache), outcome(cache)] == ["miss", "exact"]
    with scope(tenant="north"):
        pass
    clock.now += 600
    assert outcome(cache) == "bypass"
    assert [outcome(cache, tenant="none"), outcome(cache, tenant="none")] == ["miss", "exact"]


def test_a_block_that_was_open_before_the_cache_counts_and_an_ended_one_does_not(make):
    with scope(plan="old"):
        pass
    with scope(tenant="north"):
        cache = make()
    assert (outcome(cache), outcome(cache, tenant="north")) == ("bypass", "miss")


def test_a_calls_own_names_are_in_use_and_labels_are_not(cache):
    cache.lookup(Request(QUESTION, names={"asked_by": "ann"}, parameters={"user": "ann"}))
    assert outcome(cache, asked_by="bo") == "miss" and outcome(cache) == "exact"
    cache.lookup(Request(QUESTION, names={"tenant": "north"}))
    assert outcome(cache) == "bypass"


def test_the_store_tells_other_processes_until_it_is_cleared(make, shared_store):
    outcome(make(**shared_store), tenant="north")
    arguments = {name: str(value) for name, value in shared_store.items()}
    ask = f"""
from semcache_core import Policy, SemanticCache
print(SemanticCache(**{arguments}, policy=Policy.exact(), timeout=30).lookup("Why?").outcome)"""
    assert python("-c", ask).strip() == "bypass"
    make(**shared_store).clear()
    assert outcome(make(**shared_store)) == "miss"


def test_explain_puts_no_name_in_the_store(make, on_file):
    with scope(tenant="north"):
        make(**on_file).explain(QUESTION)
    assert outcome(make(**on_file)) == "miss"


def test_an_optional_name_may_be_absent_or_replaced(make):
    cache = make(optional="user")
    assert [outcome(cache, user="a"), outcome(cache), outcome(cache)] == ["miss", "miss", "exact"]
    with scope(user="b"):
        assert outcome(cache, user="a") == "exact"
    with pytest.raises(ValueError, match="both required and optional"):
        make(require=["user"], optional=["user"])


def test_a_second_value_is_a_bypass_until_its_block_ends(cache):
    with scope(tenant="north"):
        assert (outcome(cache, tenant="south"), outcome(cache, tenant="north")) == (
            "bypass",
            "miss",
        )
        assert outcome(cache) == "exact"


def asks_later(cache, tenant):
    with scope(tenant=tenant):
        yield
        yield cache.get_or_call(QUESTION, tenant.upper)


def test_blocks_that_end_out_of_order_leave_no_name_behind(cache):
    first, second = asks_later(cache, "north"), asks_later(cache, "south")
    next(first), next(second)
    assert [result.outcome for g in (first, second) for result in g] == ["bypass", "bypass"]
    assert (outcome(cache), outcome(cache, tenant="east")) == ("bypass", "miss")


def test_a_block_that_ends_in_another_thread_leaves_no_name_behind(cache):
    stream = asks_later(cache, "north")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, stream).result()
        stream.close()
        assert pool.submit(outcome, cache, tenant="south").result() == "miss"


def test_a_generator_that_opens_its_own_scope_hits(cache):
    results = [list(asks_later(cache, tenant))[1] for tenant in ("north", "south", "north")]
    assert [result.outcome for result in results] == ["miss", "miss", "exact"]


async def test_a_context_manager_binds_for_its_caller_and_a_task_keeps_its_block(cache):
    @contextlib.asynccontextmanager
    async def signed_in(tenant):
        with scope(tenant=tenant):
            yield

    outcomes = []
    for tenant in ("north", "south", "north"):
        async with signed_in(tenant):
            await cache.alookup(QUESTION)
            task = asyncio.create_task(cache.aget_or_call(QUESTION, tenant.upper))
        outcomes.append((await task).outcome)
    assert outcomes == ["miss", "miss", "exact"]
    assert "paused" not in str(cache.stats().reasons)


async def test_one_block_may_be_entered_by_many_tasks_at_once(cache):
    block = scope(tenant="north")

    async def ask(pause):
        with block:
            await asyncio.sleep(pause)
            return (await cache.aget_or_call(QUESTION, lambda: "Yes.")).outcome

    assert sorted(await asyncio.gather(ask(0), ask(0.01), ask(0.02))) == ["exact", "exact", "miss"]


# Each way of handing work on is a generator, so that a schedule can interleave the callers.
def directly(names, ask, pool):
    with scope(tenant=names[0]), scope(user=names[1]):
        ask()
    yield


def through_a_pool(names, ask, pool):
    with scope(tenant=names[0], user=names[1]):
        pool.submit(ask).result()
    yield


def with_a_copied_context(names, ask, pool):
    with scope(tenant=names[0], user=names[1]):
        context = contextvars.copy_context()
    yield
    pool.submit(context.run, ask).result()


def after_the_inner_block(names, ask, pool):
    with scope(tenant=names[0]):
        with scope(user=names[1]):
            later = (ask() for _ in range(1))
        list(later)
    yield


def after_both_blocks(names, ask, pool):
    with scope(tenant=names[0], user=names[1]):
        later = (ask() for _ in range(1))
    yield
    list(later)


def paused_inside(names, ask, pool):
    with scope(tenant=names[0]):
        yield
        with scope(user=names[1]):
            yield
            ask()
            yield
            ask()


def in_a_task(names, ask, pool):
    async def serve():
        with scope(tenant=names[0], user=names[1]):
            task = asyncio.create_task(asyncio.to_thread(ask))
            await asyncio.get_running_loop().run_in_executor(pool, ask)
        await task

    asyncio.run(serve())
    yield


WAYS = [
    directly,
    through_a_pool,
    with_a_copied_context,
    after_the_inner_block,
    after_both_blocks,
    paused_inside,
    in_a_task,
]
CALLERS = st.tuples(st.sampled_from("ab"), st.sampled_from("xy"))


def test_no_answer_crosses_however_requests_are_handed_on():
    hits = []

    @settings(max_examples=150)
    @given(
        st.lists(st.tuples(st.sampled_from(WAYS), CALLERS), min_size=3, max_size=8), st.randoms()
    )
    def check(work, random):
        crossed = []

        def asker(names):
            def ask():
                result = cache.get_or_call(Request(QUESTION), lambda: list(names))
                hits.append(result.hit)
                if result.answer != list(names):
                    crossed.append((names, result.answer))

            return ask

        with (
            SemanticCache(policy=Policy.exact(), timeout=30) as cache,
            ThreadPoolExecutor(1) as pool,
            ThreadPoolExecutor(1) as one,
            ThreadPoolExecutor(1) as another,
        ):
            running = [way(names, asker(names), pool) for way, names in work]
            while running:
                caller, thread = random.choice(running), random.choice([one, another])
                if thread.submit(next, caller, "done").result():
                    running.remove(caller)
        assert not crossed

    check()
    assert sum(hits) > 30


def test_a_forked_worker_does_not_keep_the_scope_that_it_was_forked_in(on_file):
    program = f"""
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from semcache_core import Policy, SemanticCache, scope

cache = SemanticCache({str(on_file["url"])!r}, policy=Policy.exact(), timeout=30)

def job(tenant):
    return cache.get_or_call("Why?", lambda: tenant).answer

with ProcessPoolExecutor(1, get_context("fork")) as pool:
    for tenant in ("north", "south"):
        with scope(tenant=tenant):
            print(pool.submit(job, tenant).result())"""
    assert python("-c", program).split() == ["north", "south"]


def test_explain_and_malformed_calls_put_no_name_in_use(cache):
    cache.explain(Request(QUESTION, names={"tenant": "north"}))
    assert cache.lookup(Request(QUESTION, names={"user": []})).outcome == "bypass"
    assert outcome(cache) == "miss"
