"""Runs the support bot, and checks what each stage printed."""

import re

from tests.helpers import ROOT, python


def answers(stage):
    """Each question's outcome and answer."""
    return [(outcome, text) for text, outcome in re.findall(r" -> (.*)\n +(\w+): ", stage)]


def test_the_support_bot_goes_from_shadow_mode_to_the_kill_switch(redis_url):
    output = python(ROOT / "examples/support_bot.py", SEMCACHE_TEST_REDIS=redis_url)
    _, shadow, calibration, on, corrected, erased, switch = re.split(r"(?m)^\d\. .*\n", output)
    export = "To export a report, choose Export in the File menu."
    old, new, globex = (
        f"The warranty runs for {time}." for time in ("two years", "three years", "ninety days")
    )

    assert answers(shadow) == [("miss", export)] * 3
    assert shadow.count("would have been a hit") == 2
    assert "matched 67%, served 0%" in shadow and "model calls: 3; false hits: 0.0%" in shadow

    paraphrases, traps = map(int, re.findall(r"(\d+)%", calibration))
    assert paraphrases >= 40 and traps <= 1

    assert answers(on) == [("exact", export), ("miss", old), ("semantic", old), ("miss", globex)]
    assert answers(corrected) == [("miss", new), ("exact", new)]

    assert "entries erased: 1\n" in erased
    assert re.findall(r": [1-9]\d*, now (\d+)", erased) == ["0", "0"]

    assert answers(switch) == [("bypass", new), ("exact", new)]
    assert "the cache is disabled" in switch
