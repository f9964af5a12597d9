"""Traffic whose truth is known: topics in pairs, near enough for some questions to be mistaken."""

import random
import zlib

import numpy as np

from semcache_core import Policy

TOPICS = "ash beech cedar elm fir hazel larch maple oak pine rowan yew".split()
_rng = np.random.default_rng(0)
_FAMILIES = _rng.normal(size=(len(TOPICS) // 2, 24))
_CENTRES = np.repeat(_FAMILIES, 2, axis=0) + 0.33 * _rng.normal(size=(len(TOPICS), 24))


def embed(question):
    """Set by the topic and the last word, so that other words can differ at no distance."""
    words = question.rstrip("?").split()
    topic = next(place for place, name in enumerate(TOPICS) if name in words)
    noise = np.random.default_rng(zlib.crc32(words[-1].encode())).normal(size=24)
    return _CENTRES[topic] + 0.45 * noise


def agrees(stored, asked):
    return True


OPTIONS = {"embedder": embed, "verifier": agrees, "policy": Policy.unscreened(far=0.6)}


def usual(topic, rng):
    return f"See page {10 + TOPICS.index(topic)}."


def questions(count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        topic, word = rng.choice(TOPICS), "".join(rng.choices("bcdfghjklm", k=8))
        yield topic, f"how to prune {topic} {word}"


def send(cache, count, answer=usual, seed=0):
    """The hit rate, and the share of hits that were wrong."""
    rng, wrong = random.Random(seed), []
    for number, (topic, question) in enumerate(questions(count, seed)):
        right = answer(topic, rng)
        result = cache.get_or_call(question, lambda right=right: right)
        wrong += [result.answer != right] * result.hit
        if number < 50 or number % 50 == 49:  # a real model would leave the learner time
            cache.flush()
    return len(wrong) / count, sum(wrong) / max(len(wrong), 1)


def served(cache, count=200):
    return sum(cache.explain(question).hit for _, question in questions(count, seed=99)) / count
