"""Finds the default models' files, in a folder of the user's or on Hugging Face."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from semcache_core.types import SetupError

TOKENIZER, CHECKPOINT = "tokenizer.json", "model.safetensors"
_HUB_SECONDS = 4
FITTED = Path(__file__).parent / "weights"
VERIFIER_TUNING, JUDGE_TUNING = FITTED / "verifier.safetensors", FITTED / "judge.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    repo: str
    revision: str  # pinned: our fitted weights belong to exactly these files
    names = (TOKENIZER, CHECKPOINT)

    def locate(self, folder: Path | None = None) -> Path:
        """Return the directory that holds the files, downloading them if no folder is named."""
        if folder is None:
            return self._cached() or self._downloaded()
        if not self.at_hand(folder):
            raise SetupError(f"{folder} lacks {self.repo}. Run `semcache download --to {folder}`.")
        return self.home(folder)

    def home(self, folder: Path) -> Path:
        return folder / self.repo.split("/")[1]

    def at_hand(self, folder: Path | None) -> bool:
        if folder:
            return all((self.home(folder) / name).is_file() for name in self.names)
        return self._cached() is not None

    def _cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = [try_to_load_from_cache(self.repo, n, revision=self.revision) for n in self.names]
        return Path(str(found[0])).parent if all(isinstance(p, str) for p in found) else None

    def _downloaded(self) -> Path:
        from huggingface_hub import hf_hub_download

        _reach_hub()
        paths = [hf_hub_download(self.repo, n, revision=self.revision) for n in self.names]
        return Path(paths[0]).parent


def _reach_hub() -> None:
    """Raises unless the hub answers something. Its own client would retry for minutes."""
    from huggingface_hub import constants, get_session

    get_session().head(constants.ENDPOINT, timeout=_HUB_SECONDS)


@cache
def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def named_folder(given: str | os.PathLike[str] | None = None) -> Path | None:
    folder = given or os.environ.get("SEMCACHE_MODELS")
    return Path(folder).expanduser().absolute() if folder else None


MINILM = ModelFiles(
    "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
)
DEBERTA = ModelFiles(
    "cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24"
)
