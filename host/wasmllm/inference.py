"""Where the guest side and the model side meet: plain requests, results and two protocols.

They cross to a worker for every token. They have no slots, with which pickling them runs in Python.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ErrorKind, InferenceError

POLL_SECONDS = 0.05
"""The longest that a wait goes without noticing that its deadline was cut short."""


class Deadline:
    """When a caller stops waiting. Any thread may cut it short, as when a client has left."""

    __slots__ = ("_expires",)

    def __init__(self, seconds: float = float("inf")) -> None:
        self._expires = time.monotonic() + seconds

    def remaining(self) -> float:
        return max(0.0, self._expires - time.monotonic())

    def expire(self) -> None:
        self._expires = 0.0

    @property
    def was_cut_short(self) -> bool:
        return not self._expires

    def slices(self) -> Iterator[float]:
        """Yield short time-outs to wait for, at least one, then raise `timed-out`."""
        yield min(self.remaining(), POLL_SECONDS)
        while remaining := self.remaining():
            yield min(remaining, POLL_SECONDS)
        raise InferenceError(
            ErrorKind.TIMED_OUT,
            "the model did not answer in time; ask for less, or allow the request more time",
        )


# Prompts


@dataclass(frozen=True)
class Text:
    """Text to continue. Special tokens written in it count as such, and it gets one BOS."""

    text: str


@dataclass(frozen=True)
class Tokens:
    """Token ids to continue, exactly as given."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    """The bytes of a PNG, JPEG, WebP or GIF file."""

    data: bytes


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: str
    """A JSON Schema, as JSON text."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, as JSON text."""


@dataclass(frozen=True)
class Message:
    role: str
    content: tuple[str | Image, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True)
class Chat:
    """Messages for the model's own template. Their text never becomes a control token."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    """To force one tool, offer it alone and say "required"."""

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


Prompt = Text | Tokens | Chat


# Generation


@dataclass(frozen=True)
class JsonSchema:
    schema: str


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choices:
    choices: tuple[str, ...]


Constraint = JsonSchema | Regex | Choices


@dataclass(frozen=True)
class Options:
    """How to generate. Every default is neutral; each interface adds its own defaults."""

    max_tokens: int | None = None
    """None, or more than fits, generates until the context is full."""
    temperature: float = 1.0
    """Zero or less is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    banned_words: tuple[str, ...] = ()
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """Report each token's log-probability, with this many of the best alternatives."""
    constraint: Constraint | None = None


@dataclass(frozen=True, kw_only=True)
class _Call:
    model: str
    tenant: str
    affinity: str | None = None
    """Calls with the same key should reach the same replica, which holds their KV."""


@dataclass(frozen=True, kw_only=True)
class GenerateRequest(_Call):
    prompt: Prompt
    options: Options = field(default_factory=Options)
    paid_tokens: int = 0
    """Leading prompt tokens that a context has already been charged for; left out of usage."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    generated_tokens: int = 0

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.generated_tokens


@dataclass(frozen=True)
class Candidate:
    """A token with its log-probability under the model, before any sampling option."""

    id: int
    data: bytes
    """The token's bytes, which need not be whole UTF-8 characters."""
    logprob: float


@dataclass(frozen=True)
class TokenLogprob:
    token: Candidate
    alternatives: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class Chunk:
    """What was generated since the last read. The text may be empty, and may lag the tokens."""

    text: str
    tokens: tuple[int, ...] = ()
    """With the end-of-text token, if one came. Empty from a server that does not tell its ids."""
    logprobs: tuple[TokenLogprob, ...] = ()

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        return Chunk(
            "".join(chunk.text for chunk in chunks),
            tuple(token for chunk in chunks for token in chunk.tokens),
            tuple(entry for chunk in chunks for entry in chunk.logprobs),
        )


class FinishReason(StrEnum):
    STOP = "stop"
    """An end-of-text token, a stop string, or the end of the constraint."""
    LENGTH = "length"
    TOOL_CALLS = "tool-calls"
    CANCELLED = "cancelled"
    ERROR = "error"


@dataclass(frozen=True)
class Outcome:
    finish_reason: FinishReason
    usage: Usage
    tool_calls: tuple[ToolCall, ...] = ()


class Generation(Protocol):
    """A generation in progress. One thread reads it; any thread may close it."""

    def read(self, deadline: Deadline) -> Chunk | None:
        """Wait for more, or return None at the end.

        Raises `InferenceError`. After `timed-out` the generation goes on and may be read again.
        """

    def close(self) -> Outcome:
        """Stop the work if it still runs, without waiting, and return its one outcome.

        The owner must call this, also after the end or an error. Later calls return the same.
        """


@dataclass(frozen=True)
class Completion:
    """A whole generation."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    outcome: Outcome


def drain(generation: Generation, deadline: Deadline) -> Completion:
    """Read a generation to its end, and close it whatever happens."""
    chunks = []
    try:
        while (chunk := generation.read(deadline)) is not None:
            chunks.append(chunk)
    finally:
        outcome = generation.close()
    whole = Chunk.join(chunks)
    return Completion(whole.text, whole.tokens, whole.logprobs, outcome)


# Embeddings and reranking


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(_Call):
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]
    """One row for each text."""
    usage: Usage
    truncated: tuple[int, ...] = ()
    """The positions of the texts that were cut to the model's length."""


@dataclass(frozen=True, kw_only=True)
class RerankRequest(_Call):
    query: str
    documents: tuple[str, ...]


@dataclass(frozen=True)
class Relevance:
    scores: tuple[float, ...]
    """One for each document, in the order given; higher is more relevant."""
    usage: Usage
    truncated: tuple[int, ...] = ()


# Tokens, and the primitive under contexts


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest(_Call):
    prompt: Text | Chat
    fragment: bool = False
    """The text continues other text: it gets no BOS, and special tokens in it stay text."""


@dataclass(frozen=True, kw_only=True)
class DetokenizeRequest(_Call):
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Query:
    """One token sequence to run through the model.

    A context is no more than its tokens: the tenant's prefix cache, which matches to the token,
    holds the KV. So forks share pages, and a context outlives pre-emption and worker restarts.
    """

    tokens: tuple[int, ...]
    candidates: int = 0
    """How many of the likeliest next tokens to report."""
    scored: int = 0
    """How many of the last tokens to report the log-probability of; fewer than there are."""
    paid_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class EvaluateRequest(_Call):
    queries: tuple[Query, ...]

    @property
    def unpaid_tokens(self) -> int:
        return sum(max(0, len(query.tokens) - query.paid_tokens) for query in self.queries)


@dataclass(frozen=True)
class Answer:
    candidates: tuple[Candidate, ...]
    """Likeliest first; the first is the greedy choice."""
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class Evaluation:
    answers: tuple[Answer, ...]
    usage: Usage
    end_tokens: tuple[int, ...]
    """The ids with which this model ends a text."""


# Back ends


@dataclass(frozen=True)
class ModelStatus:
    """What an operator sees of one loaded model. Counters run from the start of the host."""

    names: tuple[str, ...]
    state: Literal["loading", "ready", "unloaded", "failed", "remote"]
    description: str = ""
    """The resolved runner, precision and device."""
    memory_bytes: int = 0
    running: int = 0
    queued: int = 0
    batch_size: int = 0
    kv_pages_used: int = 0
    kv_pages_total: int = 0
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache answered."""
    preemptions: int = 0
    loads: int = 0
    failures: int = 0


class Backend(Protocol):
    """Models by name. Safe to call from many threads; every failure is an `InferenceError`."""

    def generate(self, request: GenerateRequest) -> Generation:
        """Start generating, without waiting. A refusal comes from here or from the first read."""

    def embed(self, request: EmbedRequest, deadline: Deadline) -> Embeddings: ...

    def rerank(self, request: RerankRequest, deadline: Deadline) -> Relevance: ...

    def evaluate(self, request: EvaluateRequest, deadline: Deadline) -> Evaluation: ...

    def tokenize(self, request: TokenizeRequest, deadline: Deadline) -> tuple[int, ...]: ...

    def detokenize(self, request: DetokenizeRequest, deadline: Deadline) -> str: ...

    def models(self) -> list[str]:
        """The names that can be asked for, as far as they are known without a network call."""

    def status(self) -> list[ModelStatus]: ...

    def close(self) -> None:
        """Fail what is in flight and release every process and connection."""
