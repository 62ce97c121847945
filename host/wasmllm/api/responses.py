"""`/v1/responses`, whole or streamed. Nothing is stored."""

import itertools
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from wasmllm.api.caller import Caller, Events, Json, Stream
from wasmllm.api.errors import ApiError
from wasmllm.api.response_parameters import THOUGHT_PREFIX, ResponseParameters
from wasmllm.calls import Call
from wasmllm.inference import Chunk, FinishReason, GenerateRequest, Outcome, ToolCallPiece, Usage
from wasmllm.wire.openai import Token


async def respond(caller: Caller) -> Json | Stream:
    asked = await caller.parse(ResponseParameters)
    [call] = await caller.submit(_requests(caller, asked))
    response = _Response(asked)
    events = _events(caller, call, response)
    if asked.stream:
        return Stream(events, b"", response.fail)
    async for _ in events:
        pass
    return response.body()


def _requests(caller: Caller, asked: ResponseParameters) -> Iterator[GenerateRequest]:
    model, tenant, options = caller.granted(asked.model), caller.tenant.name, asked.options()
    yield GenerateRequest(model=model, tenant=tenant, prompt=asked.chat(), options=options)


async def _events(caller: Caller, call: Call[Outcome], response: "_Response") -> Events:
    chunk = await call.aread(caller.deadline)  # First, so that a refusal gets its own status.
    for event in response.begin():
        yield event
    while chunk is not None:
        add = partial(list[Json], response.add(chunk))
        for event in await caller.off_the_loop(add) if len(chunk.logprobs) > 8 else add():
            yield event
        chunk = await call.aread(caller.deadline)
    for event in response.end(call.close()):
        yield event


@dataclass(frozen=True)
class _Form:
    """The names under which one kind of text is told."""

    item: str
    id_prefix: str
    parts: str
    part: str
    part_events: str
    text_events: str


_MESSAGE = _Form("message", "msg", "content", "output_text", "content_part", "output_text")
_THOUGHT = _Form(
    "reasoning", THOUGHT_PREFIX, "content", "reasoning_text", "content_part", "reasoning_text"
)
_SUMMARY = _Form(
    "reasoning",
    THOUGHT_PREFIX,
    "summary",
    "summary_text",
    "reasoning_summary_part",
    "reasoning_summary_text",
)


@dataclass
class _Item:
    id: str
    index: int
    status: str = field(default="in_progress", kw_only=True)
    pieces: list[str] = field(default_factory=list, kw_only=True)

    def event(self, name: str, /, **fields: object) -> Json:
        return {"type": name, "item_id": self.id, "output_index": self.index, **fields}


@dataclass
class _Text(_Item):
    form: _Form
    logprobs: list[Token] = field(default_factory=list)

    def begin(self) -> Iterator[Json]:
        yield self._event(f"{self.form.part_events}.added", part=self._part())

    def add(self, text: str, logprobs: list[Token]) -> Json:
        self.pieces.append(text)
        self.logprobs += logprobs
        return self._event(f"{self.form.text_events}.delta", delta=text, **self._scored(logprobs))

    def end(self) -> Iterator[Json]:
        part, scores = self._part(), self._scored(self.logprobs)
        yield self._event(f"{self.form.text_events}.done", text=part["text"], **scores)
        yield self._event(f"{self.form.part_events}.done", part=part)

    def body(self) -> Json:
        own: Json = {"role": "assistant"} if self.form is _MESSAGE else {"summary": []}
        parts = {self.form.parts: [] if self.status == "in_progress" else [self._part()]}
        return {"id": self.id, "type": self.form.item, "status": self.status, **own, **parts}

    def _part(self) -> Json:
        part = {"type": self.form.part, "text": "".join(self.pieces), **self._scored(self.logprobs)}
        return part | {"annotations": []} if self.form is _MESSAGE else part

    def _scored(self, logprobs: list[Token]) -> Json:
        return {"logprobs": [*logprobs]} if self.form is _MESSAGE else {}

    def _event(self, name: str, **fields: object) -> Json:
        return self.event(name, **{f"{self.form.parts}_index": 0}, **fields)


@dataclass
class _Call(_Item):
    call_id: str
    name: str

    def add(self, arguments: str) -> Json:
        self.pieces.append(arguments)
        return self.event("function_call_arguments.delta", delta=arguments)

    def end(self) -> Iterator[Json]:
        arguments = "".join(self.pieces)
        yield self.event("function_call_arguments.done", name=self.name, arguments=arguments)

    def body(self) -> Json:
        call = {"call_id": self.call_id, "name": self.name, "arguments": "".join(self.pieces)}
        return {"id": self.id, "type": "function_call", "status": self.status, **call}


class _Response:
    """Grows by chunks, and tells each change as events."""

    def __init__(self, asked: ResponseParameters) -> None:
        self._state: Json = {
            "id": _identifier("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **asked.echo(),
        }
        self._thought = _SUMMARY if asked.wants_summary else _THOUGHT
        self._items: list[_Text | _Call] = []
        self._text: _Text | None = None
        self._calls: dict[int, _Call] = {}
        """These stay open to the end, since a remote server may write several at once."""
        self._unspoken: list[Token] = []
        self._numbers = itertools.count()

    def body(self) -> Json:
        return self._state | {"output": [item.body() for item in self._items]}

    def begin(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._numbered({"type": name, "response": self.body()})

    def add(self, chunk: Chunk) -> Iterator[Json]:
        return map(self._numbered, self._add(chunk))

    def end(self, outcome: Outcome) -> Iterator[Json]:
        return map(self._numbered, self._end(outcome))

    def fail(self, error: ApiError) -> Iterator[Json]:
        """Some clients stop at the first of these, and some know only the second."""
        told = {"code": error.code, "message": error.message, "param": error.parameter}
        yield {"type": "error", "sequence_number": next(self._numbers), **told, **error.body}
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._state |= {"status": "failed", "error": {"code": code, "message": error.message}}
        yield self._numbered({"type": "failed", "response": self.body()})

    def _add(self, chunk: Chunk) -> Iterator[Json]:
        self._unspoken += Token.all_of(chunk.logprobs)
        for form, text in ((self._thought, chunk.thought), (_MESSAGE, chunk.text)):
            if text:
                yield from self._write(form, text)
        for piece in chunk.calls:
            yield from self._call(piece)

    def _write(self, form: _Form, text: str) -> Iterator[Json]:
        if self._text is None or self._text.form is not form:
            yield from self._end_text("completed")
            self._text = _Text(_identifier(form.id_prefix), len(self._items), form)
            yield self._open(self._text)
            yield from self._text.begin()
        yield self._text.add(text, self._take_logprobs(form))

    def _take_logprobs(self, form: _Form) -> list[Token]:
        """Text may lag its tokens, and only a message has a place for these."""
        if form is not _MESSAGE:
            return []
        logprobs, self._unspoken = self._unspoken, []
        return logprobs

    def _call(self, piece: ToolCallPiece) -> Iterator[Json]:
        if piece.name:
            yield from self._end_text("completed")
            call = _Call(_identifier("fc"), len(self._items), piece.id, piece.name)
            yield self._open(self._calls.setdefault(piece.index, call))
        if piece.arguments:
            yield self._calls[piece.index].add(piece.arguments)

    def _end(self, outcome: Outcome) -> Iterator[Json]:
        was_cut = outcome.finish_reason is FinishReason.LENGTH
        status = "incomplete" if was_cut else "completed"
        is_thought_alone = all(isinstance(i, _Text) and i.form is not _MESSAGE for i in self._items)
        if is_thought_alone and not was_cut:
            yield from self._write(_MESSAGE, "")
        yield from self._end_text(status)
        finished = {call.id for call in outcome.tool_calls}
        for call in self._calls.values():
            yield from self._close(call, "completed" if call.call_id in finished else "incomplete")
        self._state |= {"status": status, "usage": _usage(outcome.usage)}
        if was_cut:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": status, "response": self.body()}

    def _end_text(self, status: str) -> Iterator[Json]:
        text, self._text = self._text, None
        if text is not None:
            text.logprobs += self._take_logprobs(text.form)
            yield from self._close(text, status)

    def _open(self, item: _Text | _Call) -> Json:
        self._items.append(item)
        return {"type": "output_item.added", "output_index": item.index, "item": item.body()}

    def _close(self, item: _Text | _Call, status: str) -> Iterator[Json]:
        item.status = status
        yield from item.end()
        yield {"type": "output_item.done", "output_index": item.index, "item": item.body()}

    def _numbered(self, event: Json) -> Json:
        return event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total,
    }


def _identifier(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
