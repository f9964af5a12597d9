import json
import random
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.datasets import HELD_OUT, json_rows
from semcache_core import Intent, Policy, Request, SemanticCache, review, scope
from semcache_core.error_budget.learner import group_of
from semcache_core.matching.models.defaults import default_judge
from semcache_core.request import audit
from tests.adapters.doors import DOORS, read
from tests.helpers import PARAPHRASE, QUESTION, TRAP, python
from tests.learning.traffic import OPTIONS, TOPICS, embed, questions, send, served, usual


@pytest.fixture(autouse=True, scope="module")
def _seeded_audits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "_random", random.Random(0).random)
        yield


@pytest.fixture
def learning(make):
    return lambda **own: make(**OPTIONS | {"error_budget": 0.02, "audit_rate": 0.02} | own)


@pytest.fixture(scope="module")
def trained_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "answers.db"
    settings = {"error_budget": 0.02, "timeout": 30, "clock": lambda: 1_800_000_000.0}
    with SemanticCache(path, **OPTIONS, **settings) as cache:
        send(cache, 1500)
    return path.read_bytes()


@pytest.fixture
def trained(learning, trained_file, on_file):
    """Opens a copy of what another cache has learned."""
    on_file["url"].write_bytes(trained_file)
    return lambda **own: learning(**on_file | own)


def test_the_error_stays_inside_each_budget_and_the_hit_rate_rises_with_it(learning):
    results = {budget: send(learning(error_budget=budget), 2000) for budget in (0.01, 0.05, None)}
    assert results[0.01][1] <= 0.01 and results[0.05][1] <= 0.05 < results[None][1]
    assert 0.2 < results[0.01][0] < results[0.05][0]


def test_a_cold_cache_audits_early_and_stops_trusting_a_verifier_that_errs(learning):
    cache, wrong = learning(error_budget=0.01), 0
    for topic, question in questions(30):
        right = usual(topic, None)
        wrong += cache.get_or_call(question, lambda right=right: right).answer != right
        cache.flush()
    assert wrong <= 8 and cache.stats().audits["wrong"] > 0


def test_a_cold_cache_is_at_least_as_careful_as_the_default(make):
    cache = make(error_budget=0.25)
    cache.store(QUESTION, "Open Security.")
    assert [cache.lookup(q).hit for q in (PARAPHRASE, TRAP, "What is two-step verification?")] == [
        *(True, False, False)
    ]
    cache.store("How can I enable two-step verification?", "Ask your administrator.")
    assert "nearly as near" in cache.lookup(PARAPHRASE).reason


def test_it_tightens_when_answers_change(trained):
    def changed(topic, rng):
        return "See page 99." if topic in TOPICS[:3] and rng.random() < 0.5 else usual(topic, rng)

    cache = trained()
    send(cache, 2000, changed, seed=1)
    hits, wrong = send(cache, 1000, changed, seed=2)
    assert hits > 0.1 and wrong <= 0.02 and cache.stats().learning[0].changed_answers >= 3


@pytest.mark.parametrize("change", ["{} on Monday", "{} 7", "v2_beta {}"])
def test_learning_never_overrides_a_guard(trained, change):
    cache = trained()
    topic, question = next(row for row in questions(50, seed=5) if cache.explain(row[1]).hit)
    assert "differ in" in cache.lookup(question.replace(topic, change.format(topic))).reason


def test_learning_never_overrides_freshness_or_the_kill_switch(trained, clock):
    cache = trained()
    cache.disable()
    assert served(cache) == 0
    cache.enable()
    assert served(cache) > 0.4
    clock.now += 3601
    assert served(cache) == 0


def test_what_is_learned_is_for_one_tenant_and_one_set_of_models(trained):
    def labels(cache, **request):
        return cache.explain(Request("how to prune oak trees", **request)).estimate.labels

    assert labels(trained()) > 100
    assert labels(trained(embedder=lambda text: embed(text))) == 0
    assert labels(trained(verifier=lambda a, b: True)) == labels(trained(), model="another") == 0
    with scope(tenant="another"):
        assert labels(trained()) == 0


def test_processes_on_one_store_learn_together(learning, shared_store):
    caches = [learning(**shared_store) for _ in range(2)]
    with scope(tenant="acme"):
        for seed, cache in enumerate(caches):
            send(cache, 100, seed=seed)
    (progress,) = learning(**shared_store).stats().learning
    assert progress.tenant == "acme" and progress.estimate.labels > 100
    caches[0].invalidate(tenant="acme")
    assert caches[1].stats().learning == []


def test_what_is_learned_holds_no_text(trained, on_file, clock):
    cache = trained()
    clock.now += 3601
    for _ in range(4):  # each sweeps out some of the expired records
        cache.lookup(QUESTION), cache.flush()
    with closing(sqlite3.connect(on_file["url"])) as db:
        left = b"".join(body for (body,) in db.execute("SELECT body FROM records"))
    assert b"weights" in left and b"how to prune" not in left and b"See page" not in left


def test_a_generic_answer_teaches_nothing(make):
    """With the default models, which would otherwise learn that near questions always agree."""
    rng = random.Random(0)
    things = "printer kettle bicycle guitar tent aquarium drone sofa camera lawnmower".split()
    verbs = "clean store repair insure recycle ship paint sell rent weigh inspect polish".split()
    asked = [
        f"how do I {v} {a} {t}" for t in things for v in verbs for a in ("a", "an old", "a big")
    ]
    rng.shuffle(asked)
    caches = [make(policy=Policy.unscreened(), error_budget=budget) for budget in (0.05, None)]
    for cache in caches:
        for question in asked[:300]:
            cache.get_or_call(question, lambda: "Please contact support.")
        cache.flush()
    learned, default = (sum(cache.lookup(q).hit for q in asked[300:]) for cache in caches)
    assert learned <= default and caches[0].stats().learning[0].generic_answers == 1


def test_reports_and_reviews_teach_it(trained, tmp_path):
    cache = trained()
    before, labels = served(cache), cache.stats().learning[0].estimate.labels
    review(cache, tmp_path / "labels.jsonl", limit=3, ask=lambda sample: "same")
    assert cache.stats().learning[0].estimate.labels == labels + 6
    for _, question in questions(60, seed=7):
        if (result := cache.lookup(question)).hit:
            trained().report_bad_hit(json.loads(json.dumps(vars(result), default=str)))
    assert served(cache) < before / 2


def test_only_audits_reach_the_applications_judge(learning):
    judged = []
    cache = learning(judge=lambda *texts: judged.append(texts) or False)
    assert send(cache, 600)[0] < send(learning(), 600)[0]  # it disagrees, and is heeded
    assert len(judged) == cache.stats().audits["wrong"] > 0


def test_an_intent_may_have_its_own_budget(trained):
    strict = replace(OPTIONS["policy"], intents=[Intent("informational", error_budget=0.005)])
    assert served(trained(policy=strict)) < served(trained())


def test_explain_stats_and_the_report_show_it(trained):
    cache = trained()
    assert "error budget 2.00%" in str(explained := cache.explain("how to prune oak trees"))
    assert explained.candidates[-1].risk is not None
    (progress,) = cache.stats().learning
    assert progress.estimate.low < progress.estimate.error < min(progress.estimate.high, 0.02)
    assert progress.curve[0].served < progress.curve[-1].served
    assert (
        str(progress.estimate) in str(cache.stats()) and "Learning curve" in cache.report().html()
    )


@pytest.mark.parametrize("door", DOORS)
def test_every_adapter_learns_and_audits(make, api, door):
    cache = make(error_budget=0.01, audit_rate=1)
    api.respond = lambda body: "Open Security."
    for question in (QUESTION, PARAPHRASE):
        read(door, cache, api, False, False, question)
    cache.flush()
    stats = cache.stats()
    assert (stats.learning[0].estimate.labels, stats.audits["right"], stats.semantic) == (1, 1, 0)


def test_rewordings_are_grouped_and_related_answers_kept_apart():
    rows = [
        row for row in json_rows(HELD_OUT / "bitext-answers.jsonl") if "refund" in row["intent"]
    ]
    groups = {text: row["intent"] for row in rows for text in row["answers"][:3]}

    def placed(text):
        return group_of(text, None, list(groups), groups, default_judge(None))

    assert [placed(row["answers"][4]) for row in rows] == [row["intent"] for row in rows]
    assert [placed(row["other"]) for row in rows] == [None] * 3


def test_answers_that_both_serve_one_question_are_not_taken_for_one(make):
    rows = {row["intent"]: row for row in json_rows(HELD_OUT / "bitext-answers.jsonl")}
    view, fetch = (rows[intent]["answers"][0] for intent in ("check_invoice", "get_invoice"))
    cache = make(policy=Policy.unscreened(), error_budget=0.01, audit_rate=1)
    cache.get_or_call("Where do I see my invoice?", lambda: view)
    cache.flush()
    for question in ("Where could I check my invoice?", "Where can I get a copy of my invoice?"):
        cache.get_or_call(question, lambda: fetch)
        cache.flush()
    bodies = [record.body for record in cache._store.scan("note")]
    (evidence,) = (json.loads(body) for body in bodies if b'"curve"' in body)
    assert len(evidence["groups"]) == 2


@pytest.mark.parametrize("budget", [0, 1, -0.01, 0.99, "1%"])
def test_a_budget_that_is_no_small_share_is_refused(budget):
    with pytest.raises(ValueError, match="error_budget"):
        SemanticCache(error_budget=budget)


def test_an_invalidation_wins_over_what_is_still_being_learned(make):
    cache = make(error_budget=0.01)
    for question in (QUESTION, PARAPHRASE):
        for tenant in range(5):
            with scope(tenant=tenant):
                cache.get_or_call(question, lambda: "Open Security.")
    cache.invalidate(tenant=0)
    cache.flush()
    assert sorted(progress.tenant for progress in cache.stats().learning) == list("1234")


@pytest.mark.parametrize("misled", [False, True])
def test_the_first_judges_labels_are_kept_unless_they_stop_all_hits(trained, on_file, misled):
    with closing(sqlite3.connect(on_file["url"])) as db, db:
        ((row, body),) = db.execute("SELECT rowid, body FROM records WHERE instr(body, 'curve')")
        evidence = json.loads(body)
        del evidence["judge"]
        for label in evidence["labels"]:
            label[2] |= misled
        db.execute("UPDATE records SET body=? WHERE rowid=?", [json.dumps(evidence).encode(), row])
    cache = trained()
    assert cache.stats().learning[0].estimate.labels > 100
    send(cache, 50, seed=3)
    assert (cache.stats().learning[0].estimate.labels > 100) != misled


def test_learning_is_saved_at_exit(make, on_file):
    script = f"""
import sys
from semcache_core import SemanticCache
cache = SemanticCache(sys.argv[1], error_budget=0.01, timeout=30)
for question in {[QUESTION, "What is two-step verification?"]}:
    cache.get_or_call(question, lambda: question)
"""
    python("-c", script, on_file["url"])
    assert make(**on_file, clock=time.time).stats().learning[0].estimate.labels == 1
