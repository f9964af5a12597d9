import threading

import pytest
from langchain_core.embeddings import Embeddings
from langchain_core.globals import set_llm_cache
from langchain_openai import ChatOpenAI
from llama_index.core.embeddings import MockEmbedding
from openai import OpenAI
from redisvl.utils.vectorize import CustomVectorizer

from langchain_semcache import SemCache
from semcache_core import Embedder, LLMJudge, Policy
from semcache_core.matching.models.files import DEBERTA, MINILM
from stand_ins.redis_server import free_port
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP, python


def letters(text):
    return [float(text.lower().count(letter)) for letter in "abcdefghijklmnopqrstuvwxyz"]


class Letters(Embeddings):
    def embed_documents(self, texts):
        return list(map(letters, texts))

    def embed_query(self, text):
        return letters(text)


@pytest.mark.parametrize(
    "build",
    [
        lambda api: letters,
        lambda api: OpenAI(base_url=api.url, api_key="none"),
        lambda api: Letters(),
        lambda api: MockEmbedding(embed_dim=8),
        lambda api: CustomVectorizer(embed=letters),
    ],
    ids=["function", "OpenAI", "LangChain", "LlamaIndex", "RedisVL"],
)
def test_other_embedders_find_candidates_that_are_still_verified(make, api, do, build):
    cache = make(embedder=build(api))
    do(cache, "store", QUESTION, "yes")
    outcomes = [
        do(cache, "lookup", q).outcome for q in (PARAPHRASE, TRAP, "How do I enable backups?")
    ]
    assert outcomes == ["semantic", "miss", "miss"]


def test_the_default_distance_is_not_applied_to_another_embedder(make, caplog):
    cache = make(embedder=lambda text: [1, 0] if text == QUESTION else [0, 1])
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).distance == 1
    assert cache.lookup(PARAPHRASE).hit and "Policy(far=" in caplog.text


def test_embedders_share_exact_hits_but_never_vectors(make, shared_store):
    first, second = (make(**shared_store, embedder=Embedder(letters, name=n)) for n in "ab")
    first.store(QUESTION, "yes")
    assert first.lookup(PARAPHRASE).hit
    assert second.lookup(QUESTION).hit and not second.lookup(PARAPHRASE).hit


def test_a_repeated_question_is_embedded_and_verified_once(make):
    embedded, verified = [], []
    cache = make(
        embedder=lambda text: embedded.append(text) or letters(text),
        verifier=lambda a, b: verified.append((a, b)) is None,
    )
    cache.lookup(QUESTION)
    cache.store(QUESTION, "yes")
    assert all(cache.lookup(PARAPHRASE).hit for _ in range(3))
    assert (embedded, verified) == ([QUESTION, PARAPHRASE], [(QUESTION, PARAPHRASE)])


def test_a_wording_is_no_stepping_stone_and_binds_no_other_verifier(make, on_file):
    third = "Steps to switch on two-step verification"
    steps = [(QUESTION, PARAPHRASE), (PARAPHRASE, third)]
    cache = make(**on_file, verifier=lambda a, b: (a, b) in steps)
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit and not cache.lookup(third).hit
    assert not make(**on_file, verifier=lambda a, b: False).lookup(PARAPHRASE).hit


def test_within_the_near_distance_only_the_guards_apply(make):
    cache = make(policy=Policy(near=0.3), verifier=lambda a, b: False)
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit and not cache.lookup(TRAP).hit


@pytest.mark.parametrize(
    ("verdict", "hit"), [("Same.", True), ("DIFFERENT", False), ("Not the SAME", False)]
)
def test_a_language_model_can_judge_and_its_calls_are_not_cached(make, api, verdict, hit):
    api.respond = lambda body: verdict
    cache = make(verifier=LLMJudge(ChatOpenAI(base_url=api.url, api_key="none"), timeout=30))
    set_llm_cache(SemCache(cache))
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit == hit
    assert PARAPHRASE in api.requests[0]["messages"][0]["content"]
    assert cache.stats().entries == 1


@pytest.mark.parametrize("part", ["embedder", "verifier"])
@pytest.mark.parametrize("fault", ["raises", "hangs", "returns nonsense"])
def test_a_failing_model_is_a_miss(make, do, part, fault):
    working, released = True, threading.Event()

    def model(*texts):
        if working:
            return [1.0, 0.0]
        if fault == "raises":
            raise RuntimeError(texts)
        if fault == "hangs":
            released.wait(60)
        return "likely"

    cache = make(**{part: model}, timeout=0.5)
    cache.store(QUESTION, "In settings.")
    working = False
    result = do(cache, "get_or_call", PARAPHRASE, lambda: "fresh")
    released.set()
    assert (result.outcome, result.answer) == ("miss", "fresh")
    assert part in result.reason and "two-step" not in result.reason
    assert ("timed out" in result.reason) == (fault == "hangs")
    assert do(cache, "lookup", QUESTION).answer == "In settings."


OFFLINE = f"""
import warnings
from semcache_core import SemanticCache
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    SemanticCache()
    cache = SemanticCache(timeout=30)
print(sum("exact hits only" in str(warning.message) for warning in caught))
for question in ({QUESTION!r}, {OTHER!r}, "What is my balance?"):
    cache.store(question, "yes")
for question in ({QUESTION.lower()!r}, {PARAPHRASE!r}, "What is my balance?"):
    print(cache.lookup(question).outcome)
"""


def without_hub(tmp_path):
    closed = f"http://127.0.0.1:{free_port()}"
    return {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1", "HF_ENDPOINT": closed}


def test_without_models_it_warns_once_and_serves_exact_hits(tmp_path):
    assert python("-c", OFFLINE, **without_hub(tmp_path)).split() == [
        "1",
        "exact",
        "miss",
        "bypass",
    ]


def test_models_load_from_a_folder(tmp_path):
    for files in (MINILM, DEBERTA):
        (tmp_path / files.repo.split("/")[1]).symlink_to(files.locate())
    output = python("-c", OFFLINE, SEMCACHE_MODELS=str(tmp_path), **without_hub(tmp_path))
    assert output.split() == ["0", "exact", "semantic", "bypass"]
