import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from semcache_core import Policy
from semcache_core._runtime.vectors import distance
from semcache_core.matching.models.defaults import default_embedder
from semcache_core.matching.models.encoders import Deberta
from semcache_core.matching.models.files import DEBERTA, VERIFIER_TUNING

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_bytes())


@pytest.mark.parametrize("weights", ["published", "tuned"])
def test_the_verifier_computes_what_transformers_does(weights):
    model = Deberta(DEBERTA.locate(), load_file(VERIFIER_TUNING) if weights == "tuned" else {})
    pairs = [tuple(map(model.tokens, pair)) for pair in REFERENCE["pairs"]]
    errors = np.array([model.logits([(a, b), (b, a)]) for a, b in pairs]) - REFERENCE[weights]
    assert abs(errors).max() < 0.8 and abs(errors).mean() < 0.2  # from rounding to bytes


def test_the_embedder_computes_what_transformers_does():
    embed = default_embedder(None)
    distances = [distance(embed(a), embed(b)) for a, b in REFERENCE["pairs"]]
    np.testing.assert_allclose(distances, REFERENCE["distances"], rtol=0.05)  # from rounding


def test_a_pair_too_long_to_verify_is_a_miss(make):
    cache, question = make(policy=Policy.unscreened()), "Why " + "qz xj " * 70
    cache.store(question + "big", "yes")
    assert cache.lookup(question + "big").hit and not cache.lookup(question + "large").hit
