"""Turns LlamaIndex's responses and streams into plain data, and that into fresh responses."""

import copy
import dataclasses
import inspect
import json
import re
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from llama_index.core.base.llms.types import (
    ChatResponse,
    CompletionResponse,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.llms import LLM
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from llamaindex_semcache.identity import made_by
from semcache_core import Reply, Request
from semcache_core.adapters import (
    Reported,
    reported_finish,
    usage_in,
    with_new_call_ids,
    without_spend,
)

Response = ChatResponse | CompletionResponse
_BYTES = "semcache:bytes"
# A provider repeats these from the request, or they describe one call's HTTP.
_NOT_OF_THE_ANSWER = frozenset(
    """user safety_identifier prompt_cache_key metadata instructions context ResponseMetadata
    sdk_http_response""".split()
)
# The fields in which a stream's events carry one piece of the text.
_PIECES = frozenset("choices candidates delta message content text contentBlockDelta".split())
_CITING = re.compile("citation|annotation")
_FINISH = "semcache_finish"


class Raw(dict[str, Any]):
    """Stands for the provider's response, which is read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a cached response has no raw.{name}")
        return self[name]

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return dict(self)


def to_reply(response: Response, request: Request) -> tuple[Reply, list[Reported]]:
    data = {k: _plain(v) for k, v in response if k not in ("message", "raw", "delta")}
    data["additional_kwargs"] = lasting(data["additional_kwargs"])
    data["kind"] = type(response).__name__
    text, texts, called = data.get("text", ""), None, []
    if isinstance(response, ChatResponse):
        message, text = response.message, response.message.content or ""
        calls = [block for block in message.blocks if isinstance(block, ToolCallBlock)]
        extra = lasting(message.additional_kwargs)
        if (extra.get("tool_calls") or extra.get("function_call")) and not calls:
            raise ValueError("tool calls in a provider's own types cannot be restored")
        data["message"] = _plain(
            {"role": message.role, "blocks": message.blocks, "additional_kwargs": extra}
        )
        texts = [text + "".join(json.dumps(call.tool_kwargs) for call in calls)]
        carrier = _fields(request.output_schema).get("title")
        called = [call.tool_name for call in calls if call.tool_name != carrier]
    raw = _fields(response.raw)
    kept = {key: value for key, value in raw.items() if key not in {*_NOT_OF_THE_ANSWER, _FINISH}}
    data["raw"] = without_spend(_plain(kept, lossy=True))
    # Some LLMs copy the prompt there, which is one asker's wording.
    if asked := request.question.strip():
        _blank(data["raw"], lambda part: asked in part and " " in part and part != text)
    places = [raw, _fields(raw.get("metadata"))]  # the second is in Bedrock's streams
    counts = (place.get(key) for place in places for key in ("usage", "usage_metadata"))
    usage = next(filter(None, map(usage_in, counts)), None)
    reply = Reply(data, texts=texts or [text], tool_calls=called, usage=usage)
    return reply, [raw[_FINISH] if _FINISH in raw else _finish(response)]


def restore(stored: Any, *, chat: bool) -> Response:
    if isinstance(stored, str):  # published text
        stored = {"text": stored, "message": {"role": "assistant", "content": stored}}
    blocks = stored.get("message", {}).get("blocks", ())
    # Vertex AI has no ids, and pairs a call with its result by the tool's name.
    ids = [b.get("tool_call_id") for b in blocks if b.get("tool_call_id") != b.get("tool_name")]
    data = _decoded(with_new_call_ids(stored, ids), dict)
    base: type[Response] = ChatResponse if chat else CompletionResponse
    kind = next((k for k in base.__subclasses__() if k.__name__ == data.get("kind")), base)
    response = kind.model_validate(data)
    raw = {"choices": [{"finish_reason": "stop"}], **data.get("raw", {})}
    no_usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    response.raw = _decoded(raw | {"usage": no_usage | _fields(raw.get("usage"))}, Raw)
    return response


def drop_reasoning(hit: Response, quotes: Callable[[str], bool]) -> None:
    text = hit.text if isinstance(hit, CompletionResponse) else hit.message.content or ""
    _blank(hit.raw, lambda part: " " in part and part not in text and quotes(part))
    blocks = hit.message.blocks if isinstance(hit, ChatResponse) else []
    for block in list(blocks):
        if isinstance(block, ThinkingBlock) and quotes(block.content or ""):
            if not block.additional_information.get("signature"):
                block.content = ""  # not removed: Gemini pairs blocks and signatures by place
            elif not any(isinstance(other, ToolCallBlock) for other in blocks):
                blocks.remove(block)  # with a tool's result, the provider wants it back unchanged


def replay(whole: Response) -> Iterator[Response]:
    if isinstance(whole, CompletionResponse):
        yield whole.model_copy(update={"delta": whole.text})
        return
    if thoughts := [b for b in whole.message.blocks if isinstance(b, ThinkingBlock) and b.content]:
        extra = {"thinking_delta": "".join(block.content or "" for block in thoughts)}
        message = whole.message.model_copy(update={"blocks": thoughts, "additional_kwargs": extra})
        extra = whole.additional_kwargs | extra
        yield whole.model_copy(update={"message": message, "delta": "", "additional_kwargs": extra})
    yield whole.model_copy(update={"delta": whole.message.content or ""})


class Stream:
    """What a stream adds up to. Each chunk holds all the text so far, so only the last is kept."""

    def __init__(self, mark: Callable[[Response], None]) -> None:
        self._mark = mark
        self._last: Response | None = None
        self._deltas: list[str] = []
        self._raw: dict[str, Any] = {}
        self._finish: Reported = None

    def add(self, chunk: Response) -> None:
        self._mark(chunk)
        self._last = chunk
        self._deltas.append(chunk.delta or "")
        self._note(_finish(chunk))
        raw = _fields(chunk.raw)
        if _cites(raw.get("choices")):
            self._note("other")  # a hit could not put them back among the pieces
        raw |= _fields(raw.pop("response", None))  # a Responses event holds the whole response
        self._raw |= {key: value for key, value in raw.items() if value and key not in _PIECES}

    def whole(self, _: object) -> Response:
        assert self._last
        last, text = self._last.model_copy(), "".join(self._deltas)
        # The reader goes by the deltas, even if the chunks say otherwise.
        if text and isinstance(last, CompletionResponse):
            last.text = text
        elif text and isinstance(last, ChatResponse) and text != last.message.content:
            blocks = [
                *(b for b in last.message.blocks if b.block_type != "text"),
                TextBlock(text=text),
            ]
            last.message = last.message.model_copy(update={"blocks": blocks})
        last.raw = self._raw | {_FINISH: self._finish}
        return last

    def overhearing(self, llm: LLM) -> LLM:
        """Two integrations swallow the event that says a stream was filtered or truncated."""
        other: Any = copy.copy(llm)
        if made_by(llm, "bedrock_converse"):
            self._note("unstated")
            other._client = _Overheard(other._client, self._hear)
        elif made_by(llm, "openai") and hasattr(llm, "_get_client"):
            vars(other).update(
                _get_client=lambda: _Overheard(llm._get_client(), self._hear),
                _get_aclient=lambda: _Overheard(llm._get_aclient(), self._hear),  # type: ignore[attr-defined]
            )
        else:
            return llm
        return other  # type: ignore[no-any-return]

    def _hear(self, event: Any) -> Any:
        self._note(reported_finish([event, _fields(event).get("messageStop")]))
        return event

    def _note(self, finish: Reported) -> None:
        """A bad end stands, whatever follows. A response in progress reads as "cut"."""
        order = [None, "unstated", "cut", "complete"]
        ranks = [order.index(f) if f in order else len(order) for f in (finish, self._finish)]
        if ranks[0] > ranks[1]:
            self._finish = finish


class _Overheard:
    """Stands for a provider's client, and shows `hear` each event of the streams that it opens."""

    def __init__(self, target: Any, hear: Callable[[Any], Any]) -> None:
        self._target, self._hear = target, hear

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if name in ("create", "converse_stream"):
            return lambda *args, **kwargs: self._opened(value(*args, **kwargs))
        return _Overheard(value, self._hear) if name in ("chat", "completions") else value

    async def _awaited(self, opening: Any) -> AsyncIterator[Any]:
        return (self._hear(event) async for event in await opening)

    def _opened(self, stream: Any) -> Any:
        if inspect.isawaitable(stream):
            return self._awaited(stream)
        if isinstance(stream, Mapping):
            return {**stream, "stream": self._opened(stream["stream"])}
        return map(self._hear, stream)


def _finish(response: Response) -> Reported:
    message = response.message.additional_kwargs if isinstance(response, ChatResponse) else None
    return reported_finish([response.raw, response.additional_kwargs, message])


def lasting(extra: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in without_spend(extra).items() if key != "thinking_delta"}


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    return dict(getattr(value, "__dict__", ()))


def _cites(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_cites, value))
    fields = dict(value) if isinstance(value, Mapping | BaseModel) else {}
    return any(item and (_CITING.search(key) or _cites(item)) for key, item in fields.items())


def _plain(value: Any, *, lossy: bool = False) -> Any:
    """As JSON data. What has no such form raises or, if `lossy`, becomes None."""
    if isinstance(value, Mapping | BaseModel | SimpleNamespace) or dataclasses.is_dataclass(value):
        return {str(key): _plain(item, lossy=lossy) for key, item in _fields(value).items()}
    if isinstance(value, list | tuple):
        return [_plain(item, lossy=lossy) for item in value]
    if isinstance(value, bytes):  # such as a thought's signature
        return {_BYTES: b64encode(value).decode()}
    return to_jsonable_python(value, fallback=(lambda _: None) if lossy else None)


def _decoded(value: Any, mapping: type[dict[str, Any]]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, mapping) for item in value]
    if not isinstance(value, dict):
        return value
    if _BYTES in value:
        return b64decode(value[_BYTES])
    return mapping({key: _decoded(item, mapping) for key, item in value.items()})


def _blank(data: Any, unwanted: Callable[[str], bool]) -> None:
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(item, dict | list):
            _blank(item, unwanted)
        elif isinstance(item, str) and key != "arguments" and unwanted(item):
            data[key] = ""
