"""How each endpoint of the stand-in spells an answer."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

Json = dict[str, Any]


@dataclass
class Answer:
    text: str | None
    finish: str | None = "stop"  # None: the server gives no reason, or cuts its stream
    tool_calls: list[tuple[str, Json]] = field(default_factory=list)
    refusal: str | None = None
    status: int = 200
    cached_tokens: int = 0
    reasoning: str | None = None
    midway: Callable[[], object] | None = None  # called when a stream has sent some text

    def pieces(self) -> list[str]:
        text = self.text or ""
        return [text[start : start + 3] for start in range(0, len(text), 3)]


def render(path: str, body: Json, answer: Answer) -> Json | Iterator[str]:
    """A JSON body, or the events of a stream."""
    if path.endswith("/embeddings"):
        letters = "".join(body["input"]).lower()
        return {"data": [{"embedding": [float(letters.count(chr(c))) for c in range(97, 123)]}]}
    if path.endswith("/messages"):
        return _anthropic_message(body, answer)
    if path.endswith("/responses"):
        return _response_events(body, answer) if body.get("stream") else _response(body, answer)
    return _chunks(body, answer) if body.get("stream") else _completion(body, answer)


def _head(body: Json, answer: Answer) -> Json:
    usage: Json = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
    usage["prompt_tokens_details"] = {"cached_tokens": answer.cached_tokens}
    return {"id": f"chatcmpl-{uuid4().hex}", "created": 0, "model": body["model"], "usage": usage}


def _completion(body: Json, answer: Answer) -> Json:
    choice: Json = {"finish_reason": answer.finish}
    if "prompt" in body:
        count = len(body["prompt"]) if isinstance(body["prompt"], list) else 1
        choice |= {"text": answer.text}
    else:
        count = body.get("n", 1)
        message: Json = {"role": "assistant", "content": answer.text, "refusal": answer.refusal}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        choice |= {
            "message": message | ({"tool_calls": _calls(answer)} if answer.tool_calls else {})
        }
    choices = [choice | {"index": index} for index in range(count)]
    return _head(body, answer) | {"object": "chat.completion", "choices": choices}


def _chunks(body: Json, answer: Answer) -> Iterator[str]:
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": answer.reasoning}] if answer.reasoning else []
    deltas += [{"content": piece} for piece in answer.pieces()]
    for index, call in enumerate(_calls(answer)):
        arguments = call["function"]["arguments"]
        opening = call | {
            "index": index,
            "function": call["function"] | {"arguments": arguments[:3]},
        }
        rest = {"index": index, "function": {"arguments": arguments[3:]}}
        deltas += [{"tool_calls": [opening]}, {"tool_calls": [rest]}]
    head = _head(body, answer) | {"object": "chat.completion.chunk"}
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    if answer.finish:
        choices.append({"index": 0, "delta": {}, "finish_reason": answer.finish})
    for choice in choices:
        yield f"data: {json.dumps(head | {'choices': [choice], 'usage': None})}\n\n"
    if answer.finish and body.get("stream_options", {}).get("include_usage"):
        yield f"data: {json.dumps(head | {'choices': []})}\n\n"
    if answer.finish:
        yield "data: [DONE]\n\n"


def _calls(answer: Answer) -> list[Json]:
    functions = [{"name": name, "arguments": json.dumps(args)} for name, args in answer.tool_calls]
    return [{"id": f"call_{uuid4().hex}", "type": "function", "function": f} for f in functions]


def _response(body: Json, answer: Answer) -> Json:
    part: Json = {"type": "output_text", "text": answer.text, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    calls = [
        {"type": "function_call", "id": "fc_1", "call_id": c["id"], **c["function"]}
        for c in _calls(answer)
    ]
    summary = [{"type": "summary_text", "text": answer.reasoning}]
    thoughts = [{"type": "reasoning", "id": f"rs_{uuid4().hex}", "summary": summary}]
    usage: Json = {"input_tokens": 20, "output_tokens": 10, "total_tokens": 30}
    usage["input_tokens_details"] = {"cached_tokens": answer.cached_tokens}
    return {
        **{key: body.get(key) for key in ("model", "instructions", "user")},
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": 0,
        "status": "incomplete" if answer.finish == "length" else "completed",
        "output": thoughts * bool(answer.reasoning) + (calls or [{**message, "content": [part]}]),
        "usage": usage | {"output_tokens_details": {"reasoning_tokens": 0}},
    }


def _response_events(body: Json, answer: Answer) -> Iterator[str]:
    response = _response(body, answer)
    item = response["output"][-1]
    place = {"output_index": 0, "content_index": 0, "item_id": item["id"]}
    events: list[tuple[str, Json]] = [
        ("created", {"response": response | {"status": "in_progress", "output": []}})
    ]
    if item["type"] == "message":
        events.append(("output_item.added", place | {"item": item | {"content": []}}))
        events.append(("content_part.added", place | {"part": item["content"][0] | {"text": ""}}))
        events += [
            ("output_text.delta", place | {"delta": p, "logprobs": []}) for p in answer.pieces()
        ]
    if answer.finish:
        events.append((response["status"], {"response": response}))
    for number, (kind, data) in enumerate(events):
        event = {"type": f"response.{kind}", "sequence_number": number, **data}
        yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"


def _anthropic_message(body: Json, answer: Answer) -> Json:
    return {
        "id": f"msg_{uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [{"type": "text", "text": answer.text}],
        "stop_reason": "max_tokens" if answer.finish == "length" else "end_turn",
        "usage": {
            "input_tokens": 20,
            "output_tokens": 10,
            "cache_read_input_tokens": answer.cached_tokens,
        },
    }
