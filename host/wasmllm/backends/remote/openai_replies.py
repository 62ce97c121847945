"""Replies in OpenAI's API. Fields that we have no use for are skipped."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio
from msgspec import Struct

from wasmllm.backends.checks import BYTES_PER_TOKEN
from wasmllm.backends.relay import Report
from wasmllm.backends.remote.replies import Fault, Reply, decode, matrix, reported
from wasmllm.errors import ErrorKind
from wasmllm.inference import (
    Candidate,
    Chunk,
    Embeddings,
    FinishReason,
    Outcome,
    Progress,
    Relevance,
    TokenLogprob,
    ToolCall,
    Usage,
)
from wasmllm.wire.openai import Choice, Count, Delta, Logprobs, Score, Token, TokenCounts, Vector

_LAST_BYTES_SECONDS = 0.1
_FINISHED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")


class _Event(Struct):
    choices: list[Choice] | None = None
    usage: TokenCounts | None = None
    error: object = None


class _Embedded(Struct):
    data: list[Vector[list[float]]]
    usage: TokenCounts | None = None
    truncated: tuple[Count, ...] = ()


class _Ranked(Struct):
    results: list[Score]
    usage: TokenCounts | None = None
    truncated: tuple[Count, ...] = ()


@dataclass
class _PartialCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _Generated:
    """Until the server tells the usage, each piece counts as a token, so quotas still hold."""

    def __init__(self, prompt_guess: int, alternatives: int | None) -> None:
        self._alternatives = alternatives
        self._prompt_guess = prompt_guess
        self._pieces = 0
        self._told = TokenCounts()
        self._finish_reason: str | None = None
        self._calls: dict[int, _PartialCall] = {}
        self._has_text = self._has_logprobs = False

    def add(self, data: bytes) -> Progress:
        event = decode(data, _Event)
        if event.error:
            raise reported(data)
        self._told = event.usage or self._told
        chunk = self._add_choice(event.choices[0]) if event.choices else None
        return Progress(chunk, self._usage())

    def outcome(self, whole: bool) -> Outcome:
        reason = self._finish_reason or ("stop" if whole else None)
        if reason is None:
            raise Fault("broke off its answer", "try again", passing=True)
        if reason != "length" and reason not in _FINISHED:
            raise Fault("stopped its answer early", "change the request", quote=reason)
        if self._alternatives is not None and self._has_text and not self._has_logprobs:
            raise Fault("sent no log-probabilities", "do without them", ErrorKind.UNSUPPORTED)
        if reason == "length":
            return Outcome(FinishReason.LENGTH, self._usage())
        calls = tuple(ToolCall(c.id, c.name, "".join(c.arguments)) for c in self._calls.values())
        finish = FinishReason.TOOL_CALLS if calls else FinishReason.STOP
        return Outcome(finish, self._usage(), calls)

    def _usage(self) -> Usage:
        prompt, generated = self._told.prompt_tokens, self._told.completion_tokens
        return Usage(
            self._prompt_guess if prompt is None else prompt,
            self._pieces if generated is None else generated,
        )

    def _add_choice(self, choice: Choice) -> Chunk | None:
        self._finish_reason = choice.finish_reason or self._finish_reason
        delta = choice.delta or choice.message or Delta()
        for position, call in enumerate(delta.tool_calls or ()):
            index = position if call.index is None else call.index
            partial = self._calls.setdefault(index, _PartialCall(call.id or f"call_{index}"))
            if call.function is not None:
                partial.name = partial.name or call.function.name or ""
                partial.arguments.append(call.function.arguments or "")
        text = choice.text or delta.content or delta.refusal or ""
        logprobs = self._logprobs(choice.logprobs)
        self._has_text |= bool(text)
        self._has_logprobs |= bool(logprobs)
        self._pieces += bool(text or delta.tool_calls)
        return Chunk(text, logprobs=logprobs) if text or logprobs else None

    def _logprobs(self, logprobs: Logprobs | None) -> tuple[TokenLogprob, ...]:
        if logprobs is None or self._alternatives is None:
            return ()
        tokens = logprobs.content or [
            Token(text, value, top_logprobs=[Token(*pair) for pair in (others or {}).items()])
            for text, value, others in zip(
                logprobs.tokens or (),
                logprobs.token_logprobs or (),
                logprobs.top_logprobs or itertools.repeat(None),
                strict=False,
            )
        ]
        return tuple(
            TokenLogprob(token.candidate(), _best(token)[: self._alternatives]) for token in tokens
        )


async def read_generation(
    prompt_guess: int, alternatives: int | None, reply: Reply, report: Report
) -> Outcome:
    generated = _Generated(prompt_guess, alternatives)
    if not reply.is_stream:
        progress = generated.add(body := await reply.body())
        if not decode(body, _Event).choices:
            raise Fault("sent an answer with no `choices`", "check `url` and `api_type`")
        report(progress)
        return generated.outcome(whole=True)
    async for data in (events := reply.events()):
        if data == b"[DONE]":
            # A connection can be used again only if its reply was read to the very end.
            with contextlib.suppress(Exception), anyio.move_on_after(_LAST_BYTES_SECONDS):
                await anext(events, None)
            return generated.outcome(whole=True)
        report(generated.add(data))
    return generated.outcome(whole=False)


async def read_embeddings(texts: Sequence[str], reply: Reply, _: Report) -> Embeddings:
    answer = decode(await reply.body(), _Embedded)
    rows = [vector.embedding for vector in sorted(answer.data, key=lambda vector: vector.index)]
    return Embeddings(matrix(rows, len(texts)), _input_usage(answer.usage, texts), answer.truncated)


async def read_ranking(documents: Sequence[str], reply: Reply, _: Report) -> Relevance:
    answer = decode(await reply.body(), _Ranked)
    scores = {result.index: result.relevance_score for result in answer.results}
    if sorted(scores) != list(range(len(documents))):
        raise Fault(f"did not send a score for each of {len(documents)} documents")
    in_order = tuple(scores[index] for index in range(len(documents)))
    return Relevance(in_order, _input_usage(answer.usage, documents), answer.truncated)


def _input_usage(usage: TokenCounts | None, texts: Sequence[str]) -> Usage:
    told = usage and (usage.prompt_tokens or usage.total_tokens)
    return Usage(told or sum(len(text.encode()) for text in texts) // BYTES_PER_TOKEN)


def _best(token: Token) -> tuple[Candidate, ...]:
    return tuple(sorted(map(Token.candidate, token.top_logprobs or ()), key=lambda c: -c.logprob))
