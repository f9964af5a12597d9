"""Loads each default model once per process, or warns once that it cannot be had."""

import threading
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from semcache_core.concurrency.lanes import Lane
from semcache_core.errors import SetupError
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.verifiers import Verifier
from semcache_core.models.files import DEBERTA, MINILM

if TYPE_CHECKING:
    from semcache_core.models.agreement import Agreement
    from semcache_core.models.sameness import Sameness

T = TypeVar("T")
FAR = 0.45
_loading = threading.Lock()


def default_embedder(folder: Path | None) -> Embedder | None:
    with _loading:
        return _embedder(folder)


def default_verifier(folder: Path | None) -> Verifier | None:
    with _loading:
        return _verifier(folder)


@cache
def _embedder(folder: Path | None) -> Embedder | None:
    def load() -> Embedder:
        from semcache_core.models.minilm import MiniLM

        model = MiniLM(MINILM.locate(folder))
        embedder = Embedder(model, name=model.name)
        embedder.far, embedder.lane = FAR, Lane("embedder", 1, local_model=True)
        embedder("The first run is the slow one.")
        return embedder

    return _attempt(load, MINILM.repo)


@cache
def _sameness(folder: Path | None) -> "Sameness | None":
    if (embedder := _embedder(folder)) is None:
        return None
    from semcache_core.models.sameness import Sameness

    return _attempt(lambda: Sameness(DEBERTA.locate(folder), embedder), DEBERTA.repo)


@cache
def _verifier(folder: Path | None) -> Verifier | None:
    if (model := _sameness(folder)) is None:
        return None
    # A retriever and then its model call ask about the same pair.
    return Verifier(model.name, lru_cache(256)(model), Lane("verifier", 1, local_model=True))


@cache
def default_judge(folder: Path | None) -> "Agreement | None":
    """Loaded at the first audit whose two answers are not identical."""
    from semcache_core.models.agreement import Agreement

    with _loading:
        embedder, sameness = _embedder(folder), _sameness(folder)
    return Agreement(DEBERTA.locate(folder), sameness, embedder) if embedder and sameness else None


def _attempt(load: Callable[[], T], name: str) -> T | None:
    try:
        return load()
    except SetupError:
        raise
    except Exception as error:
        warnings.warn(
            f"SemCache could not load {name} ({type(error).__name__}), so it serves exact hits "
            "only. Allow huggingface.co, or name a folder with models= or $SEMCACHE_MODELS.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
