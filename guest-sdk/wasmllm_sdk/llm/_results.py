"""What a generation gives, piece by piece or whole."""

import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from wasmllm_sdk import _waiting
from wasmllm_sdk._bindings.imports import llm_generation, llm_types
from wasmllm_sdk.llm._errors import calls_host
from wasmllm_sdk.llm._messages import Message, ToolCall


class FinishReason(StrEnum):
    STOP = "stop"
    """An end-of-text token, a stop string, or the end of the schema, regex or choice."""
    LENGTH = "length"
    """The token limit or the model's context cut the text short."""
    TOOL_CALLS = "tool_calls"
    CANCELLED = "cancelled"
    ERROR = "error"


@dataclass(frozen=True)
class Usage:
    prompt_token_count: int
    generated_token_count: int = 0
    reasoning_token_count: int = 0
    """Those of the generated tokens that were thought."""


@dataclass(frozen=True)
class Thought:
    """More of what a model thinks before it answers."""

    text: str


@dataclass(frozen=True)
class ToolCallPiece:
    """More of one tool call."""

    index: int
    """Of the call within the answer, from 0."""
    id: str
    name: str
    arguments: str
    """The next part of its JSON."""


@dataclass(frozen=True)
class Token:
    id: int
    data: bytes
    """Not always whole UTF-8 characters."""
    logprob: float
    """Under the model, before any sampling option."""
    alternatives: tuple["Token", ...] = ()
    """For a generated token, the likeliest ones at its place."""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: FinishReason
    usage: Usage
    tokens: list[int]
    logprobs: list[Token]
    """Empty unless the option `logprobs` was given."""
    tool_calls: list[ToolCall]
    thought: str = ""

    @property
    def message(self) -> Message:
        """This answer, to add to the conversation."""
        return Message("assistant", self.text, self.tool_calls, thought=self.thought)


class Stream:
    """Text as it is made. Leaving the `with` block, or dropping the stream, stops the model.

    In asyncio, `async for` reads it and `await` gives its result, while other tasks run.
    """

    def __init__(self, generation: llm_generation.Generation) -> None:
        self._generation = generation
        self._pieces: list[str] = []
        self._thought: list[str] = []
        self._logprobs: list[Token] = []
        self._completion: Completion | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    @calls_host
    def __next__(self) -> str:
        if self._completion is None and (text := self._generation.next()) is not None:
            self._pieces.append(text)
            return text
        self.close()
        raise StopIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for piece in self.pieces():
            if isinstance(piece, str):
                return piece
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Completion]:
        return self._result_async().__await__()

    async def _result_async(self) -> Completion:
        with self:
            async for _ in self.pieces():
                pass
        return self.close()

    def pieces(self) -> "_Pieces":
        """The thought, the text and the tool calls as they are made. The stream gives only text."""
        return _Pieces(self)

    async def _until_ready(self) -> None:
        if self._completion is None:
            await _waiting.until_ready(self._subscribe)

    def _subscribe(self) -> object:
        from wasmllm_sdk._bindings.imports import llm_polling  # A command's world lacks it.

        return llm_polling.subscribe(self._generation)

    @calls_host
    def _next_piece(self) -> Thought | str | ToolCallPiece | None:
        match self._generation.next_piece() if self._completion is None else None:
            case llm_generation.Piece_Thought(text):
                self._thought.append(text)
                return Thought(text)
            case llm_generation.Piece_Text(text):
                self._pieces.append(text)
                return text
            case llm_generation.Piece_ToolCall(call):
                return ToolCallPiece(call.index, call.id, call.name, call.arguments)
        self.close()
        return None

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until the stream has ended or been closed."""
        return self._completion.finish_reason if self._completion else None

    @property
    def usage(self) -> Usage | None:
        """None until the stream has ended or been closed."""
        return self._completion.usage if self._completion else None

    @property
    def logprobs(self) -> list[Token]:
        """Those of the tokens so far, if the option `logprobs` was given."""
        if self._completion is None:
            for entry in self._generation.take_logprobs():
                self._logprobs.append(token_of(entry.token, *map(token_of, entry.alternatives)))
        return self._logprobs

    @calls_host
    def result(self) -> Completion:
        """Wait for the end, and return everything, including the text that was already read."""
        if self._completion is None:
            self._pieces.append(self._generation.rest())
        return self.close()

    def close(self) -> Completion:
        """Stop the model if it still runs, and return what was read."""
        if self._completion is None:
            with self._generation as generation:
                generation.cancel()
                reason, usage = generation.finish_reason(), generation.usage()
                assert reason is not None
                assert usage is not None
                self._completion = Completion(
                    "".join(self._pieces),
                    FinishReason[reason.name],
                    usage_of(usage, generation.reasoning_token_count() or 0),
                    generation.take_tokens(),
                    self.logprobs,
                    [
                        ToolCall(call.id, call.name, json.loads(call.arguments))
                        for call in generation.tool_calls()
                    ],
                    "".join(self._thought) + generation.take_thought(),
                )
        return self._completion


@dataclass(frozen=True)
class _Pieces(Iterator[Thought | str | ToolCallPiece]):
    _stream: Stream

    def __next__(self) -> Thought | str | ToolCallPiece:
        if (piece := self._stream._next_piece()) is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Thought | str | ToolCallPiece:
        await self._stream._until_ready()
        if (piece := self._stream._next_piece()) is None:
            raise StopAsyncIteration
        return piece


def token_of(token: llm_types.Token, *alternatives: Token) -> Token:
    return Token(token.id, token.data, token.logprob, alternatives)


def usage_of(usage: llm_types.Usage, reasoning_token_count: int = 0) -> Usage:
    return Usage(usage.prompt_token_count, usage.generated_token_count, reasoning_token_count)
