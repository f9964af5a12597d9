import json
import time

import pytest

from semcache_core.matching import facts
from semcache_core.matching.models.agreement import AGREE
from semcache_core.matching.models.defaults import default_judge
from semcache_core.request.audit import Judge

judge = Judge(None, None)
CARE = """Water it when the top of the soil feels dry, and let the pot drain afterwards. It likes
bright light, but not direct sun, which scorches the leaves. Feed it monthly in spring and summer.
Wipe the leaves now and then, so that dust does not keep the light out. Repot it when roots show
through the holes at the bottom. Yellow leaves usually mean too much water, and brown tips mean
that the air is too dry. Turn the pot every week or so to keep the growth even. Keep it away from
radiators and cold windows, and out of the reach of pets, since the sap can upset their stomachs."""
TENDING = """Here are some tips for keeping it healthy. **Light:** a bright spot out of direct sun
is best. **Water:** wait until the soil has dried a little, then soak it and pour away the excess.
**Humidity:** mist the leaves or stand the pot on wet pebbles if the tips turn brown. **Food:** use
a balanced fertiliser while it is growing. **Soil:** a loose mix with bark and perlite drains well.
**Pruning:** cut off yellow leaves with clean scissors, and root the cuttings in water if you want
more plants. **Pests:** look under the leaves for mites, and wash them off with soapy water. With a
little attention, it will thrive for many years and can grow quite large."""
EASY, HARDY = "Rubber plants are easy to look after.", "A rubber plant needs little care."
BIKE = """Shift into the smallest gear and take the wheel off. Lever one side of the tyre over the
rim and pull the tube out. Pump it up to find the hole, roughen the rubber, and press on a patch."""


@pytest.mark.parametrize(
    ("question", "cached", "agreeing", "changed"),
    [
        ("How do I care for a rubber plant?", f"{EASY} {CARE}", f"{HARDY} {TENDING}", BIKE),
        (
            "How tall does a rubber plant get?",
            f"Indoors, a rubber plant reaches about 3 metres. {CARE}",
            f"A rubber plant can grow to 3 metres in a house. {TENDING}",
            f"A rubber plant can grow to 9 metres in a house. {TENDING}",
        ),
        (
            "Where do rubber plants come from?",
            f"Rubber plants are native to India. {CARE}",
            f"The rubber plant comes from India. {TENDING}",
            f"The rubber plant comes from Brazil. {TENDING}",
        ),
        (
            "How long is the loan?",
            "It runs for two weeks.",
            "It runs for 14 days.",
            "It runs 9 days.",
        ),
        (
            "When is the market?",
            "Every Friday.",
            "It is held on Fridays.",
            "It is held on Mondays.",
        ),
        (
            "What are the frames made of?",
            "The frames are made of oak. We oil them by hand, and each takes 3 days to finish.",
            "Thanks for asking! We build every frame from oak. Wipe it with a dry cloth, and keep "
            "it away from radiators. Repairs are free for 2 years.",
            "Thanks for asking! We build every frame from steel. Wipe it with a dry cloth, and "
            "keep it away from radiators. Repairs are free for 2 years.",
        ),
        ("Can I swim there?", "Yes.", "Yes, the lake is open to swimmers.", "No, it is too cold."),
        ("Who wrote Emma?", "Jane Austen", "Emma is by Jane Austen.", "Emma is by Thomas Hardy."),
        ("", '{"size": 4, "fits": true}', '{"fits":true,"size":4.0}', '{"size": 4, "fits": false}'),
        (
            "",
            "SELECT MAX(age) FROM pets",
            "```sql\nselect max(p.age) as oldest from pets p;\n```",
            "SELECT MIN(age) FROM pets",
        ),
    ],
    ids=["draws", "value", "name", "duration", "day", "term", "yes", "terse", "json", "sql"],
)
def test_it_passes_another_draw_and_finds_a_changed_fact(question, cached, agreeing, changed):
    assert judge(question, cached, agreeing) != "wrong"
    assert judge(question, cached, changed) == judge(question, changed, cached) == "wrong"


def test_a_rewording_and_a_bare_answer_are_right():
    cached = "Open Settings and choose Security. Press Turn on, then scan the code with your app."
    reworded = "In Settings, go to Security and press Turn on. Then scan the code using your app."
    assert judge("", cached, reworded) == judge("Where is it?", "Oslo", "It is in Oslo.") == "right"


def test_a_json_answer_may_be_wrapped():
    cached = '{"size": 4, "fits": true}'
    assert judge("", cached, '{"result": {"size": 4, "fits": true}}') == "right"
    assert judge("", cached, '{"result": {"size": 5, "fits": true}}') == "wrong"


def test_a_rounded_number_is_the_same_number():
    rounded, other = ("It is 1.6180.", "It is 1.62."), ("It is 1.6180.", "It is 1.61.")
    assert not facts.changed_values(rounded, rounded, "")
    assert facts.changed_values(other, other, "") == {"number"}


def test_a_huge_answer_is_judged_by_its_ends():
    cached, fresh = (" ".join(f"Row {n} is {n * k}." for n in range(100_000)) for k in (3, 7))
    default_judge(None)
    started = time.process_time()
    assert judge("How many rows are there?", f"Yes. {cached}", f"No. {fresh}") == "wrong"
    default_judge(None).score(cached, fresh, "How many rows are there?")
    assert time.process_time() - started < 20


def test_filled_in_forms_are_never_taken_for_each_other():
    form = "To manage {0}, open the app, choose Account and follow the steps for {0}.".format
    assert judge("", form("card limits"), form("standing orders")) != "right"


@pytest.mark.parametrize(
    "odd", ["", "?", "```", "[]", "1.2.3 9:99", "[" * 2000, "select from", "- "]
)
def test_odd_answers_are_scored_without_an_error(odd):
    model = default_judge(None)
    for other in (CARE, "Yes.", json.dumps([[1]]), "SELECT a FROM b"):
        assert model.score(odd, other, "What is it?") <= AGREE
