"""Decides what may be reused, and what may be stored."""

from semcache_core.policy.calls import offers_tools, wants_structure
from semcache_core.policy.files import load_policy, save_policy
from semcache_core.policy.finishing import Finishes, Reported, reported_finish
from semcache_core.policy.gate import readable, spoken
from semcache_core.policy.limits import (
    MAX_ANSWER_CHARACTERS,
    MAX_REQUEST_CHARACTERS,
    MAX_SCOPE_CHARACTERS,
    MAX_SCOPE_VALUES,
    MAX_SOURCES,
    check_size,
    scanned,
)
from semcache_core.policy.options import DEFAULT_INTENT, Intent, Policy
from semcache_core.policy.rules import Call, Rules, Ruling, Verdict, is_small_talk, takes_up
from semcache_core.policy.screen import MAX_QUESTION_CHARACTERS, NOT_ENGLISH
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
    "check_size",
    "has_secret",
    "is_small_talk",
    "load_policy",
    "offers_tools",
    "readable",
    "reported_finish",
    "save_policy",
    "scanned",
    "spoken",
    "takes_up",
    "wants_structure",
]
