"""`download` and `doctor`: gets a machine ready, and checks that it is. Neither loads a model."""

import os
import shlex
import shutil
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from semcache_core.display import Displayed
from semcache_core.matching.models.files import DEBERTA, MINILM, named_folder
from semcache_core.operations import Operations, Switch
from semcache_core.stores import open_store
from semcache_core.types import SetupError, StoreError

_KEPT_ON_DISK = (
    "Redis's append-only file and snapshot keep removed text until they are rewritten. "
    "`semcache erase` does that."
)
_EXTRAS = {
    "langchain": "langchain_core",
    "llamaindex": "llama_index",
    "openai": "openai",
    "otel": "opentelemetry",
    "report": "matplotlib",
}


@dataclass(frozen=True, repr=False)
class Diagnosis(Displayed):
    ok: bool
    problems: list[str]  # each with its fix
    models: str
    store: str
    extras: str
    notes: list[str]


def download(folder: str | os.PathLike[str] | None = None) -> list[Path]:
    """Fetch the default models into Hugging Face's cache, and copy them to a folder if given."""
    homes = []
    for files in (MINILM, DEBERTA):
        try:
            home = source = files.locate()
        except Exception as error:
            raise SetupError(
                f"Cannot download {files.repo} from huggingface.co: {error}"
            ) from error
        if folder:
            home = files.home(Path(folder))
            home.mkdir(parents=True, exist_ok=True)
            for name in files.names:
                shutil.copyfile(source / name, home / name)
        homes.append(home)
    return homes


def doctor(url: str | None = None, *, namespace: str | None = None) -> Diagnosis:
    absent = [files.repo for files in (MINILM, DEBERTA) if not files.at_hand(named_folder())]
    problems = [f"{repo} is not on this machine. Run `semcache download`." for repo in absent]
    url = url or os.environ.get("SEMCACHE_URL")
    store = "none is named, so each cache lives in memory"
    if url and "://" not in url and not Path(url).expanduser().exists():
        store = "a file that the first cache will create"
    elif url:
        try:
            opened = open_store(url, namespace=namespace, create=False)
            with Operations(opened, time.time) as cache:
                problems += map(_switched_off, cache.switches())
                problems += opened.hazards()
                store = f"reachable, with {opened.count():,} entries"
        except (SetupError, StoreError) as error:
            store = "not usable"
            problems.append(str(error.__cause__ if isinstance(error, StoreError) else error))
    extras = ", ".join(extra for extra, module in _EXTRAS.items() if find_spec(module)) or "none"
    notes = [_KEPT_ON_DISK] if url and "://" in url else []
    models = "missing" if absent else "at hand"
    return Diagnosis(not problems, problems, models, store, extras, notes)


def _switched_off(switch: Switch) -> str:
    """Advises the narrowest `enable`, since a bare one undoes every other switch too."""
    if switch.kind == "everything":
        return "Disabled: everything. Run `semcache enable`."
    if switch.kind == "erased tenant":
        return f"Disabled: {switch}. Run `semcache enable --tenant` with its name."
    return f"Disabled: {switch}. Run `semcache enable --{switch.kind} {shlex.quote(switch.name)}`."
