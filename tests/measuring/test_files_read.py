"""What `warm` and `replay` make of the files that people have."""

import csv
import json
import socket

import pytest

from semcache_core import SetupError, replay, scope, warm
from tests.helpers import OTHER, PARAPHRASE, QUESTION, python


@pytest.fixture
def saved(tmp_path):
    """Rows that are dicts make JSON Lines, and others a CSV file."""

    def saved(*rows):
        if isinstance(rows[0], dict):
            (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            return path
        with (path := tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        return path

    return saved


FAQ = {"question": QUESTION, "answer": "Ours."}


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([("question", "answer", "Visible to"), (QUESTION, "Ours.", "staff")], "Visible to"),
        ([("question", "", "answer"), (QUESTION, "acme", "Ours.")], "column 2"),
        ([("question", "answer", "客户"), (QUESTION, "Ours.", "acme")], "客户"),
        ([("question", "answer", "#"), (QUESTION, "Ours.", "7")], "#"),
        ([("question", "answer", "prompt"), (QUESTION, "Ours.", "Staff only")], "prompt"),
        ([{**FAQ, "extra": {"scope": {"org": "acme"}}}], "extra.scope.org"),
        ([{**FAQ, "question": OTHER}, {**FAQ, "groups": ["staff"]}], "groups"),
    ],
)
def test_warm_refuses_what_it_does_not_understand_until_told_to_ignore_it(
    cache, saved, rows, named
):
    with pytest.raises(SetupError, match=f"not understand '{named}'"):
        warm(cache, saved(*rows))
    assert cache.entries() == []
    assert warm(cache, saved(*rows), ignore=[named.partition(".")[0]]).published == len(
        [row for row in rows if "Ours." in str(row)]
    )


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([("question", "answer", "tenant", "tenant_id"), (QUESTION, "Ours.", "", "acme")], None),
        ([("question", "answer", "tenant", "Tenant"), (QUESTION, "Ours.", "acme", "")], None),
        ([{**FAQ, "meta": {"org": "acme"}}], {"tenant": "meta.org"}),
    ],
)
def test_warm_finds_the_tenant_wherever_it_stands(cache, saved, rows, columns):
    warm(cache, saved(*rows), columns=columns)
    for tenant, answer in [("acme", "Ours."), ("globex", None)]:
        with scope(tenant=tenant):
            assert cache.lookup(QUESTION).answer == answer


def test_warm_takes_no_list_or_object_for_text(cache, saved):
    rows = [{**FAQ, "answer": {"text": "Ours.", "tenant": "acme"}}, {**FAQ, "plan": ["a", "b"]}]
    result = warm(cache, saved(*rows))
    assert (result.published, len(result.refused)) == (0, 2)


@pytest.mark.parametrize(
    "times",
    [
        ("2026/03/09 23:50", "2026/03/10 00:10", "2026/03/11"),
        ("9 Mar 2026 11:50 PM", "March 10, 2026 00:10", "Wed, 11 Mar 2026 08:00:00 GMT"),
        ("09.03.2026 23:50", "10.03.2026 00:10", "13.03.2026"),
        ("3/9/2026 23:50", "3/10/2026 0:10", "3/13/2026"),
        ("2026-03-09T23:50:00Z", "2026-03-10 02:10+02:00", "1773300000000"),
    ],
)
def test_replay_reads_dates_as_logs_write_them(saved, times):
    result = replay(saved(("question", "time"), *((QUESTION, time) for time in times)))
    assert (result.exact, result.misses) == (1, 2)


def test_replay_is_told_the_order_of_a_date_that_does_not_show_it(saved):
    log = saved(("question", "time"), (QUESTION, "01/02/26 23:50"), (QUESTION, "02/02/26 00:10"))
    assert [replay(log, day_first=first).exact for first in (True, False)] == [1, 0]
    for time in ("23:50", "March 2026", "soon"):
        with pytest.raises(ValueError, match="line 2: the time"):
            replay(saved(("question", "time"), (QUESTION, time)))


def test_replay_reads_messages_with_their_system_prompt_history_and_answer(saved):
    def chat(system, *turns):
        roles = ("user", "assistant") * 2
        said = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        return [{"role": "system", "content": system}, *said]

    chats = [
        chat("Be brief.", QUESTION, "It takes 2 steps."),
        chat("Be brief.", [{"type": "text", "text": PARAPHRASE}], "It takes 2 steps."),
        chat("Be thorough.", QUESTION),
        chat("Be brief.", "We run the 2019 edition on our own servers.", "Noted.", QUESTION),
    ]
    for rows in (
        [{"messages": messages} for messages in chats],
        [{"body": {"model": "small", "messages": messages}} for messages in chats],
        [("id", "messages"), *enumerate(map(json.dumps, chats))],
    ):
        result = replay(saved(*rows))
        assert (result.semantic, result.misses, result.wrong_hits) == (1, 3, 0)
    with pytest.raises(ValueError, match="line 1: the messages"):
        replay(saved({"messages": [{"text": QUESTION}]}))


def test_replay_reads_a_json_array_and_labels_typed_in_several_ways(tmp_path):
    rows = [{"text": QUESTION, "label": label} for label in ("sign in", "Sign  In.", "sign in")]
    (path := tmp_path / "log.json").write_text(json.dumps(rows, indent=2))
    result = replay(path)
    assert (result.exact, result.wrong_hits, list(result.by_intent)) == (2, 0, ["sign in"])


def test_replay_is_not_disturbed_by_the_callers_scope(saved):
    log = saved(("text", "tenant"), *((QUESTION, tenant) for tenant in ("a", "a", "", "")))
    with scope(tenant="mine", plan="pro"):
        assert replay(log).exact == 2


def test_a_model_hub_that_never_answers_leaves_exact_hits(tmp_path):
    script = f"""
import faulthandler; faulthandler.dump_traceback_later(60, exit=True)
from semcache_core import Request, SemanticCache
cache = SemanticCache(timeout=30)
print(*(cache.get_or_call(Request({QUESTION!r}), lambda: "Yes.").outcome for _ in "12"))
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert python("-c", script, HF_ENDPOINT=hub, HF_HUB_CACHE=str(tmp_path)) == "miss exact\n"
