"""The policy file that `calibrate` writes and `SemanticCache(policy=...)` loads."""

import json
from dataclasses import asdict
from pathlib import Path

from semcache_core.policy.options import Intent, Policy
from semcache_core.types import SetupError

_FORMAT = 1
_DEFAULTS = asdict(Policy()) | {"intents": None}, asdict(Intent("informational")) | {"name": None}


def save_policy(policy: Policy, path: Path) -> None:
    settings = {k: v for k, v in asdict(policy).items() if v != _DEFAULTS[0][k]}
    settings["intents"] = [
        {k: v for k, v in intent.items() if v != _DEFAULTS[1][k]} for intent in settings["intents"]
    ]
    text = json.dumps({"format": _FORMAT, **settings}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def load_policy(path: Path) -> Policy:
    try:
        settings = dict(json.loads(path.read_bytes()))
        if settings.pop("format", _FORMAT) != _FORMAT:
            raise ValueError("a later version wrote it; upgrade safe-semcache")
        return Policy(**settings)
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(
            f"{path} is not a Policy file, as `semcache calibrate` writes: {error}"
        ) from error
