"""Loads each default model once per process, or warns once that it cannot be had."""

import ctypes
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeVar

from semcache_core._runtime.batches import parallel_runs
from semcache_core._runtime.forks import at_fork
from semcache_core._runtime.workers import WorkerPool
from semcache_core.matching.embedders import Embedder
from semcache_core.matching.models.agreement import Agreement
from semcache_core.matching.models.encoders import MiniLM
from semcache_core.matching.models.files import DEBERTA, MINILM
from semcache_core.matching.models.sameness import Sameness
from semcache_core.matching.verifiers import Verifier
from semcache_core.types import SetupError

T = TypeVar("T")
FAR = 0.45
_TEXTS_IN_A_RUN = 4  # each needs a thread, which waits for the batch that it is in
_loading = threading.RLock()
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def default_embedder(folder: Path | None) -> Embedder | None:
    with _loading:
        return _loaded(_embedder, folder, MINILM.repo)


def default_verifier(folder: Path | None) -> Verifier | None:
    with _loading:
        return _loaded(_verifier, folder, DEBERTA.repo) if default_embedder(folder) else None


def default_judge(folder: Path | None) -> Agreement | None:
    """Loaded when two answers that are not identical are first compared."""
    with _loading:
        return _loaded(_judge, folder, DEBERTA.repo) if default_verifier(folder) else None


def default_tuning(load: Callable[[Path | None], T], folder: Path | None) -> T | None:
    """What `load` builds on the verifier's checkpoint, with a tuning of its own."""
    with _loading:
        return _loaded(load, folder, DEBERTA.repo) if default_embedder(folder) else None


def model_pool(name: str) -> WorkerPool:
    return WorkerPool(name, parallel_runs() * _TEXTS_IN_A_RUN, local_model=True)


def _embedder(folder: Path | None) -> Embedder:
    model = MiniLM(MINILM.locate(folder))
    embedder = Embedder(model, name=model.name)
    embedder.far, embedder.pool = FAR, model_pool("embedder")
    embedder("The first run is the slow one.")
    return embedder


def _verifier(folder: Path | None) -> Verifier:
    embedder = default_embedder(folder)
    assert embedder
    model = Sameness(DEBERTA.locate(folder), embedder)
    # A retriever and then its model call ask about the same pair.
    same, pool = lru_cache(4096)(model), model_pool("verifier")
    return Verifier(model.name, same, pool, as_meant=model.as_meant, embedder=embedder)


def _judge(folder: Path | None) -> Agreement:
    embedder = default_embedder(folder)
    assert embedder
    return Agreement(DEBERTA.locate(folder), embedder)


@cache
def _loaded(load: Callable[[Path | None], T], folder: Path | None, name: str) -> T | None:
    try:
        return load(folder)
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
    finally:
        return_freed_memory()


def return_freed_memory() -> None:
    """Preparing weights, and running models in threads, frees much that glibc would keep."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
