import json
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from semcache_core import scope
from semcache_core.tools.cli import main
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP, python


@pytest.fixture
def cache(make, shared_store):
    return make(**shared_store, clock=time.time, optional=["tenant", "plan"])


@pytest.fixture
def on_store(shared_store):
    namespace = ["--namespace", shared_store["namespace"]] if "namespace" in shared_store else []
    return lambda *arguments, **options: semcache(
        *arguments, "--store", shared_store["url"], *namespace, **options
    )


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def semcache(*arguments, code=0, typed=None):
    """Runs it for JSON, and returns that or, on a failure, the message."""
    result = CliRunner().invoke(
        main, [*map(str, arguments), "--json"], typed, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if result.stdout else result.stderr


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_help_and_json(name):
    output = CliRunner().invoke(main, [name, "--help"]).output
    assert "--json" in output and main.commands[name].help.split()[0] in output


def test_explain():
    assert semcache("explain", QUESTION, PARAPHRASE)["confidence"] > 0.92
    assert "opposite" in semcache("explain", QUESTION, TRAP)["reason"]
    assert "personal" in semcache("explain", "What is my balance?", QUESTION)["reason"]


def test_list_show_invalidate_and_the_kill_switch(cache, on_store):
    with scope(tenant="acme", plan="pro"):
        stored = cache.get_or_call(QUESTION, lambda: "Yes.", sources=["doc"])
    cache.store(OTHER, "Paris.")
    cache.flush()
    assert [entry["question"] for entry in on_store("list", "--tenant", "acme")] == [QUESTION]
    assert on_store("show", stored.entry_id)["answer"] == "Yes."
    assert (on_store("stats")["misses"], on_store("stats")["entries"]) == (1, 2)
    assert "--all" in on_store("invalidate", code=2)
    assert on_store("invalidate", "--source", "doc", "--scope", "plan=pro") == {"removed": 1}
    assert "expired" in on_store("show", stored.entry_id, code=1)
    on_store("disable")
    assert not cache.lookup(OTHER).hit and "enable" in on_store("doctor", code=1)["problems"][0]
    assert on_store("enable") == {"disabled": []}
    assert cache.lookup(OTHER).hit and on_store("doctor")["ok"]


def test_reviewed_labels_stop_a_match_and_feed_calibrate(cache, on_store):
    cache.store(QUESTION, "Yes.")
    for question in (PARAPHRASE, TRAP):
        cache.lookup(question)
    result = on_store("review", typed="n\ny\n")
    assert (result["false_hits"]["count"], result["false_misses"]["count"]) == (1, 1)
    assert not cache.lookup(PARAPHRASE).hit
    assert on_store("review", typed="y\n")["labelled"] == 0
    assert (
        semcache("calibrate", "labels.jsonl", "--out", "policy.json", "--report", "r.html")["pairs"]
        == 2
    )
    assert semcache("explain", QUESTION, QUESTION, "--policy", "policy.json")["hit"]
    assert Path("r.html").read_text("utf-8").startswith("<!doctype html>")


def test_erasing_a_person_removes_their_samples(cache):
    cache.store(QUESTION, "Yes.")
    with scope(asked_by="ann"):
        cache.lookup(PARAPHRASE)
    assert [sample.b for sample in cache.samples("match")] == [PARAPHRASE]
    cache.invalidate(asked_by="ann")
    assert cache.samples("match") == []


def test_warm_publishes_each_row_for_its_own_tenant(cache, on_store):
    rows = [
        "question;answer;tenant",
        f"{QUESTION};Old.;acme",
        f"{QUESTION};New.;acme",
        f"{OTHER};Paris.;acme",
        f"{TRAP};No.;",
    ]
    Path("faq.csv").write_text("\n".join(rows))
    assert on_store("warm", "faq.csv", "--top", 1)["published"] == 1
    with scope(tenant="acme"):
        assert [cache.lookup(q).answer for q in (PARAPHRASE, OTHER)] == ["New.", None]
    assert "line 5" in on_store("warm", "faq.csv", code=1)["refused"][0]
    assert not any(cache.lookup(question).hit for question in (QUESTION, TRAP))


def test_replay_with_named_columns_and_costs():
    Path("log.tsv").write_text(f"body\ttopic\n{QUESTION}\ton\n{PARAPHRASE}\ton\n")
    columns = ["--column", "question=body", "--column", "label=topic"]
    result = semcache(
        "replay", "log.tsv", *columns, "--generation-cost", 2, "--wrong-cost", 8, "--audit-rate", 0
    )
    assert (result["hit_rate"], result["wrong_hits"], result["payoff"]["break_even"]) == (
        0.5,
        0,
        0.25,
    )
    assert "no header" in semcache("replay", "log.tsv", code=1)


def test_a_mistyped_store_is_not_created():
    assert "no store" in semcache("stats", "--store", "typo.db", code=1)
    assert not Path("typo.db").exists()


def test_download_fills_a_folder_that_doctor_accepts(monkeypatch, tmp_path):
    monkeypatch.setenv("SEMCACHE_MODELS", str(tmp_path / "models"))
    assert "semcache download" in semcache("doctor", code=1)["problems"][0]
    assert len(semcache("download")["models"]) == 2
    assert semcache("doctor")["ok"]


def test_commands_that_need_no_model_load_none(make, on_file):
    make(**on_file).close()
    script = """
import sys
from semcache_core.tools.cli import main
for name in ("stats", "list", "disable", "enable", "review", "doctor", "invalidate --all"):
    main(name.split(), standalone_mode=False)
print("loaded:", *{"onnxruntime", "tokenizers", "matplotlib"} & set(sys.modules))
"""
    assert python("-c", script, SEMCACHE_URL=str(on_file["url"])).endswith("loaded:\n")
    assert Path(sys.executable).with_name("semcache").exists()


def test_warm_never_widens_an_audience(on_file, make):
    make(**on_file)
    Path("faq.csv").write_text(f"org,question,answer\nacme,{QUESTION},Ours.")
    assert "not understand 'org'" in semcache("warm", "faq.csv", "--store", on_file["url"], code=1)
    Path("faq.csv").write_text(f"tenant_id,question,answer\nacme,{QUESTION},Ours.")
    result = semcache(
        "warm", "faq.csv", "--store", on_file["url"], "--scope", "tenant=globex", code=1
    )
    assert (result["published"], len(result["refused"])) == (0, 1)


def test_the_kill_switch_refuses_a_mistyped_namespace(make, on_redis):
    make(**on_redis)
    assert on_redis["namespace"] in semcache(
        "disable", "--store", on_redis["url"], "--namespace", "typo", code=1
    )


def test_the_input_is_never_overwritten():
    Path("pairs.csv").write_text("a,b,same")
    assert "overwrite" in semcache("calibrate", "pairs.csv", "-o", "./pairs.csv", code=2)
