"""The two things that a generator does with a sequence: continue it, or answer a query on it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from wasmllm.engine.events import READ_AHEAD_TOKENS, Ending, Progress
from wasmllm.engine.output import Output, describe
from wasmllm.engine.sampling import Logits, best_tokens, log_normaliser
from wasmllm.engine.scheduler import Sequence
from wasmllm.engine.speculation import PromptLookup
from wasmllm.inference import Answer, Chunk, Evaluation, Outcome, Query, Usage
from wasmllm.models.generator import GeneratorModel
from wasmllm.runners.protocol import Attachment


@dataclass(eq=False, kw_only=True)
class Job(Sequence, ABC):
    number: int
    """Of the request, which may have several jobs."""
    attachment: Attachment | None = None
    done: bool = False

    def draft(self, limit: int) -> list[int]:
        """Guesses at the tokens after the last, to be checked in the same step."""
        return []

    def acknowledge(self, tokens: int) -> None:
        """The reader has taken this many more tokens."""

    @abstractmethod
    def take(self, logits: Logits, draft: list[int]) -> list[Progress | Ending]:
        """Use the rows of logits from `wanted_from` on, and move it past those that were valid."""


@dataclass(eq=False, kw_only=True)
class GenerateJob(Job):
    output: Output
    prompt_tokens: int
    lookup: PromptLookup | None
    unread: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.output.generated)

    def draft(self, limit: int) -> list[int]:
        if self.lookup is None:
            return []
        room = self.output.max_tokens - self.output.generated - 1
        return self.lookup.draft(self.tokens, min(limit, room))

    def acknowledge(self, tokens: int) -> None:
        self.unread -= tokens
        self.paused = self.unread >= READ_AHEAD_TOKENS

    def take(self, logits: Logits, draft: list[int]) -> list[Progress | Ending]:
        chunks = []
        for row, guess in zip(logits, [*draft, None], strict=True):
            chunks.append(self.output.next(row, self.tokens))
            self.tokens += chunks[-1].tokens
            if self.output.finish_reason or self.tokens[-1] != guess:
                break
        if draft and self.lookup:
            self.lookup.report(len(chunks) - 1)
        self.wanted_from += len(chunks)
        self.acknowledge(-len(chunks))
        progress = Progress(Chunk.join(chunks), self.usage)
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

    def take(self, logits: Logits, draft: list[int]) -> list[Progress | Ending]:
        for row in logits:
            self.wanted_from += 1
            if self.wanted_from == len(self.tokens):
                return self._answer(row)
            self.logprobs.append(float(row[self.tokens[self.wanted_from]]) - log_normaliser(row))
        return []

    def _answer(self, row: Logits) -> list[Progress | Ending]:
        self.done = True
        best = best_tokens(row, self.query.candidates).tolist()
        answers = self.answers.by_index
        answers[self.index] = Answer(describe(self.model.tokenizer, row, best), (*self.logprobs,))
        if len(answers) < self.answers.expected:
            return []
        ordered = tuple(answers[index] for index in range(len(answers)))
        return [Evaluation(ordered, self.answers.usage, tuple(sorted(self.model.end_tokens)))]
