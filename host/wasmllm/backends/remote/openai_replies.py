"""Replies in OpenAI's API. Fields that we have no use for are skipped."""

import contextlib
import itertools
from collections.abc import Sequence

import anyio
from msgspec import Struct

from wasmllm.backends.checks import BYTES_PER_TOKEN
from wasmllm.backends.relay import Report
from wasmllm.backends.remote.deltas import Calls, InlineThought
from wasmllm.backends.remote.replies import Fault, Reply, decode, matrix, reported
from wasmllm.errors import ErrorKind
from wasmllm.inference import (
    Candidate,
    Chat,
    Chunk,
    Embeddings,
    FinishReason,
    GenerateRequest,
    Outcome,
    Progress,
    Relevance,
    TokenLogprob,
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


class _Generated:
    """Until the server tells the usage, each piece counts as a token, so limits still hold."""

    def __init__(self, request: GenerateRequest, prompt_guess: int) -> None:
        prompt, options = request.prompt, request.options
        self.has_overrun = False
        self._limit = options.max_tokens
        self._alternatives = options.logprobs
        self._prompt_guess = prompt_guess
        self._pieces = self._thought_pieces = 0
        self._told = TokenCounts()
        self._finish_reason: str | None = None
        self._calls = Calls(only_one=isinstance(prompt, Chat) and not prompt.parallel_tool_calls)
        self._inline = InlineThought() if isinstance(prompt, Chat) else None
        self._has_text = self._has_logprobs = False
        self._must_fit = options.constraint is not None
        self._refusal: list[str] = []

    def add(self, data: bytes) -> Progress:
        event = decode(data, _Event)
        if event.error:
            raise reported(data)
        self._told = event.usage or self._told
        chunk = self._add_choice(event.choices[0]) if event.choices else None
        return Progress(chunk, self._usage())

    async def close(self, report: Report, whole: bool) -> Outcome:
        reason = self._finish_reason or ("stop" if whole else None)
        if reason is None:
            raise Fault("broke off its answer", "try again", passing=True)
        if reason != "length" and reason not in _FINISHED:
            raise Fault("stopped its answer early", "change the request", quote=reason)
        if self._refusal:
            raise Fault("declined to answer", "change the request", quote="".join(self._refusal))
        if self._alternatives is not None and self._has_text and not self._has_logprobs:
            raise Fault("sent no log-probabilities", "do without them", ErrorKind.UNSUPPORTED)
        thought, text = self._inline.close() if self._inline else ("", "")
        pieces = () if reason == "length" else tuple(self._calls.close())
        if thought or text or pieces:
            await report(Progress(Chunk(text, thought=thought, calls=pieces), self._usage()))
        if reason == "length":
            return Outcome(FinishReason.LENGTH, self._usage())
        calls = self._calls.whole()
        finish = FinishReason.TOOL_CALLS if calls else FinishReason.STOP
        return Outcome(finish, self._usage(), calls)

    def _usage(self) -> Usage:
        told = self._told
        prompt, generated = told.prompt_tokens, told.completion_tokens
        if prompt is not None and generated is not None:
            # Gemini counts thought in the total alone.
            generated = max(generated, (told.total_tokens or 0) - prompt)
        generated = generated or self._pieces  # A server that does not count may tell zeros.
        details = told.completion_tokens_details
        reasoning = (details.reasoning_tokens if details else 0) or self._thought_pieces
        return Usage(prompt or self._prompt_guess, generated, min(reasoning, generated))

    def _add_choice(self, choice: Choice) -> Chunk | None:
        self._finish_reason = choice.finish_reason or self._finish_reason
        delta = choice.delta or choice.message or Delta()
        text = choice.text or delta.content or delta.refusal or ""
        thought = delta.reasoning_content or delta.reasoning or ""
        if text or thought or delta.tool_calls:
            if self._pieces == self._limit:
                self.has_overrun, self._finish_reason = True, "length"
                return None
            self._pieces += 1
        if delta.refusal and self._must_fit:
            self._refusal.append(delta.refusal)
            return None
        if self._inline and text:
            inline, text = self._inline.split(text)
            thought += inline
        calls = tuple(self._calls.add(delta.tool_calls or ()))
        logprobs = self._logprobs(choice.logprobs)
        self._thought_pieces += bool(thought)
        self._has_text |= bool(text)
        self._has_logprobs |= bool(logprobs)
        has_news = text or logprobs or thought or calls
        return Chunk(text, (), logprobs, thought, calls) if has_news else None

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
    request: GenerateRequest, prompt_guess: int, reply: Reply, report: Report
) -> Outcome:
    generated = _Generated(request, prompt_guess)
    if not reply.is_stream:
        progress = generated.add(body := await reply.body())
        if not decode(body, _Event).choices:
            raise Fault("sent an answer with no `choices`", "check `url` and `api_type`")
        await report(progress)
        return await generated.close(report, whole=True)
    async for data in (events := reply.events()):
        if data == b"[DONE]":
            # A connection can be used again only if its reply was read to the very end.
            with contextlib.suppress(Exception), anyio.move_on_after(_LAST_BYTES_SECONDS):
                await anext(events, None)
            return await generated.close(report, whole=True)
        await report(generated.add(data))
        if generated.has_overrun:  # Hanging up stops the server.
            break
    return await generated.close(report, whole=False)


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
