"""No sequence of operations serves an entry across scopes, past its TTL or after invalidation."""

from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from semcache_core import scope
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP

MEANING = {QUESTION: "enable", PARAPHRASE: "enable", TRAP: "disable", OTHER: "capital"}
SCOPES = [{}, {"tenant": "a"}, {"tenant": "A"}, {"tenant": "a,b"}, {"tenant": "a", "user": "u"}]

questions = st.sampled_from([QUESTION, PARAPHRASE, QUESTION, PARAPHRASE, TRAP, OTHER])
conditions = st.sampled_from(
    [
        {"source": "x"},
        {"source": "y"},
        {"tenant": "a"},
        {"user": "u"},
        {"tenant": "a", "source": "x"},
    ]
)
sources = st.sets(st.sampled_from("xy"))
operations = st.one_of(
    st.tuples(
        st.just("store"),
        st.sampled_from(SCOPES),
        questions,
        sources,
        st.sampled_from([100, 1000]),
        st.none() | conditions,
    ),
    st.tuples(st.just("lookup"), questions),
    st.tuples(st.just("invalidate"), conditions),
    st.tuples(st.just("wait"), st.sampled_from([1, 50, 99, 100, 900])),
)


def test_no_sequence_serves_what_it_must_not(make, any_store, clock, do):
    cache, seen = make(**any_store), Counter()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.lists(operations, min_size=8, max_size=25))
    def check(sequence):
        cache.clear()
        allowed = {}  # answer -> what it may be served for

        def invalidate(wanted):
            cache.invalidate(**wanted)
            for answer, (names, _, documents, _) in list(allowed.items()):
                facts = {*names.items(), *(("source", document) for document in documents)}
                if facts >= set(wanted.items()):
                    del allowed[answer]
                    seen["invalidated"] += 1

        def verify(result, names, question):
            seen[result.outcome] += 1
            if result.hit:
                owner, meaning, _, expiry = allowed[result.answer]
                assert (owner, meaning) == (names, MEANING[question])
                assert clock.now < expiry

        for number, (operation, *arguments) in enumerate(sequence):
            if operation == "store":
                names, question, documents, ttl, meanwhile = arguments

                def generate(
                    answer=f"answer {number}",
                    meanwhile=meanwhile,
                    facts=(names, MEANING[question], documents, clock.now + ttl),
                ):
                    allowed[answer] = facts
                    if meanwhile:
                        invalidate(meanwhile)
                    return answer

                with scope(**names):
                    result = do(
                        cache, "get_or_call", question, generate, sources=documents, ttl=ttl
                    )
                verify(result, names, question)
            elif operation == "lookup":
                for names in SCOPES:
                    with scope(**names):
                        verify(do(cache, "lookup", arguments[0]), names, arguments[0])
            elif operation == "invalidate":
                invalidate(arguments[0])
            else:
                clock.now += arguments[0]

    check()
    assert min(seen[kind] for kind in ("exact", "semantic", "miss", "invalidated")) > 0
