"""`/v1/completions` and `/v1/chat/completions`, whole or streamed."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from wasmllm.api.caller import Caller, Events, Json
from wasmllm.api.parameters import ChatParameters, CompletionParameters
from wasmllm.calls import Call, adrain
from wasmllm.inference import Chunk, Completion, GenerateRequest, Outcome
from wasmllm.wire.openai import CalledPiece, CallPiece, Choice, Delta, Logprobs, Token, TokenCounts

Parameters = ChatParameters | CompletionParameters


async def complete(caller: Caller) -> Json | Events:
    parameters = caller.parse(CompletionParameters)
    return await _answer(caller, parameters, _TextShape(parameters))


async def chat(caller: Caller) -> Json | Events:
    parameters = caller.parse(ChatParameters)
    return await _answer(caller, parameters, _ChatShape(parameters))


class _TextShape:
    prefix, whole_name, piece_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, parameters: CompletionParameters) -> None:
        self._has_logprobs = parameters.logprobs is not None
        self._offset = 0

    def whole(self, chunk: Chunk, outcome: Outcome) -> Choice:
        return self.piece(chunk, is_first=True)

    def last(self, outcome: Outcome, is_first: bool) -> Choice:
        return Choice(text="")

    def piece(self, chunk: Chunk, is_first: bool) -> Choice:
        if not self._has_logprobs:
            return Choice(text=chunk.text)
        entries, offsets = _tokens(chunk), []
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
        self._most_calls = 1 if parameters.parallel_tool_calls is False else None

    def whole(self, chunk: Chunk, outcome: Outcome) -> Choice:
        calls = self._calls(outcome, numbered=False)
        message = Delta("assistant", None if calls and not chunk.text else chunk.text, None, calls)
        return Choice(message=message, logprobs=self._logprobs(chunk))

    def last(self, outcome: Outcome, is_first: bool) -> Choice:
        delta = Delta("assistant", "") if is_first else Delta()
        delta.tool_calls = self._calls(outcome, numbered=True)
        return Choice(delta=delta)

    def piece(self, chunk: Chunk, is_first: bool) -> Choice:
        delta = Delta("assistant" if is_first else None, chunk.text)
        return Choice(delta=delta, logprobs=self._logprobs(chunk))

    def _logprobs(self, chunk: Chunk) -> Logprobs | None:
        return Logprobs(_tokens(chunk), refusal=None) if self._has_logprobs else None

    def _calls(self, outcome: Outcome, numbered: bool) -> list[CallPiece] | None:
        return [
            CallPiece(i if numbered else None, c.id, "function", CalledPiece(c.name, c.arguments))
            for i, c in enumerate(outcome.tool_calls[: self._most_calls])
        ] or None


_Shape = _TextShape | _ChatShape


async def _answer(caller: Caller, parameters: Parameters, shape: _Shape) -> Json | Events:
    head = {
        "id": f"{shape.prefix}-{secrets.token_hex(12)}",
        "object": shape.piece_name if parameters.stream else shape.whole_name,
        "created": int(time.time()),
        "model": parameters.model,
    }
    calls = await caller.submit(_requests(caller, parameters))
    if parameters.stream:
        return _stream(caller, calls, shape, head, parameters.streams_usage)
    completions = [await adrain(call, caller.deadline) for call in calls]
    choices = await caller.off_the_loop(lambda: _whole(shape, completions))
    return {**head, "choices": choices, "usage": _usage(calls)}


def _whole(shape: _Shape, completions: Sequence[Completion]) -> list[Choice]:
    return [
        _placed(shape.whole(Chunk(c.text, c.tokens, c.logprobs), c.outcome), index, c.outcome)
        for index, c in enumerate(completions)
    ]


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
            # An empty piece is sent too: it tells the client that a tool call is being written.
            yield {**head, "choices": [_placed(choice, index)]}
            is_first = False
        outcome = call.close()
        yield {**head, "choices": [_placed(shape.last(outcome, is_first), index, outcome)]}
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
    return TokenCounts(prompt, generated, prompt + generated)


def _tokens(chunk: Chunk) -> list[Token]:
    return [Token.of(entry.token, [*map(Token.of, entry.alternatives)]) for entry in chunk.logprobs]
