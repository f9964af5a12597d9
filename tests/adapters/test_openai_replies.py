"""What `wrap` stores of a reply, and how it gives it back."""

import gzip
import json

import httpx2
import openai
import pytest
from pydantic import BaseModel, ValidationError, field_validator

from semcache_core.openai import wrap
from tests.adapters import doors
from tests.helpers import PARAPHRASE, QUESTION

ASKED = {"model": "m", "messages": [{"role": "user", "content": QUESTION}]}


def chunk(finish=None, top=None, **delta):
    choice = {"index": 0, "finish_reason": finish, **({"delta": delta} if delta else {})}
    return {"id": "c", "object": "chat.completion.chunk", "choices": [choice], **(top or {})}


def serving(cache, *chunks, size=1 << 20, ending="\n\n"):
    """A client whose server sends these chunks, compressed and `size` bytes at a time."""
    sent = gzip.compress(
        "".join(f"data: {data}{ending}" for data in [*map(json.dumps, chunks), "[DONE]"]).encode(),
        0,
    )
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}

    def respond(request):
        pieces = (sent[start : start + size] for start in range(0, len(sent), size))
        return httpx2.Response(200, headers=headers, content=pieces)

    http = httpx2.Client(transport=httpx2.MockTransport(respond))
    return wrap(openai.OpenAI(base_url="http://llm.test", api_key="none", http_client=http), cache)


@pytest.mark.parametrize("ending", ["\n\n", "\r\n\r\n"])
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_streamed_hit_has_the_reasoning_then_the_content(cache, size, ending):
    client = serving(
        cache,
        *(chunk(role="assistant", reasoning_content=text) for text in ("Let me ", "think.")),
        *(chunk(role="assistant", content=t, annotations=[{"type": t}]) for t in ("In ", "Café.")),
        chunk("stop", {"citations": ["manual"]}),
        size=size,
        ending=ending,
    )
    miss, hit = (list(client.chat.completions.create(**ASKED, stream=True)) for _ in range(2))
    assert [len(miss), miss[0].semcache["outcome"], hit[-1].citations] == [5, "miss", ["manual"]]
    assert [c.choices[0].delta.to_dict() for c in hit] == [
        {"role": "assistant"},
        {"reasoning_content": "Let me think."},
        {"content": "In Café.", "annotations": [{"type": "In "}, {"type": "Café."}]},
        {},
    ]


def test_a_streamed_response_has_its_reasoning_summary_first(cache):
    text = {"type": "output_text", "text": "In settings.", "annotations": []}
    output = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "id": "m", "role": "assistant", "content": [text]},
    ]
    response = {"id": "r", "status": "completed", "output": output}
    client = serving(cache, {"type": "response.completed", "response": response})
    [miss] = client.responses.create(model="m", input=QUESTION, stream=True)
    with client.responses.stream(model="m", input=QUESTION) as stream:
        deltas = [(event.type, event.delta) for event in stream if hasattr(event, "delta")]
        assert (
            stream.get_final_response().semcache["entry_id"] == miss.response.semcache["entry_id"]
        )
    assert deltas == [
        ("response.reasoning_summary_text.delta", "Hm."),
        ("response.output_text.delta", "In settings."),
    ]


@pytest.mark.parametrize(
    ("late", "entries"),
    [(chunk("content_filter"), 0), (chunk("error"), 0), (chunk(), 1), (chunk("stop"), 1)],
)
def test_a_filter_may_object_after_the_model_has_stopped(cache, late, entries):
    client = serving(cache, {"choices": []}, chunk(content="In settings."), chunk("stop"), late)
    assert len(list(client.chat.completions.create(**ASKED, stream=True))) == 4
    assert cache.stats().entries == entries


@pytest.mark.parametrize(("read", "entries"), [(1, 0), (2, 1)])
def test_a_reader_may_leave_at_the_finish_reason_but_not_before(cache, read, entries):
    client = serving(cache, chunk(content="In settings."), chunk("stop"))
    with client.chat.completions.create(**ASKED, stream=True) as stream:
        for _ in range(read):
            next(stream)
    assert cache.stats().entries == entries


class Steps(BaseModel):
    menu: list[str]

    @field_validator("menu")
    @classmethod
    def is_not_empty(cls, menu):
        assert menu
        return menu


@pytest.mark.parametrize("a", ["", "a"])
async def test_a_retry_asks_the_model_after_a_validator_refused_the_answer(cache, api, a):
    api.respond = lambda body: json.dumps({"menu": ["A"] * (len(api.requests) > 1)})
    client = doors.client(cache, api, a).with_options(timeout=30)

    async def parse():
        reply = client.responses.parse(model="m", input=QUESTION, text_format=Steps)
        return (await reply if a else reply).output_parsed.menu

    with pytest.raises(ValidationError):
        await parse()
    assert [await parse(), await parse(), len(api.requests)] == [["A"], ["A"], 2]


def test_every_reply_says_what_happened(cache, api):
    create = doors.client(cache, api, "").responses.with_raw_response.create
    raws = [create(model="m", input=q) for q in (QUESTION, PARAPHRASE, "What is my balance?")]
    miss, hit, bypass = (raw.parse().semcache for raw in raws)
    assert [raw.headers["x-semcache"] for raw in raws] == ["miss", "semantic", "bypass"]
    assert miss["entry_id"] == hit["entry_id"] and miss["stored"] and bypass["reason"]
    assert QUESTION not in raws[1].text


@pytest.mark.parametrize("thought", [f"They ask: {QUESTION}", "Let me think."])
def test_reasoning_that_quotes_the_first_asker_reaches_no_other(cache, thought):
    client = serving(cache, chunk(reasoning=thought), chunk("stop", content="In settings."))
    list(client.chat.completions.create(**ASKED, stream=True))
    same, other = (
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": q}])
        for q in (QUESTION, PARAPHRASE)
    )
    assert same.choices[0].message.reasoning == thought
    assert other.choices[0].message.reasoning == ("" if QUESTION in thought else thought)
