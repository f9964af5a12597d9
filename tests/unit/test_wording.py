import pytest

from semcache_core.matching.guards import veto
from semcache_core.matching.wording import canonical


@pytest.mark.parametrize(
    "wording",
    [
        "how do i reset my ssh key",
        "  HOW DO I  RESET MY SSH KEY??",
        "Hello, how do I reset my SSH key? Thanks!",
        "hi how do I reset my SSH key please",
        "Could you please tell me how do I reset my SSH key ?",
        "How do I reset my SSH key? (request id: 7f3a-11)",
        "[req_8Hq2] How do I reset my SSH key?",
    ],
)
def test_idle_differences_share_a_canonical_form(wording):
    assert canonical(wording) == canonical("How do I reset my SSH key?")


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("What is 5!", "What is 5?"),
        ("What is 1.5?", "What is 15?"),
        ("What is n!", "What is n?"),
        ("What does %m mean?", "What does %M mean?"),
        (r"What does \d match?", r"What does \D match?"),
        ("Molar mass of CO", "Molar mass of Co"),
        ("What does G do in vim?", "What does g do in vim?"),
        ("How do I play CM7?", "How do I play Cm7?"),
        ("WHAT DOES LS -R DO?", "what does ls -r do"),
        ("What is C#?", "What is C?"),
        ("What is x²?", "What is x2?"),
        ("What is ls -r?", "What is ls -R?"),
        ("How big is 1 MB?", "How big is 1 Mb?"),
        ("What is 5mW in watts?", "What is 5MW in watts?"),
        ("Where does Polish come from?", "Where does polish come from?"),
        ("Can you ship to US?", "Can you ship to us?"),
        ("What is `Map`?", "What is `map`?"),
        ("How do you say thank you?", "How do you say?"),
        ("What is French for please?", "What is French for?"),
        ("Hello Kitty origin", "Kitty origin"),
        ("What happened to request id 12?", "What happened to request id 13?"),
    ],
)
def test_differences_that_carry_meaning_are_kept(a, b):
    assert canonical(a) != canonical(b)


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        ("numbers", "1+1", "21+1"),
        ("numbers", "What is 9 - 4?", "What is 4 - 9?"),
        ("numbers", "Square root of -4", "Square root of 4"),
        ("numbers", "A table for two", "A table for three"),
        ("limits", "Refund within 30 days?", "Refund after 30 days?"),
        ("limits", "Fee for over $500", "Fee for up to $500"),
        ("symbols", "What is (2+3)*4?", "What is 2+(3*4)?"),
        ("units", "5 kg to pounds", "5 pounds as kg"),
        ("opposite words", "Turn on sync on Android", "Turn off sync on Android"),
        ("names", "Foods with vitamin A", "Foods with vitamin D"),
        ("who does what to whom", "replace tabs with spaces", "replace spaces with tabs"),
        ("units", "How long is 3 miles?", "How long is 3 km?"),
        ("units", "Cancel within 2 days?", "Cancel within 2 weeks?"),
        ("dates", "open on monday?", "open on friday?"),
        ("symbols", "What is 8 * 2?", "What is 8 / 2?"),
        ("symbols", "What does 🙂 mean?", "What does 🙃 mean?"),
        ("symbols", "What does 猫 mean?", "What does 犬 mean?"),
        ("identifiers", "What is user_id for?", "What is user_ids for?"),
        ("identifiers", "posts by author:kim", "posts by author:lee"),
        ("identifiers", "Define 'affect'", "Define 'effect'"),
        ("letter case", "How big is a MB?", "How big is a Mb?"),
        ("negation", "Why does it sync?", "Why doesn't it sync?"),
        ("negation", "Which pans are not oven safe? I bake.", "Which pan is oven safe?"),
        ("units", "Is the gym open at 7am?", "Is the gym open at seven in the evening?"),
        ("opposite words", "How to pin a tab", "How to unpin a tab"),
        ("opposite words", "Turn on dark mode", "Turn off dark mode"),
        ("names", "What is the capital of Slovakia?", "What is the capital of Slovenia?"),
        ("names", "Sort a list in Java", "Sort a list in JavaScript"),
        ("who is meant", "What are your opening hours?", "What are their opening hours?"),
        ("who is meant", "What is their rule on pets?", "What is the pet rule?"),
        ("who is meant", "Do you deliver abroad?", "Do they deliver abroad?"),
        ("who is meant", "Where is my office?", "Where is your office?"),
        ("who is meant", "Who wrote his speech?", "Who wrote her speech?"),
        ("who does what to whom", "can a tenant sue a landlord", "can a landlord sue a tenant"),
        ("who does what to whom", "the owner of the oldest car", "the oldest car owner"),
        ("who does what to whom", "trains from rome to milan", "how to get to rome from milan"),
    ],
)
def test_guards_veto_in_both_directions(kind, a, b):
    assert veto(a, b) == veto(b, a) == kind


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("A table for two", "A table for 2"),
        ("Is 1,000 kg heavy?", "Is 1000 kilograms heavy?"),
        ("Why can't I log in?", "Why can I not log in?"),
        ("Sync does not work", "Sync fails"),
        ("How do you clean your oven?", "How do I clean my oven?"),
        ("List the authors and their books", "Can you list each author with books?"),
        ("I can't find the menu. How do I print a label?", "How do I print a label?"),
        ("Is the gym open at 7am?", "Is the gym open at seven in the morning?"),
        ("Orders with 3 or more items", "Orders with at least 3 items"),
        ("Cats vs dogs", "Dogs vs cats"),
        ("Trains from Rome to Milan", "trains to milan from rome"),
        ("Visas for the US", "Visas for the United States"),
        ("Best café in town", "Best cafe in town!"),
    ],
)
def test_guards_leave_rewordings_to_the_verifier(a, b):
    assert veto(a, b) is None
