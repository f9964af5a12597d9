import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from semcache_core import Policy
from semcache_core._runtime.batches import usable_cores
from semcache_core._runtime.vectors import distance, unit
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.matching.models.encoders import Deberta, MiniLM
from semcache_core.matching.models.files import DEBERTA, MINILM, TOKENIZER, VERIFIER_TUNING
from semcache_core.matching.models.sameness import Sameness
from semcache_core.matching.models.tokens import load_tokenizer, load_unigram

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_bytes())


@pytest.mark.parametrize("weights", ["published", "tuned"])
def test_the_verifier_computes_what_transformers_does(weights):
    model = Deberta(DEBERTA.locate(), load_file(VERIFIER_TUNING) if weights == "tuned" else {})
    pairs = [tuple(map(model.tokens, pair)) for pair in REFERENCE["pairs"]]
    errors = np.array([[model.logits(a, b), model.logits(b, a)] for a, b in pairs])
    errors -= REFERENCE[weights]
    assert abs(errors).max() < 0.8 and abs(errors).mean() < 0.2  # from rounding to bytes


def test_our_tokenizer_gives_the_ids_of_the_published_one():
    path = DEBERTA.locate() / TOKENIZER
    ours, published = load_unigram(path), load_tokenizer(path)
    docs = (Path(__file__).parents[2] / "docs/policy.md").read_text("utf-8").split("\n\n")
    odd = ["\ufb01ne  caf\u00e9\u00a0\u2460", "a\U0001fae8\U0001fae8b \u6771\u4eac", "xq" * 40]
    for text in [*docs, *odd]:
        assert ours(text) == published(text)
    assert min(ours("[SEP] [CLS]")) > 3


def test_the_embedder_computes_what_transformers_does():
    embed = default_embedder(None)
    distances = [distance(embed(a), embed(b)) for a, b in REFERENCE["pairs"]]
    np.testing.assert_allclose(distances, REFERENCE["distances"], rtol=0.05)  # from rounding


def test_a_pair_too_long_to_verify_is_a_miss(make):
    cache, question = make(policy=Policy.unscreened()), "Why " + "qz xj " * 70
    cache.store(question + "big", "yes")
    assert cache.lookup(question + "big").hit and not cache.lookup(question + "large").hit


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_workers_follow_the_affinity_and_the_container_limit(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n", encoding="ascii")
    assert usable_cores(tmp_path) == cores


def test_texts_that_share_a_run_do_not_read_each_other():
    model = Deberta(DEBERTA.locate(), load_file(VERIFIER_TUNING))
    pairs = [tuple(map(model.tokens, pair)) for pair in REFERENCE["pairs"][:3]]
    texts = [model._words([1, *a, 2, *b, 2]) for a, b in pairs]
    errors = np.array(model._upper._run(model._lower._run(texts)))
    errors -= np.array(REFERENCE["tuned"])[:3, 0]
    assert abs(errors).max() < 0.8 and abs(errors).mean() < 0.25

    embed = MiniLM(MINILM.locate())
    questions = [a for a, _ in REFERENCE["pairs"][:3]]
    together = embed._run._run([embed._words([101, *embed._encode(q), 102]) for q in questions])
    for question, states in zip(questions, together, strict=True):
        assert distance(embed(question), unit(states.sum(axis=0))) < 0.01


@pytest.mark.parametrize(
    ("a", "b", "runs"),
    [
        ("How do I mute a channel?", "How can I mute a channel?", 0),
        ("How do I mute a channel?", "How much does a channel cost?", 0),
        ("How do I mute a channel?", "A channel, how do I mute it?", 1),
    ],
)
def test_the_upper_layers_run_only_where_the_lower_ones_may_be_wrong(a, b, runs):
    verifier, finished = Sameness(DEBERTA.locate(), default_embedder(None)), []
    upper = verifier._model.finished
    verifier._model.finished = lambda states: finished.append(1) or upper(states)
    assert (verifier(a, b) > Policy().confidence) == ("cost" not in b)
    assert min(len(finished), 1) == runs


@pytest.mark.parametrize("name", ["lseek", "lround"])
def test_a_doubled_first_letter_may_be_another_name(make, name):
    cache = make(policy=Policy.unscreened())
    cache.store(f"What does the {name} function return?", "A long.")
    assert not cache.lookup(f"What does the l{name} function return?").hit
