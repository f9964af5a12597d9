"""A quick search that spares a slow pattern must find all that the pattern would."""

import re

from hypothesis import given
from hypothesis import strategies as st

from semcache_core.matching import wording
from semcache_core.policy import sensitive

ASCII = st.characters(min_codepoint=32, max_codepoint=126)


def matching(pattern):
    return st.from_regex(pattern, alphabet=ASCII)


@given(matching(sensitive._NOUN))
def test_every_noun_for_a_secret_is_looked_for(text):
    assert sensitive._PART_OF_A_NOUN.search(text.casefold())


@given(
    st.one_of(
        [matching(re.compile(n.pattern.replace(wording._MENTIONS, ""))) for n in wording._NOISE]
    )
)
def test_every_kind_of_noise_is_looked_for(text):
    text = text.strip()
    assert text.startswith(wording._NOISY_OPENINGS) or wording._HINT_OF_NOISE.search(text.lower())
