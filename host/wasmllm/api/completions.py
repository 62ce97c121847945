"""`/v1/completions` and `/v1/chat/completions`, whole or streamed."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from wasmllm.api.caller import Caller, Events, Json
from wasmllm.api.parameters import ChatParameters, CompletionParameters
from wasmllm.inference import (
    Candidate,
    Chunk,
    GenerateRequest,
    Generation,
    Outcome,
    TokenLogprob,
    drain,
)

_LEAST_LOGPROB = -9999.0
"""What OpenAI says for a token that cannot occur; JSON has no infinity."""

Parameters = ChatParameters | CompletionParameters


def complete(caller: Caller) -> Json | Events:
    parameters = caller.parse(CompletionParameters)
    return _answer(caller, parameters, _TextShape(parameters))


def chat(caller: Caller) -> Json | Events:
    parameters = caller.parse(ChatParameters)
    return _answer(caller, parameters, _ChatShape(parameters))


class _TextShape:
    prefix, whole_name, piece_name = "cmpl", "text_completion", "text_completion"

    def __init__(self, parameters: CompletionParameters) -> None:
        self._has_logprobs = parameters.logprobs is not None
        self._offset = 0

    def whole(self, chunk: Chunk, outcome: Outcome) -> Json:
        return self.piece(chunk, is_first=True)

    def last(self, outcome: Outcome, is_first: bool) -> Json:
        return {"text": "", "logprobs": None}

    def piece(self, chunk: Chunk, is_first: bool) -> Json:
        if not self._has_logprobs:
            return {"text": chunk.text, "logprobs": None}
        entries, offsets = [_logprob(entry) for entry in chunk.logprobs], []
        self._offset = 0 if is_first else self._offset
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in reversed(entry["top_logprobs"])}
                for entry in entries
            ],
            "text_offset": offsets,
            # The lists cannot tell apart two tokens that are parts of characters; chat's form can.
            "content": entries,
        }
        return {"text": chunk.text, "logprobs": logprobs}


class _ChatShape:
    prefix, whole_name, piece_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, parameters: ChatParameters) -> None:
        self._has_logprobs = bool(parameters.logprobs)
        self._most_calls = 1 if parameters.parallel_tool_calls is False else None

    def whole(self, chunk: Chunk, outcome: Outcome) -> Json:
        message: Json = {"role": "assistant", "content": chunk.text, "refusal": None}
        if calls := self._calls(outcome):
            message |= {"content": chunk.text or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(chunk)}

    def last(self, outcome: Outcome, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        if calls := self._calls(outcome):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        return {"delta": delta, "logprobs": None}

    def piece(self, chunk: Chunk, is_first: bool) -> Json:
        role = {"role": "assistant"} if is_first else {}
        return {"delta": {**role, "content": chunk.text}, "logprobs": self._logprobs(chunk)}

    def _logprobs(self, chunk: Chunk) -> Json | None:
        entries = [_logprob(entry) for entry in chunk.logprobs]
        return {"content": entries, "refusal": None} if self._has_logprobs else None

    def _calls(self, outcome: Outcome) -> list[Json]:
        return [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in outcome.tool_calls[: self._most_calls]
        ]


_Shape = _TextShape | _ChatShape


def _answer(caller: Caller, parameters: Parameters, shape: _Shape) -> Json | Events:
    head = {
        "id": f"{shape.prefix}-{secrets.token_hex(12)}",
        "object": shape.piece_name if parameters.stream else shape.whole_name,
        "created": int(time.time()),
        "model": parameters.model,
    }
    if parameters.stream:
        return _stream(caller, parameters, shape, head)
    with _generations(caller, parameters) as generations:
        completions = [drain(generation, caller.deadline) for generation in generations]
    choices = [
        _choice(index, shape.whole(Chunk(c.text, c.tokens, c.logprobs), c.outcome), c.outcome)
        for index, c in enumerate(completions)
    ]
    return {**head, "choices": choices, "usage": _usage([c.outcome for c in completions])}


def _stream(caller: Caller, parameters: Parameters, shape: _Shape, head: Json) -> Events:
    """The choices are made together, and sent one after another."""
    head = {**head, "usage": None} if parameters.streams_usage else head
    outcomes = []
    with _generations(caller, parameters) as generations:
        for index, generation in enumerate(generations):
            is_first = True
            while (chunk := generation.read(caller.deadline)) is not None:
                # An empty piece is sent too: it tells the client that a tool call is being written.
                yield {**head, "choices": [_choice(index, shape.piece(chunk, is_first))]}
                is_first = False
            outcomes.append(outcome := generation.close())
            yield {**head, "choices": [_choice(index, shape.last(outcome, is_first), outcome)]}
    if parameters.streams_usage:
        yield {**head, "choices": [], "usage": _usage(outcomes)}


@contextmanager
def _generations(caller: Caller, parameters: Parameters) -> Iterator[list[Generation]]:
    model, options = caller.granted(parameters.model), parameters.options()
    requests = [
        GenerateRequest(
            model=model,
            tenant=caller.tenant.name,
            prompt=prompt,
            options=options if options.seed is None else replace(options, seed=options.seed + turn),
        )
        for prompt in parameters.prompts()
        for turn in range(parameters.n or 1)
    ]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(caller.backend.generate(each))) for each in requests]


def _choice(index: int, content: Json, outcome: Outcome | None = None) -> Json:
    reason = outcome and outcome.finish_reason.value.replace("-", "_")
    return {"index": index, **content, "finish_reason": reason}


def _usage(outcomes: Sequence[Outcome]) -> Json:
    prompt = sum(outcome.usage.prompt_tokens for outcome in outcomes)
    generated = sum(outcome.usage.generated_tokens for outcome in outcomes)
    total = prompt + generated
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total}


def _logprob(entry: TokenLogprob) -> Json:
    return {**_token(entry.token), "top_logprobs": [_token(other) for other in entry.alternatives]}


def _token(token: Candidate) -> Json:
    return {
        "id": token.id,
        "token": token.data.decode(errors="replace"),
        "bytes": list(token.data),
        "logprob": max(token.logprob, _LEAST_LOGPROB),
    }
