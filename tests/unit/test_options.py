import pytest

import semcache_core
from semcache_core import Intent, Policy, SemanticCache, depends_on, scope
from tests.helpers import PARAPHRASE, QUESTION, python


async def coroutine(*args):
    return "later"


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Policy(near=0.9), r"did you mean near=0\.1\?"),
        (lambda: Intent("x", ["y"], near=0.85), r"near=0\.15"),
        (lambda: Policy(near=1.5), "raise far"),
        (lambda: Policy(far=80), "from 0"),
        (lambda: Policy(near=0.2, far=0.1), "Lower it"),
        (lambda: Policy(threshold=0.9), "threshold"),
        (lambda: Intent("billing"), "examples"),
        (lambda: Intent("billing", examples="How do refunds work?"), "examples"),
        (lambda: Policy(intents=[Intent("informational")] * 2), "own name"),
        (lambda: SemanticCache(ttl=0), r"disable\(\)"),
        (lambda: SemanticCache(audit_rate=2), "less than or equal to 1"),
        (lambda: SemanticCache(serve_percent=10), "shadow=True"),
        (lambda: SemanticCache(judge="strict"), "LLMJudge"),
        (lambda: SemanticCache(timeout=0), "above 0"),
        (lambda: SemanticCache(max_entries=0), "greater than 0"),
        (lambda: SemanticCache(policy="strict"), "Policy"),
        (lambda: SemanticCache("postgres://db"), "redis://"),
        (lambda: SemanticCache("localhost:6379"), "redis://"),
        (lambda: SemanticCache("no/such/folder/answers.db"), "Create it"),
        (lambda: SemanticCache(models="no/such/folder"), "semcache download"),
        (lambda: SemanticCache(embedder="minilm"), "function"),
        (lambda: SemanticCache(embedder=coroutine), "synchronous"),
        (lambda: SemanticCache(verifier=False), "LLMJudge"),
        (lambda: SemanticCache().store(QUESTION, "yes", ttl=0), "above 0"),
        (lambda: SemanticCache().invalidate(), r"clear\(\)"),
        (lambda: SemanticCache().invalidate(tenant=None), "non-empty"),
        (lambda: SemanticCache().disable(intent=""), "non-empty"),
        (lambda: SemanticCache().invalidate(sources="doc"), "source="),
        (lambda: scope(tenant=""), "Leave the name out"),
        (lambda: scope(tenant=None), "Leave the name out"),
        (lambda: scope(tenant=object()), "non-empty"),
        (lambda: depends_on(""), "non-empty"),
    ],
)
def test_a_mistake_raises_at_once_and_names_the_fix(mistake, fix):
    with pytest.raises(ValueError, match=fix):
        mistake()


def test_an_async_function_in_a_sync_call_is_an_error(cache):
    with pytest.raises(TypeError, match="aget_or_call"):
        cache.get_or_call(QUESTION, coroutine)


def test_a_far_distance_of_zero_is_honoured_and_each_intent_has_its_own(make):
    for policy, hit in [
        (Policy(far=0), False),
        (Policy(intents=[Intent("informational", far=0)]), False),
        (Policy(far=0, intents=[Intent("informational", far=0.4)]), True),
    ]:
        cache = make(policy=policy)
        cache.store(QUESTION, "yes")
        assert cache.lookup(PARAPHRASE).hit == hit


def test_a_missing_required_name_is_a_bypass(make):
    cache = make(require=["tenant"])
    assert cache.get_or_call(QUESTION, lambda: "yes").reason == "the scope lacks tenant"
    assert cache.stats().entries == 0


def test_the_core_imports_no_framework_and_no_torch():
    script = "import sys, semcache_core; semcache_core.SemanticCache(); print(*sys.modules)"
    loaded = {name.split(".")[0] for name in python("-c", script).split()}
    assert "onnxruntime" in loaded
    assert not loaded & {"langchain_core", "llama_index", "openai", "torch", "redisvl"}


def test_the_public_names():
    expected = """Costs Embedder Event Intent LLMJudge Policy Price Reply Request Result
        SemanticCache SetupError Stats StoreError Usage asking calibrate compare control depends_on
        doctor download history_as replay review scope warm"""
    assert semcache_core.__all__ == expected.split()
