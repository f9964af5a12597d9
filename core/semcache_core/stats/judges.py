"""Judges say whether a cached answer and a fresh one agree: True, False, or None if unsure."""

import inspect
from collections.abc import Callable
from pathlib import Path

import numpy as np

from semcache_core.matching.models.defaults import default_judge
from semcache_core.matching.verifiers import LLMJudge
from semcache_core.types import SetupError, Verdict

JudgeFunction = Callable[[str, str, str], object]  # question, cached answer, fresh answer


class Judge:
    def __init__(self, own: JudgeFunction | LLMJudge | None, folder: Path | None) -> None:
        self._own = own.agree if isinstance(own, LLMJudge) else own
        self._folder = folder
        self.is_default = own is None
        if own is not None and (not callable(own) or inspect.iscoroutinefunction(own)):
            raise SetupError(
                "judge must be a synchronous function (question, cached, fresh) -> True, False or "
                "None. For a language model, pass LLMJudge(model)."
            )

    def __call__(self, question: str, cached: str, fresh: str) -> Verdict:
        try:
            agree = self._own(question, cached, fresh) if self._own else self._local(cached, fresh)
        except Exception:
            agree = None
        if not isinstance(agree, bool | np.bool_):
            return "cannot_tell"
        return "right" if agree else "wrong"

    def _local(self, cached: str, fresh: str) -> bool | None:
        if cached.split() == fresh.split():
            return True
        model = default_judge(self._folder)
        return model(cached, fresh) if model else None
