import csv
import itertools
import json
import random
import re

import pytest

from semcache_core import Policy, SemanticCache, SetupError, calibrate, replay, scope
from semcache_core.tools.pairs import read_pairs
from tests.helpers import OTHER, PARAPHRASE, QUESTION, ROOT, TRAP

WORDS = ["".join(letters) for letters in itertools.product("bcdfgklm", "aeiou", "prstvz", "aeiou")]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def lookalike(text):
    """Paraphrases lie at 0.02 and 0.2, and the traps of the intent "tight" at 0.1."""
    cosine = {"near": 0.98, "loose": 0.8, "trap": 0.9, "remote": 0.3}.get(text.split()[0], 1)
    return [cosine, (1 - cosine**2) ** 0.5]


@pytest.fixture(scope="module")
def two_intents(tmp_path_factory):
    rows = [("a", "b", "same", "intent")]
    for number, word in enumerate(WORDS[:120]):
        intent = "tight" if number % 2 else "easy"
        seconds = [
            ("near", "yes"),
            ("loose", "yes"),
            ("trap" if intent == "tight" else "remote", "no"),
        ]
        rows += [(f"about {word}", f"{kind} {word}", same, intent) for kind, same in seconds]
    return write(tmp_path_factory.mktemp("pairs") / "pairs.csv", rows)


def test_it_picks_the_best_embedder_and_a_setting_for_each_intent(two_intents, tmp_path):
    options = {"embedders": {"own": lookalike}, "verifier": lambda a, b: True}
    result = calibrate(two_intents, max_traps=0.05, **options)
    assert (result.pairs, result.embedder, list(result.by_embedder)) == (
        360,
        "own",
        ["default", "own"],
    )
    assert (result.paraphrases_served, result.traps_served, result.enough_pairs) == (0.75, 0, True)
    fars = {intent.name: intent.far for intent in result.policy.intents}
    assert fars["tight"] < 0.1 < 0.2 <= fars["easy"] < 0.7
    result.save_policy(path := tmp_path / "policy.json")
    assert (
        SemanticCache(policy=path, embedder=lookalike).options.policy.intents[0].far == fars["easy"]
    )
    with pytest.raises(SetupError, match="another embedder"):
        SemanticCache(policy=path)
    strict = calibrate(two_intents, max_traps=0.001, **options)
    assert (
        not strict.enough_pairs
        and "too few pairs" in strict.verdict
        and len(strict.policy.intents) == 1
    )


def test_the_figures_come_from_pairs_that_the_setting_was_not_picked_on(tmp_path):
    rows = [(f"about {word}", f"loose {word}", 1) for word in WORDS[:40]]
    rows += [(f"about {word}", f"remote {word}", 0) for word in WORDS[:40]] + [
        ("about odd", "trap odd", 0)
    ]
    path = write(tmp_path / "pairs.csv", [("a", "b", "same"), *rows])
    result = calibrate(path, max_traps=0, embedders={"own": lookalike}, verifier=lambda a, b: True)
    # Picked with the odd trap, the setting would refuse it. Picked without, it does not.
    assert result.by_embedder["own"].traps.count == 1


def test_real_pairs_give_one_result_however_the_file_is_saved(tmp_path):
    pairs = read_pairs(ROOT / "examples/pairs.csv")[:24]
    clean = write(
        tmp_path / "clean.csv",
        [("a", "b", "same"), *((p.a, p.b, p.label == "same") for p in pairs)],
    )
    random.Random(0).shuffle(pairs)
    lines = [f"{'YES' if p.label == 'same' else ' no'}\t{p.a}\t{p.b}" for p in pairs]
    (messy := tmp_path / "messy.tsv").write_text(
        "\ufeffMy pairs\r\n\r\nLabel\tQ\tR\r\n\t\t\r\n" + "\r\n".join(lines), "utf-8"
    )
    objects = [json.dumps({"A": p.a, "B": p.b, "Same": int(p.label == "same")}) for p in pairs]
    (lined := tmp_path / "pairs.jsonl").write_text("\n\n".join(objects))
    result = calibrate(clean)
    assert (
        result.json()
        == calibrate(messy, columns=["q", "r", "label"]).json()
        == calibrate(lined).json()
    )
    assert result.paraphrases_served > 0.3 and result.confidence >= Policy().confidence


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.csv", "a,b,same\nx,y,1\nx,y,maybe", "line 3: the label 'maybe'"),
        (
            "p.csv",
            "a,b,same\nx,,1\nx,y,1\nx,y,",
            r"line 2: no value for b.\n.*line 4: no value for same",
        ),
        ("p.jsonl", '{"a": "x", "b": "y", "same": true}\n{"a": ', "line 2: not a JSON object"),
        ("p.csv", "a,b,same\n", "no rows"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause(tmp_path, name, text, cause):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        calibrate(path)


def test_each_language_gets_its_own_verdict_and_unrelated_pairs_dilute_nothing(tmp_path):
    rows = [
        (QUESTION, PARAPHRASE, "same", "en"),
        (QUESTION, TRAP, "related", "en"),
        (QUESTION, OTHER, "unrelated", "en"),
    ]
    rows += [
        ("Wie geht das an?", "Wie mache ich das an?", 1, "de"),
        ("Wie geht das an?", "Wie geht das aus?", 0, "de"),
    ]
    result = calibrate(write(tmp_path / "pairs.csv", [("a", "b", "same", "lang"), *rows]))
    assert (result.pairs, result.traps.of, result.unrelated.of) == (5, 2, 1)
    assert ["read English" in result.by_language[lang].verdict for lang in ("en", "de")] == [
        False,
        True,
    ]


def test_a_file_of_traps_alone_is_measured_and_changes_nothing(tmp_path):
    result = calibrate(write(tmp_path / "traps.csv", [("a", "b", "same"), (QUESTION, TRAP, 0)]))
    assert (result.paraphrases_served, result.traps_served, result.confidence) == (None, 0, 0.92)
    assert "both paraphrases and traps" in result.html()


LOG = [
    ("question", "label", "answer", "tenant", "time"),
    (QUESTION, "on", "It takes 2 steps.", "a", "2026-01-01 10:00"),
    (QUESTION, "on", "It takes 2 steps.", "a", "2026-01-01T10:01:00Z"),
    (PARAPHRASE, "mislabelled", "It takes 3 steps.", "a", "2026-01-01 10:02"),
    (QUESTION, "on", "It takes 2 steps.", "b", "2026-01-01 10:03"),
    ("What is my balance?", "own", "Ten.", "a", "2026-01-01 10:04"),
    (QUESTION, "on", "It takes 2 steps.", "a", "2026-01-01 12:00"),
]


@pytest.mark.parametrize(
    ("columns", "wrong"), [((0, 1, 3, 4), 1), ((0, 2, 3, 4), 1), ((0, 3, 4), None)]
)
def test_replay_finds_wrong_hits_by_labels_or_by_answers(tmp_path, columns, wrong):
    result = replay(write(tmp_path / "log.csv", [[row[i] for i in columns] for row in LOG]))
    assert (result.requests, result.exact, result.semantic, result.wrong_hits) == (6, 1, 1, wrong)
    assert result.eligible_rate == pytest.approx(5 / 6)


@pytest.mark.parametrize("time", ["01/02/2026", "46053.25"])
def test_replay_does_not_guess_a_date(tmp_path, time):
    with pytest.raises(ValueError, match=f"line 2: the time '{time}' is ambiguous"):
        replay(write(tmp_path / "log.csv", [("text", "time"), (QUESTION, time)]))


def test_questions_stay_text_in_every_report(tmp_path, cache):
    markup = "<script>alert(1)</script> =1+1 \x1b[31m"
    asked = [f"{markup} {question}" for question in (QUESTION, PARAPHRASE)]
    pairs = write(
        tmp_path / "pairs.csv",
        [("a", "b", "same", "intent"), (*asked, 0, markup), (*asked, 1, markup)],
    )
    log = write(tmp_path / "log.csv", [("text", "label"), (QUESTION, markup), (PARAPHRASE, markup)])
    with scope(tenant=markup):
        cache.store(QUESTION, "Yes.")
        cache.lookup(PARAPHRASE)
    for result in (calibrate(pairs), replay(log), cache.report()):
        page = result.html()
        assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in str(result)
        assert page.count('src="data:image/png') >= 3 and "http" not in re.sub(
            r'src="[^"]*"|http-equiv', "", page
        )


def test_wrong_exact_hits_count_against_the_saving_and_ignored_columns_are_named(tmp_path):
    rows = [("question", "label", "org"), *((QUESTION, n, "x") for n in range(20))]
    result = replay(write(tmp_path / "log.csv", rows))
    assert (result.payoff.verdict, result.ignored_columns) == ("does not pay", ["org"])
