"""Two models never share vectors or verdicts, however they are handed over."""

from functools import partial

import numpy as np
import pytest

from semcache_core import Embedder, Policy
from tests.helpers import PARAPHRASE, QUESTION, python


class Model:
    def __init__(self, seed):
        self.layers = {"last": [np.random.default_rng(seed).normal(size=8)]}
        self.calls = 0

    def encode(self, text):
        self.calls += 1
        return self.layers["last"][0]

    __call__ = encode


def wrapped(function):
    return lambda text: function(text)


WAYS = {
    "closure": lambda model: lambda text: model.encode(text),
    "default": lambda model: lambda text, model=model: model.encode(text),
    "global": lambda model: eval("lambda text: model.encode(text)", {"model": model}),
    "method": lambda model: model.encode,
    "object": lambda model: model,
    "wrapped": lambda model: wrapped(lambda text: model.encode(text)),
    "partial": lambda model: partial(wrapped(model.encode)),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_vectors_are_shared_by_equal_models_only(make, on_file, way):
    def cache(model):
        return make(**on_file, embedder=way(model))

    first = Model(1)
    cache(first).store(QUESTION, "yes")
    assert not cache(Model(2)).lookup(PARAPHRASE).hit
    assert cache(Model(1)).explain(PARAPHRASE).hit and cache(first).explain(PARAPHRASE).hit


def test_another_process_gives_the_same_name():
    code = (
        f"from {__name__} import *; import openai; client = openai.OpenAI(api_key='none');"
        "print(Embedder(Model(1).encode).name, Embedder(lambda text: client.post(text)).name)"
    )
    assert python("-c", code) == python("-c", code)


def test_a_policy_file_may_name_an_embedder_by_its_code(make):
    embedder = Embedder(WAYS["closure"](Model(1)))
    cache = make(embedder=embedder, policy=Policy(embedder=embedder.declared_name))
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit


def test_a_wording_binds_no_verifier_around_another_model(make, on_file):
    def cache(model):
        return make(**on_file, verifier=lambda stored, asked: model.encode(asked)[0] > 0)

    lenient, strict = cache(Model(1)), cache(Model(4))
    lenient.store(QUESTION, "yes")
    assert lenient.lookup(PARAPHRASE).hit
    lenient.flush()
    assert not strict.lookup(PARAPHRASE).hit


@pytest.mark.parametrize(
    ("verdict", "hit"),
    [
        (0.97, True),
        (np.float32(0.97), True),
        (0.6, False),
        (7.5, False),
        ("1", False),
        (None, False),
    ],
)
def test_a_verifier_may_return_a_confidence(make, verdict, hit):
    cache = make(verifier=lambda stored, asked: verdict)
    cache.store(QUESTION, "yes")
    assert cache.lookup(PARAPHRASE).hit == hit
