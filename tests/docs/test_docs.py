"""Runs the examples, and every Python block of the docs."""

import re
import shutil
import sys
import types

import nbformat
import pytest
from nbclient import NotebookClient

from semcache_core import SemanticCache
from tests.helpers import PARAPHRASE, QUESTION, ROOT, TRAP, python

PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, api, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/pairs.csv", tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, api.url)
    monkeypatch.setitem(SemanticCache.__init__.__kwdefaults__, "timeout", 30)  # for a slow machine
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    code = "\n".join(PAGES[page])
    if "redis://" in code:
        store = request.getfixturevalue("on_redis")
        code = code.replace("redis://localhost:6379", store["url"])
        code = code.replace("support-bot", store["namespace"])
    exec(compile(code, page, "exec"), vars(module))


def test_the_demo_shows_each_outcome():
    output = python(ROOT / "examples/demo.py")
    outcomes = re.findall(r"^  (\w+): ", output, re.MULTILINE)
    assert outcomes == ["miss", "exact", "semantic", "miss", "miss", "bypass", "miss"]
    assert "differ in opposite words" in output and "stand-in model" in output


def test_the_banking_example_counts_on_both_stores(tmp_path, redis_url):
    rows = [
        f"{QUESTION};security",
        f"{PARAPHRASE};mislabelled",
        ";",
        f"{TRAP};opting_out",
        "What is my balance?;x",
    ]
    (path := tmp_path / "questions.csv").write_text("\n".join(["Export", "Text;Category", *rows]))
    output = python(ROOT / "examples/banking77.py", path, SEMCACHE_TEST_REDIS=redis_url)
    assert re.findall(r"(\w+): 4 questions", output) == ["embedded", "Redis"]
    assert re.findall(r"(?:calls saved|wrong hits) +(\d+)", output) == ["1"] * 4
    assert output.count("the answer may be personal") == 2


@pytest.mark.parametrize("framework", ["langchain", "llamaindex"])
def test_the_rag_examples_hit_and_serve_nothing_stale(framework):
    output = python(ROOT / f"examples/rag_{framework}.py")
    hits, possible = re.findall(r": (\d) hits\b(?! in)", output)
    assert hits == possible and int(hits) >= 5
    assert " 0 for another question" in output and " 0 stale" in output


def test_the_notebook_goes_from_pairs_to_a_tuned_cache(tmp_path):
    shutil.copy(ROOT / "examples/pairs.csv", tmp_path)
    notebook = nbformat.read(ROOT / "examples/calibration.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [
        o["data"].get("text/html", "")
        for c in notebook.cells
        for o in c.get("outputs", ())
        if "data" in o
    ]
    assert [re.search("<h1>(.*)</h1>", page)[1] for page in pages] == [
        "Calibration",
        "Comparison",
        "Statistics",
    ]
    assert (tmp_path / "policy.json").exists()
