"""`/v1/completions` and `/v1/chat/completions`, whole or streamed."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from msgspec import UNSET

from wasmllm.api.caller import Caller, Events, Json, Stream
from wasmllm.api.parameters import ChatParameters, CompletionParameters
from wasmllm.calls import Call, adrain
from wasmllm.inference import (
    Chunk,
    Completion,
    GenerateRequest,
    Outcome,
    TokenLogprob,
    ToolCallPiece,
)
from wasmllm.wire.openai import (
    CalledPiece,
    CallPiece,
    Choice,
    Delta,
    Logprobs,
    Token,
    TokenCounts,
    TokenDetails,
)

Parameters = ChatParameters | CompletionParameters


async def complete(caller: Caller) -> Json | Stream:
    parameters = await caller.parse(CompletionParameters)
    return await _answer(caller, parameters, _TextShape(parameters))


async def chat(caller: Caller) -> Json | Stream:
    parameters = await caller.parse(ChatParameters)
    return await _answer(caller, parameters, _ChatShape(parameters))


class _TextShape:
    prefix, whole_name, piece_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, parameters: CompletionParameters) -> None:
        self._has_logprobs = parameters.logprobs is not None
        self._offset = 0

    def whole(self, completion: Completion) -> Choice:
        return self.piece(Chunk(completion.text, logprobs=completion.logprobs), is_first=True)

    def last(self, is_first: bool) -> Choice:
        return Choice(text="")

    def piece(self, chunk: Chunk, is_first: bool) -> Choice:
        if not self._has_logprobs:
            return Choice(text=chunk.text)
        entries, offsets = Token.all_of(chunk.logprobs), []
        self._offset = 0 if is_first else self._offset
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry.token)
        logprobs = Logprobs(
            # The lists cannot tell apart two tokens that are parts of characters; chat's form can.
            content=entries,
            tokens=[entry.token for entry in entries],
            token_logprobs=[entry.logprob for entry in entries],
            top_logprobs=[
                {other.token: other.logprob or 0.0 for other in reversed(entry.top_logprobs or [])}
                for entry in entries
            ],
            text_offset=offsets,
        )
        return Choice(text=chunk.text, logprobs=logprobs)


class _ChatShape:
    prefix, whole_name, piece_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, parameters: ChatParameters) -> None:
        self._has_logprobs = bool(parameters.logprobs)

    def whole(self, completion: Completion) -> Choice:
        calls = [
            CallPiece(None, call.id, "function", CalledPiece(call.name, call.arguments))
            for call in completion.outcome.tool_calls
        ]
        text = None if calls and not completion.text else completion.text
        message = Delta("assistant", text, None, calls or None, completion.thought or None)
        return Choice(message=message, logprobs=self._logprobs(completion.logprobs))

    def last(self, is_first: bool) -> Choice:
        return Choice(delta=Delta("assistant", "") if is_first else Delta())

    def piece(self, chunk: Chunk, is_first: bool) -> Choice:
        delta = Delta(
            role="assistant" if is_first else None,
            content=UNSET if not chunk.text and (chunk.thought or chunk.calls) else chunk.text,
            tool_calls=[*map(_call_piece, chunk.calls)] or None,
            reasoning_content=chunk.thought or None,
        )
        return Choice(delta=delta, logprobs=self._logprobs(chunk.logprobs))

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Logprobs | None:
        return Logprobs(Token.all_of(entries), refusal=None) if self._has_logprobs else None


_Shape = _TextShape | _ChatShape


async def _answer(caller: Caller, parameters: Parameters, shape: _Shape) -> Json | Stream:
    head = {
        "id": f"{shape.prefix}-{secrets.token_hex(12)}",
        "object": shape.piece_name if parameters.stream else shape.whole_name,
        "created": int(time.time()),
        "model": parameters.model,
    }
    calls = await caller.submit(_requests(caller, parameters))
    if parameters.stream:
        return Stream(_stream(caller, calls, shape, head, parameters.streams_usage))
    completions = [await adrain(call, caller.deadline) for call in calls]
    choices = await caller.off_the_loop(lambda: _whole(shape, completions))
    return {**head, "choices": choices, "usage": _usage(calls)}


def _whole(shape: _Shape, completions: Sequence[Completion]) -> list[Choice]:
    return [_placed(shape.whole(c), index, c.outcome) for index, c in enumerate(completions)]


async def _stream(
    caller: Caller, calls: Sequence[Call[Outcome]], shape: _Shape, head: Json, with_usage: bool
) -> Events:
    """The choices are made together, and sent one after another."""
    head = {**head, "usage": None} if with_usage else head
    for index, call in enumerate(calls):
        is_first = True
        while (chunk := await call.aread(caller.deadline)) is not None:
            piece = partial(shape.piece, chunk, is_first)
            # A later choice has had time to pile up.
            choice = await caller.off_the_loop(piece) if len(chunk.logprobs) > 8 else piece()
            yield {**head, "choices": [_placed(choice, index)]}
            is_first = False
        outcome = call.close()
        yield {**head, "choices": [_placed(shape.last(is_first), index, outcome)]}
    if with_usage:
        yield {**head, "choices": [], "usage": _usage(calls)}


def _requests(caller: Caller, parameters: Parameters) -> Iterator[GenerateRequest]:
    model, tenant, options = caller.granted(parameters.model), caller.tenant, parameters.options()
    for prompt in parameters.prompts():
        for turn in range(parameters.n or 1):
            seeded = options if options.seed is None else replace(options, seed=options.seed + turn)
            yield GenerateRequest(model=model, tenant=tenant.name, prompt=prompt, options=seeded)


def _placed(choice: Choice, index: int, outcome: Outcome | None = None) -> Choice:
    choice.index = index
    choice.finish_reason = outcome.finish_reason.value.replace("-", "_") if outcome else None
    return choice


def _usage(calls: Sequence[Call[Outcome]]) -> TokenCounts:
    prompt = sum(call.usage.prompt_tokens for call in calls)
    generated = sum(call.usage.generated_tokens for call in calls)
    reasoning = sum(call.usage.reasoning_tokens for call in calls)
    return TokenCounts(prompt, generated, prompt + generated, TokenDetails(reasoning))


def _call_piece(piece: ToolCallPiece) -> CallPiece:
    function = CalledPiece(piece.name or None, piece.arguments)
    return CallPiece(piece.index, piece.id or None, "function" if piece.id else None, function)
