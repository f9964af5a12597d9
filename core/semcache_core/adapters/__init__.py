"""The kit that every adapter is built on. docs/extending.md builds one with it.

An adapter only translates. It subclasses `Exchange`, which makes every decision, and describes
each call as a `Request`. A small adapter needs no more than that, with `call`, `run` and `arun`.
"""

from semcache_core._runtime.blocks import CallContext
from semcache_core._runtime.digests import own_name
from semcache_core._runtime.steps import Steps, arun, call, current_task, run
from semcache_core._runtime.workers import inside_cache
from semcache_core.adapters.exchange import Exchange, core_of
from semcache_core.adapters.identity import (
    connection_of,
    server_cookies,
    settings_of,
    token_identity,
)
from semcache_core.adapters.prompts import (
    MARK,
    Message,
    Part,
    chat_request,
    parts_to_mark,
    prompt_cache_key,
)
from semcache_core.adapters.replies import usage_in, with_new_call_ids, without_spend
from semcache_core.hints import around, control_in
from semcache_core.policy import Reported, reported_finish
from semcache_core.request.keys import lasting_headers
from semcache_core.request.revalidation import Revalidation
from semcache_core.types import details_of

__all__ = [  # noqa: RUF022 (grouped by job)
    # One call of a model
    "Exchange",
    "CallContext",
    "core_of",
    # Code that is written once for sync and async
    "Steps",
    "call",
    "run",
    "arun",
    "current_task",
    "inside_cache",
    # Describing the prompt
    "Message",
    "chat_request",
    "around",
    "control_in",
    # Describing the model
    "settings_of",
    "connection_of",
    "server_cookies",
    "token_identity",
    "lasting_headers",
    "own_name",
    # Storing and replaying the reply
    "Reported",
    "reported_finish",
    "usage_in",
    "without_spend",
    "with_new_call_ids",
    "details_of",
    # Retrieval
    "Revalidation",
    # The provider's prefix cache
    "MARK",
    "Part",
    "parts_to_mark",
    "prompt_cache_key",
]
