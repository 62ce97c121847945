"""`wasmllm:llm/generation`: the host's loop, read by a guest."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from wasmllm.calls import Call, Deadline
from wasmllm.capabilities.llm.access import Access, size_of
from wasmllm.capabilities.llm.options import OptionsBuilder
from wasmllm.capabilities.llm.types import (
    TOKEN_BYTES,
    interface,
    prompt_size,
    read_prompt,
    usage_record,
)
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chunk,
    GenerateRequest,
    Outcome,
    Prompt,
    TokenLogprob,
    ToolCall,
    ToolCallPiece,
)
from wasmllm.sandbox import Variant
from wasmllm.wasi.io import Pollable

MAX_RUNNING = 256
"""Generations that one instance may have started and not yet read to their end."""
_CANDIDATE_BYTES = 160

OnTokens = Callable[[tuple[int, ...]], None]


class GenerationReader:
    """The resource `generation`."""

    def __init__(
        self,
        access: Access,
        generation: Call[Outcome],
        timeout: float,
        on_tokens: OnTokens | None,
        at_end: ExitStack,
    ) -> None:
        self._access = access
        self._generation: Call[Outcome] | None = generation
        self._timeout = Deadline(timeout)
        self._on_tokens = on_tokens
        self._at_end = at_end
        self._outcome: Outcome | None = None
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._held_tokens, self._held_logprobs = access.guest.charge(), access.guest.charge()
        self._pieces: deque[Variant] = deque()
        self._first_pieces: dict[int, ToolCallPiece] = {}
        self._thought: list[str] = []
        self._held_thought = access.guest.charge()

    @property
    def running(self) -> bool:
        return self._generation is not None

    def next(self) -> str | None:
        while (piece := self.next_piece()) is not None:
            if piece.case == "text":
                return str(piece.value)
            if piece.case == "thought":
                self._thought.append(piece.value)
                self._held_thought.resize(self._held_thought.size + size_of([piece.value]))
        return None

    def next_piece(self) -> Variant | None:
        try:
            while not self._pieces and self._generation is not None:
                with self._access.waiting(self._timeout.remaining()) as deadline:
                    chunk = self._generation.read(deadline)
                if chunk is None:
                    self.cancel()
                else:
                    self._record(chunk)
        except InferenceError:
            self.cancel()
            raise
        return self._pieces.popleft() if self._pieces else None

    def subscribe(self) -> Pollable:
        guest = self._access.guest
        if self._generation is not None:
            self._generation.on_news = guest.wake
        return Pollable(guest, self._has_news, time.monotonic() + self._timeout.remaining())

    def _has_news(self) -> bool:
        return bool(self._pieces) or self._generation is None or self._generation.has_news

    def rest(self) -> str:
        return "".join(iter(self.next, None))

    def cancel(self) -> None:
        self._pieces.clear()
        if self._generation is not None:
            generation, self._generation, self._on_tokens = self._generation, None, None
            with self._at_end:
                self._outcome = generation.close()

    def finish_reason(self) -> str | None:
        return self._outcome.finish_reason.value if self._outcome else None

    def usage(self) -> dict[str, int] | None:
        return usage_record(self._outcome.usage) if self._outcome else None

    def reasoning_token_count(self) -> int | None:
        return self._outcome.usage.reasoning_tokens if self._outcome else None

    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._outcome.tool_calls if self._outcome else ()

    def take_thought(self) -> str:
        taken, self._thought = self._thought, []
        self._held_thought.close()
        return "".join(taken)

    def take_tokens(self) -> list[int]:
        taken, self._tokens = self._tokens, []
        self._held_tokens.close()
        return taken

    def take_logprobs(self) -> list[TokenLogprob]:
        taken, self._logprobs = self._logprobs, []
        self._held_logprobs.close()
        return taken

    def close(self) -> None:
        self.cancel()
        self.take_thought()
        self.take_tokens()
        self.take_logprobs()

    def _record(self, chunk: Chunk) -> None:
        said = {"thought": chunk.thought, "text": chunk.text}
        self._pieces += (Variant(case, text) for case, text in said.items() if text)
        for piece in chunk.calls:
            first = self._first_pieces.setdefault(piece.index, replace(piece, arguments=""))
            self._pieces.append(Variant("tool-call", replace(first, arguments=piece.arguments)))
        self._tokens += chunk.tokens
        self._held_tokens.resize(TOKEN_BYTES * len(self._tokens))
        if chunk.logprobs:
            self._logprobs += chunk.logprobs
            candidates = sum(1 + len(entry.alternatives) for entry in chunk.logprobs)
            self._held_logprobs.resize(self._held_logprobs.size + _CANDIDATE_BYTES * candidates)
        if self._on_tokens and chunk.tokens:
            self._on_tokens(chunk.tokens)


class Generations:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._running = 0

    def new_options(self) -> OptionsBuilder:
        return OptionsBuilder(self._access)

    def generate(self, model: str, prompt: Variant, options: OptionsBuilder) -> GenerationReader:
        self._access.require(model)
        return self.start(model, read_prompt(prompt), options)

    def start(
        self,
        model: str,
        prompt: Prompt,
        options: OptionsBuilder,
        on_tokens: OnTokens | None = None,
        affinity: str | None = None,
        paid_tokens: int = 0,
    ) -> GenerationReader:
        access = self._access
        if self._running >= MAX_RUNNING:
            raise InferenceError(
                ErrorKind.QUOTA,
                f"this instance already has {MAX_RUNNING} generations running, which is the "
                "limit; read one to its end, or drop it",
            )
        if not options.timeout > 0:
            raise InferenceError(
                ErrorKind.INVALID_INPUT, f"timeout must be above 0 seconds, not {options.timeout}"
            )
        request = GenerateRequest(
            model=model,
            tenant=access.tenant,
            prompt=prompt,
            options=options.build(),
            affinity=affinity,
            paid_tokens=paid_tokens,
        )
        with ExitStack() as undo:
            undo.callback(access.guest.charge(prompt_size(prompt) + options.size).close)
            self._running += 1
            undo.callback(self._ended)
            generation = access.backend.submit(request)
            return GenerationReader(access, generation, options.timeout, on_tokens, undo.pop_all())

    def _ended(self) -> None:
        self._running -= 1


GENERATION = interface(
    "generation", Generations, options=OptionsBuilder, generation=GenerationReader
)
