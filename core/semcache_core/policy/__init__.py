"""Decides what may be reused, and what may be stored."""

from semcache_core.policy.calls import (
    MAX_ANSWER_CHARACTERS,
    MAX_QUESTION_CHARACTERS,
    MAX_REQUEST_CHARACTERS,
    MAX_SCOPE_CHARACTERS,
    MAX_SCOPE_VALUES,
    MAX_SOURCES,
    Call,
    Ruling,
    check_size,
    is_question_alone,
    scanned,
    wants_structure,
)
from semcache_core.policy.echoes import takes_up
from semcache_core.policy.gate import Finishes, Reported, Verdict, readable, reported_finish, spoken
from semcache_core.policy.options import DEFAULT_INTENT, Intent, Policy, load_policy, save_policy
from semcache_core.policy.reading import chance_of_foreign, is_small_talk
from semcache_core.policy.rules import NOT_ENGLISH, Rules
from semcache_core.policy.sensitive import has_secret

__all__ = [
    "DEFAULT_INTENT",
    "MAX_ANSWER_CHARACTERS",
    "MAX_QUESTION_CHARACTERS",
    "MAX_REQUEST_CHARACTERS",
    "MAX_SCOPE_CHARACTERS",
    "MAX_SCOPE_VALUES",
    "MAX_SOURCES",
    "NOT_ENGLISH",
    "Call",
    "Finishes",
    "Intent",
    "Policy",
    "Reported",
    "Rules",
    "Ruling",
    "Verdict",
    "chance_of_foreign",
    "check_size",
    "has_secret",
    "is_question_alone",
    "is_small_talk",
    "load_policy",
    "readable",
    "reported_finish",
    "save_policy",
    "scanned",
    "spoken",
    "takes_up",
    "wants_structure",
]
