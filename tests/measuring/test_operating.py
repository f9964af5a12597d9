"""What an operator does to a store: find, remove, switch off, erase, move and watch."""

import json
import os
import sqlite3
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import redis
from click.testing import CliRunner

from semcache_core import Policy, Request, SetupError, scope
from semcache_core.records import Entry, call_tags
from semcache_core.stores import Write, open_store
from semcache_core.stores.formats import MIGRATED
from semcache_core.tools.cli import main
from tests.helpers import OTHER, PARAPHRASE, QUESTION, TRAP, python
from tests.measuring.test_command import semcache

TENANT = "Zürich Widgets"


@pytest.fixture
def cache(make, any_store):
    return make(**any_store)


def asked(cache, **conditions):
    return sorted(entry.question for entry in cache.entries(**conditions))


@pytest.mark.parametrize(
    ("conditions", "removed"),
    [
        ({"model": "small"}, [TRAP, QUESTION]),
        ({"question": QUESTION.lower().strip("?")}, [QUESTION]),
        ({"model": "large", "question": QUESTION}, []),
        ({"containing": "open  SETTINGS"}, [TRAP, QUESTION]),
        ({"older_than": 90}, [QUESTION]),
        ({"newer_than": timedelta(seconds=90), "model": "small"}, [TRAP]),
    ],
)
def test_a_dry_run_counts_what_invalidate_then_removes(cache, clock, conditions, removed):
    cache.store(Request(QUESTION, model="small"), "Open Settings, and switch it on.")
    clock.now += 100
    cache.store(Request(TRAP, model="small"), {"text": "Open Settings, and switch it off."})
    cache.store(Request(OTHER, model="large"), "Lima.")
    assert asked(cache, **conditions) == removed
    assert cache.invalidate(dry_run=True, **conditions) == len(removed)
    assert len(asked(cache)) == 3
    assert cache.invalidate(**conditions) == len(removed)
    assert asked(cache) == sorted({QUESTION, TRAP, OTHER} - set(removed))


def test_an_entry_of_store_format_1_is_found_by_its_model_and_question(make):
    cache = make(url=(store := open_store(":memory:")), clock=time.time)
    for question in (QUESTION, TRAP, OTHER):
        cache.store(Request(question, model="large" if question == OTHER else "small"), "Yes.")
    for record in list(store.scan("entry")):
        entry = Entry.model_validate_json(record.body)
        older = record.tags - call_tags(entry.model, entry.question) | {MIGRATED}
        store.write([Write(replace(record, tags=older))])
    assert (cache.invalidate(question=TRAP), asked(cache, model="small")) == (1, [QUESTION])
    assert (cache.invalidate(model="small"), asked(cache)) == (1, [OTHER])


def test_an_answer_in_the_making_is_not_stored_after_its_model_is_invalidated(cache):
    request = Request(QUESTION, model="small")
    cache.get_or_call(request, lambda: f"Yes{'.' * (1 + cache.invalidate(model='small'))}")
    assert not cache.lookup(request).hit


def test_a_condition_that_cannot_select_anything_raises(make, on_file):
    cache, operator = make(**on_file), make(**on_file)
    for wrong in ({"soruce": "x"}, {"Tenant": "x"}, {"older_than": "1h"}, {"dryrun": True}):
        with pytest.raises(SetupError):
            operator.invalidate(**wrong)
    assert operator.invalidate(region="north") == 0  # an empty store has seen no name yet
    cache.publish(OTHER, "Lima.", locale="en")
    cache.store(Request(QUESTION, names={"region": "north"}), "Yes.")
    for method in (operator.invalidate, operator.entries):
        with pytest.raises(SetupError, match=r"colour is not a condition.*region"):
            method(colour="red")
    assert "mean region" in semcache(
        "list", "--scope", "regoin=x", "--store", on_file["url"], code=1
    )
    assert [operator.invalidate(**{name: "x"}) for name in ("tenant", "user", "asked_by")] == [
        0
    ] * 3
    assert [operator.invalidate(region="north"), operator.invalidate(locale="en")] == [1, 1]
    cache.clear()
    assert operator.invalidate(region="north") == 0


def test_the_kill_switch_for_one_tenant_stops_no_other(cache):
    cache.publish(OTHER, "Lima.")

    def outcomes(tenant):
        with scope(tenant=tenant):
            return [cache.get_or_call(q, lambda: "Yes.").outcome for q in (QUESTION, OTHER)]

    assert outcomes(42) == outcomes(421) == ["miss", "exact"]
    cache.disable(tenant="42")
    assert (outcomes(42), outcomes(421)) == (["bypass"] * 2, ["exact"] * 2)
    assert (outcomes([7, 42]), cache.disabled()) == (["bypass"] * 2, ["tenant 42"])
    cache.enable(tenant=42)
    assert outcomes(42) == ["exact"] * 2
    cache.disable(tenant=42)
    cache.enable()
    assert (outcomes(42), cache.disabled()) == (["exact"] * 2, [])


def test_search_finds_entries_of_any_scope_by_text_and_by_meaning(cache):
    with scope(tenant="acme"):
        cache.store(OTHER, "Lima, on the coast.")
    with scope(tenant="globex"):
        cache.store(QUESTION, "Open Settings.")
    assert [one.entry.question for one in cache.search("setting up 2FA")] == [QUESTION, OTHER]
    (first,) = cache.search("THE COAST", 1)
    assert first.contains_text and first.entry.question == OTHER
    assert [one.entry.question for one in cache.search("2FA", tenant="acme")] == [OTHER]


def test_statistics_for_the_last_hour_day_and_week(cache, clock):
    for hours_before in (200, 100, 20, 2, 0.9, 0):
        clock.now = type(clock).now - hours_before * 3600
        cache.lookup(QUESTION)
        cache.flush()
    assert [cache.stats(last).requests for last in ("hour", "day", "week", None)] == [2, 4, 5, 6]
    assert "last day" in repr(cache.report(last="day"))
    with pytest.raises(SetupError):
        cache.stats("month")
    cache.reset_stats()
    assert cache.stats("week").requests == 0


def test_recent_statistics_take_bounded_room(make, on_file, clock):
    cache, sizes = make(**on_file), []
    for _ in range(2):
        for _ in range(70):
            clock.now += 3 * 3600
            cache.report_outcome("resolved")
            cache.flush()
        with sqlite3.connect(on_file["url"]) as db:
            sizes += db.execute("SELECT count(*) FROM counts").fetchone()
    assert sizes[1] <= sizes[0] * 1.05


def test_a_forked_worker_that_ends_at_once_is_counted_and_exits_cleanly(on_file):
    script = f"""
import concurrent.futures, multiprocessing, os
from semcache_core import SemanticCache
cache = SemanticCache({str(on_file["url"])!r}, timeout=30)
def work():
    for _ in range(5):
        cache.lookup({QUESTION!r})
fork = multiprocessing.get_context("fork")
(child := fork.Process(target=work)).start()
child.join()
print(cache.stats().requests)
with fork.Pool(1) as pool:
    pool.apply(work)
print(cache.stats().requests)
with concurrent.futures.ProcessPoolExecutor(1, fork) as pool:
    pool.submit(work).result()
print(cache.stats().requests, flush=True)
if child := os.fork():
    print("status", os.waitpid(child, 0)[1], cache.stats().requests)
else:
    work()
"""
    assert python("-c", script).split() == ["5", "10", "15", "status", "0", "20"]


def fill_and_erase(make, method="erase", **store):
    """Leaves the tenant's name wherever a cache can put it, and erases it from another."""
    cache = make(**store, error_budget=0.05, clock=time.time)
    cache.publish(OTHER, "Lima.", tenant=TENANT)
    for tenant in (TENANT, "Globex"):
        with scope(tenant=tenant, asked_by="ann"):
            for question in (QUESTION, PARAPHRASE, TRAP, OTHER):
                cache.get_or_call(question, lambda: "Open Settings.", sources=["doc"])
    with scope(tenant=[TENANT, "Globex"]):
        cache.store(QUESTION, "Open Settings.")
        cache.lookup(QUESTION)
    cache.disable(tenant=TENANT)
    cache.flush()
    assert TENANT in cache.stats("hour").by["tenant"]
    assert TENANT in [learner.tenant for learner in cache.stats().learning]
    yield
    assert getattr(make(**store, clock=time.time), method)(tenant=TENANT) >= 3
    assert cache.disabled() == ["an erased tenant"]
    assert "Globex" in cache.stats("week").by["tenant"] and cache.entries(tenant="Globex")
    yield


@pytest.mark.parametrize("method", ["erase", "invalidate"])
def test_an_erased_tenant_leaves_no_trace_in_the_file(make, on_file, method):
    found = [
        any(b"rich Widgets" in path.read_bytes() for path in on_file["url"].parent.iterdir())
        for _ in fill_and_erase(make, method, **on_file)
    ]
    assert found == [True, False]


def test_an_erased_tenant_leaves_no_trace_in_redis_or_its_files(make, server):
    with redis.Redis.from_url(server.url, protocol=2) as client:
        client.config_set("rdbcompression", "no")
        client.config_set("appendonly", "yes")
        folder, found = Path(client.config_get("dir")["dir"]), []
        for _ in fill_and_erase(make, url=server.url):
            held = [key + (client.dump(key) or b"") for key in client.scan_iter()]
            files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
            found.append([any(b"rich Widgets" in data for data in each) for each in (held, files)])
            client.save()
    assert found == [[True, True], [False, False]]


@pytest.mark.parametrize(("source", "target"), [("file", "redis"), ("cluster", "memory")])
def test_an_export_brings_everything_to_another_store(
    make, request, clock, tmp_path, source, target
):
    old, new = (make(**request.getfixturevalue(f"on_{kind}")) for kind in (source, target))
    old.publish(OTHER, "Lima.", ttl=5000)
    for tenant in ("acme", "globex"):
        with scope(tenant=tenant):
            old.store(QUESTION, {"for": tenant}, sources={"doc": 3}, ttl=100)
    with scope(tenant="globex"):
        old.report_bad_hit(old.lookup(PARAPHRASE))
    old.disable(tenant="initech")
    assert old.export(file := tmp_path / "all.jsonl").entries == 3
    assert vars(new.import_(file)) == {"entries": 3, "published": 1, "skipped": 0}
    assert new.import_(file).skipped == 3 and new.disabled() == ["tenant initech"]

    def answer(tenant, question, **options):
        with scope(tenant=tenant):
            return new.lookup(question, **options).answer

    assert answer("acme", PARAPHRASE) == {"for": "acme"}
    assert answer("acme", QUESTION, sources={"doc": 4}) is answer("hooli", QUESTION) is None
    assert (answer("globex", QUESTION), answer("globex", PARAPHRASE)) == ({"for": "globex"}, None)
    assert new.invalidate(source="doc", tenant="globex") == 1
    clock.now += 101
    assert answer("acme", QUESTION) is None
    assert answer("hooli", "What is Peru's capital?") == "Lima."


def test_an_import_keeps_newer_answers_and_a_bad_file_changes_nothing(make, clock, tmp_path):
    old, new = make(), make()
    old.store(QUESTION, "Old.")
    old.store(OTHER, "Lima.")
    old.export(file := tmp_path / "all.jsonl")
    clock.now += 1
    new.store(QUESTION, "New.")
    text = file.read_text()
    for bad in (text[:-30], text + json.dumps({"question": TRAP, "answer": "No."})):
        file.write_text(bad)
        with pytest.raises(SetupError, match=r"line \d is not as"):
            new.import_(file)
    assert asked(new) == [QUESTION]
    file.write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert new.import_(file).entries == 1
    assert [new.lookup(question).answer for question in (QUESTION, OTHER)] == ["New.", "Lima."]


def test_the_command_does_it_all(make, tmp_path):
    old, new, file = (tmp_path / name for name in ("old.db", "new.db", "all.jsonl"))
    with scope(tenant="acme"):
        make(url=old, clock=time.time).store(Request(QUESTION, model="small"), "Open Settings.")
    assert "is a database" in semcache("export", old, "--store", old, code=1)
    assert semcache("export", file, "--store", old) == semcache("import", file, "--store", new)

    def run(*arguments, **options):
        return semcache(*arguments, "--store", new, **options)

    assert run("search", PARAPHRASE)[0]["distance"] < 0.2
    assert run("invalidate", "--model", "small", "--dry-run")["would_remove"] == 1
    assert run("invalidate", "--older-than", "1h") == {"removed": 0}
    assert "30m" in run("invalidate", "--older-than", "soon", code=2)
    assert run("disable", "--tenant", "acme") == {"disabled": ["tenant acme"]}
    assert (run("stats", "--last", "hour")["last"], run("restore")) == ("hour", {"restored": 0})
    assert run("erase", "--tenant", "acme") == {"removed": 1}


@pytest.fixture
def acme_store(make, tmp_path):
    """A file with one entry of the tenant acme, which is three days old."""
    cache = make(
        url=(path := tmp_path / "acme.db"),
        policy=Policy.exact(),
        clock=lambda: time.time() - 3 * 86400,
    )
    with scope(tenant="acme"):
        cache.get_or_call(Request(QUESTION), lambda: "Yes.", sources=["a"], ttl=9 * 86400)
    cache.flush()
    return path


def warnings_of(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "invalidate --source a --source b",
        "erase --tenant acme --tenant=b",
        "stats --reset --last hour",
    ],
)
def test_the_command_refuses_what_it_would_do_otherwise_than_it_reads(acme_store, command):
    assert command.split()[1] in semcache(*command.split(), "--store", acme_store, code=2)


def test_an_age_may_be_written_in_words(acme_store):
    def older(age, **options):
        return semcache("list", "--older-than", age, "--store", acme_store, **options)

    ages = ["2 days", "71H", "4300 mins", "4 Days", "73 hours", "1 week"]
    assert [len(older(age)) for age in ages] == [1, 1, 1, 0, 0, 0]
    for unclear in ("2", "2M", "2 months", "2ms"):
        assert "30m" in older(unclear, code=2)


def test_only_a_mistyped_tenant_is_warned_of(acme_store, tmp_path):
    for command in ("disable", "erase"):
        assert "alike: acme" in warnings_of(command, "--tenant", "Acme", "--store", acme_store)
    semcache("export", file := tmp_path / "all.jsonl", "--store", acme_store)
    semcache("import", file, "--store", new := tmp_path / "new.db")
    assert warnings_of("disable", "--tenant", "acme", "--store", new) == ""


def test_doctor_advises_enabling_only_what_it_names(acme_store):
    semcache("disable", "--tenant", "a b", "--store", acme_store)
    semcache("disable", "--intent", "billing", "--store", acme_store)
    semcache("disable", "--intent", "tenant x", "--store", acme_store)
    problems = " ".join(semcache("doctor", "--store", acme_store, code=1)["problems"])
    assert "enable --tenant 'a b'`" in problems and "enable --intent billing`" in problems
    assert "enable --intent 'tenant x'`" in problems


def test_an_import_that_brings_nothing_says_why(acme_store, tmp_path):
    file, new = tmp_path / "all.jsonl", tmp_path / "new.db"
    file.write_text("question,answer")
    assert "line 1" in semcache("import", file, "--store", new, code=1) and not new.exists()
    file.write_text("")
    assert "no entries" in warnings_of("import", file, "--store", new)
    semcache("export", file, "--store", acme_store)
    assert "expired" in warnings_of("import", file, "--store", acme_store)


def test_an_import_from_a_pipe_is_refused(make):
    reading, writing = os.pipe()
    os.write(writing, b'{"format": 2, "flag": "a"}')
    os.close(writing)
    with os.fdopen(reading), pytest.raises(SetupError, match="not a plain file"):
        make(policy=Policy.exact()).import_(f"/dev/fd/{reading}")
