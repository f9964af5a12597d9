"""Finds the default models' files, in a folder of the user's or on Hugging Face."""

from dataclasses import dataclass
from pathlib import Path

from semcache_core.errors import SetupError

FITTED = Path(__file__).parent / "weights"


@dataclass(frozen=True)
class ModelFiles:
    repo: str
    revision: str  # pinned: our fitted weights belong to exactly these files
    names: tuple[str, ...]

    def locate(self, folder: Path | None = None) -> Path:
        """Return the directory that holds the files, downloading them if no folder is named."""
        if folder is None:
            from huggingface_hub import hf_hub_download

            paths = [hf_hub_download(self.repo, n, revision=self.revision) for n in self.names]
            return Path(paths[0]).parent
        home = folder / self.repo.split("/")[1]
        if missing := [name for name in self.names if not (home / name).is_file()]:
            raise SetupError(
                f"{home} lacks {', '.join(missing)}. Fill it with: hf download {self.repo} "
                f"{' '.join(self.names)} --revision {self.revision} --local-dir {home}"
            )
        return home


MINILM = ModelFiles(
    "Xenova/all-MiniLM-L6-v2",
    "751bff37182d3f1213fa05d7196b954e230abad9",
    ("tokenizer.json", "onnx/model.onnx"),
)
DEBERTA = ModelFiles(
    "cross-encoder/nli-deberta-v3-xsmall",
    "a150876415327c80daeff35ca6f68f5ed8cf5c24",
    ("tokenizer.json", "model.safetensors"),
)
