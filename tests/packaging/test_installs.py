"""Installs the package as users do, into fresh environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.timeout(900)
EXTRAS = {  # its library, and a line that needs it
    "langchain": ("langchain-core", "import langchain_semcache"),
    "llamaindex": ("llama-index-core", "import llamaindex_semcache"),
    "openai": ("openai", "import semcache_core.openai"),
    "otel": ("opentelemetry-api", "import semcache_core.otel"),
    "report": ("matplotlib", "import semcache_core; semcache_core.doctor().html()"),
}


def run(*command, cwd=ROOT, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert not (check and done.returncode), done.stderr
    return done


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    uv("build", "--out-dir", folder := tmp_path_factory.mktemp("dist"))  # through the sdist
    return next(folder.glob("*.whl"))


class Project:
    """A user's folder, with an environment and a package of their own called `core`."""

    def __init__(self, folder):
        self.folder, self._programs = folder, folder / "env/bin"
        uv("venv", "--python", sys.executable, folder / "env")
        (folder / "core").mkdir()
        (folder / "core/__init__.py").write_text("OURS = True")
        shutil.copy(Path(__file__).with_name("jobs.py"), folder)

    def pip(self, *arguments):
        return uv("pip", *arguments, "--python", self._programs / "python")

    def run(self, program, *arguments, check=True):
        return run(self._programs / program, *arguments, cwd=self.folder, check=check)


@pytest.fixture
def project(tmp_path):
    yield Project(tmp_path)
    shutil.rmtree(tmp_path / "env")


@pytest.mark.parametrize("extra", [None, *EXTRAS])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_each_extra_works_alone_and_brings_no_other(project, wheel, api, source, extra):
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    project.pip("install", f"safe-semcache[{extra or ''}] @ {url}")
    project.run("python", "jobs.py", api.url, "answers.db", extra or "bare")
    installed = {package["name"] for package in json.loads(project.pip("list", "--format=json"))}
    libraries = {"torch", *(library for library, _ in EXTRAS.values())}
    assert installed & libraries == ({EXTRAS[extra][0]} if extra else set())


def test_a_bare_install_names_each_missing_extra_and_leaves_core_to_the_user(project, wheel):
    project.pip("install", wheel)
    for extra, (_, line) in EXTRAS.items():
        failure = project.run("python", "-c", line, check=False)
        assert f'pip install "safe-semcache[{extra}]"' in failure.stderr
    project.run("python", "-c", "import semcache_core, core; assert core.OURS")
    assert project.run("python", "-I", "-c", "import core", check=False).returncode
    pair = "How do I export a report?", "How can I export a report?"
    assert "semantic" in project.run("semcache", "explain", *pair).stdout


def test_the_lowest_declared_versions_work(project, wheel, api, redis_url):
    extras = [f"--extra={extra}" for extra in EXTRAS]
    project.pip("install", "--resolution=lowest-direct", "-r", "pyproject.toml", *extras)
    project.pip("install", "--no-deps", wheel)
    for store in ("answers.db", redis_url):
        project.run("python", "jobs.py", api.url, store, "bare", *EXTRAS)
    project.run("semcache", "calibrate", ROOT / "examples/pairs.csv", "--report", "page.html")
