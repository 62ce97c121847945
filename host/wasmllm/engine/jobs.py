"""The two things that a generator does with a sequence: continue it, or answer a query on it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

from wasmllm.engine.continuation import Continuation, describe
from wasmllm.engine.growth import Meter
from wasmllm.engine.scheduler import Sequence
from wasmllm.engine.speculation import PromptLookup
from wasmllm.inference import (
    READ_AHEAD_TOKENS,
    Answer,
    Chunk,
    Ending,
    Evaluation,
    Outcome,
    Progress,
    Query,
    Usage,
)
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Attachment, Pick, Picked

Reading = Generator[list[Pick], list[Picked], list[Progress | Ending]]
"""Yields picks and is sent their answers, until it returns its news."""


@dataclass(eq=False, kw_only=True)
class Job(Sequence, ABC):
    number: int
    """Of the request, which may have several jobs."""
    attachment: Attachment | None = None
    adapter: str | None = None
    done: bool = False

    def acknowledge(self, tokens: int) -> None:
        """The reader has taken this many more tokens."""

    @abstractmethod
    def read(self, rows: range, draft: Iterable[int]) -> Reading:
        """Use the rows of logits from `wanted_from` on, and move it past those that were valid."""


@dataclass(eq=False, kw_only=True)
class GenerateJob(Job):
    output: Continuation
    prompt_tokens: int
    meter: Meter
    """Its charge lasts as long as the job."""
    lookup: PromptLookup | None
    unread: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.output.generated, self.output.reasoning_tokens)

    @property
    def room(self) -> int:
        """How many guesses at the tokens after the last could be of use."""
        return self.output.max_tokens - self.output.generated - 1

    def acknowledge(self, tokens: int) -> None:
        self.unread -= tokens
        self.paused = self.unread >= READ_AHEAD_TOKENS

    def read(self, rows: range, draft: Iterable[int]) -> Reading:
        chunks = []
        for row, guess in zip(rows, [*draft, None], strict=True):
            # Masks and penalties depend on the token before, so each is asked for in its turn.
            [picked] = yield [self.output.ask(row, self.tokens)]
            chunks.append(self.output.take(picked))
            self.tokens += chunks[-1].tokens
            if self.output.finish_reason or self.tokens[-1] != guess:
                break
        if self.lookup:
            self.lookup.report(len(chunks) - 1)
        self.wanted_from += len(chunks)
        self.acknowledge(-len(chunks))
        progress = Progress(Chunk.join(chunks) if len(chunks) > 1 else chunks[0], self.usage)
        if self.output.finish_reason is None:
            return [progress]
        self.done = True
        return [progress, Outcome(self.output.finish_reason, self.usage, self.output.tool_calls)]


@dataclass
class Answers:
    """Where the jobs of one evaluation gather their answers."""

    expected: int
    usage: Usage
    by_index: dict[int, Answer] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class QueryJob(Job):
    model: GeneratorModel
    query: Query
    index: int
    answers: Answers
    logprobs: list[float] = field(default_factory=list)
    brief: bool = True

    def read(self, rows: range, draft: Iterable[int]) -> Reading:
        following = self.tokens[self.wanted_from + 1 : self.wanted_from + 1 + len(rows)]
        picks = [Pick(row, token, 0) for row, token in zip(rows, following, strict=False)]
        self.wanted_from += len(rows)
        self.done = self.wanted_from == len(self.tokens)
        picked = yield [*picks, Pick(rows[-1], None, self.query.candidates)] if self.done else picks
        self.logprobs += (scored.logprobs[0] for scored in picked[: len(picks)])
        if not self.done:
            return []
        answers = self.answers.by_index
        answers[self.index] = Answer(describe(self.model.tokenizer, picked[-1]), (*self.logprobs,))
        if len(answers) < self.answers.expected:
            return []
        ordered = tuple(answers[index] for index in range(len(answers)))
        return [Evaluation(ordered, self.answers.usage, tuple(sorted(self.model.end_tokens)))]
