"""Where the guest side and the model side meet: each kind of call, its request and its result.

They cross to a worker for every token. They have no slots, with which pickling them runs in Python.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from typing import ClassVar, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import InferenceError

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Request(Generic[Result]):
    """Each subclass is a kind of call, and names the result that it ends with."""

    model: str
    tenant: str
    affinity: str | None = None
    """Calls with the same key should reach the same replica, which holds their KV."""

    @property
    def operation(self) -> str | None:
        """Its name in metrics and spans. None leaves it out of them."""
        return None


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
    strict: bool = False
    """Refuse a keyword that cannot be enforced, where a lenient tool leaves it to the model."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, as JSON text. In a past message it may be any text, such as a call cut off."""


@dataclass(frozen=True)
class Message:
    role: str
    content: tuple[str | Image, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    thought: str = ""
    """What the assistant thought before this message. Its template decides whether to show it."""


@dataclass(frozen=True)
class Chat:
    """Messages for the model's own template. Their text never becomes a control token."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required", "none"] = "auto"
    """To force one tool, offer it alone and say "required"."""
    parallel_tool_calls: bool = True
    """False ends the answer with its first call."""
    thinking: bool | None = None
    """None leaves it to the model's settings, and then to its template."""
    template_arguments: str = ""
    """More variables for the template: a JSON object, as JSON text, or nothing."""
    continue_final_message: bool = False
    """The last message is the assistant's, and the answer is the rest of it."""

    @property
    def may_call_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def texts(self) -> Iterator[str]:
        yield self.template_arguments
        for tool in self.tools:
            yield from (tool.name, tool.description, tool.parameters)
        for message in self.messages:
            yield from (message.role, message.tool_call_id or "", message.thought)
            yield from (part for part in message.content if isinstance(part, str))
            for call in message.tool_calls:
                yield from (call.id, call.name, call.arguments)


Prompt = Text | Tokens | Chat


# Generation


@dataclass(frozen=True)
class JsonSchema:
    schema: str
    strict: bool = True
    """Refuse a keyword that cannot be enforced, where a lenient schema leaves it to the model."""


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
    """Binds the answer: not the thought before it, nor tool calls in its place."""
    thinking_budget: int | None = None
    """A chat's thought is closed after this many tokens. They count toward `max_tokens` too."""
    unchosen: frozenset[str] = field(default=frozenset(), compare=False)
    """The options that an interface filled in. A server that lacks one is called without it."""


@dataclass(frozen=True, kw_only=True)
class GenerateRequest(Request["Outcome"]):
    prompt: Prompt
    options: Options = field(default_factory=Options)
    paid_tokens: int = 0
    """Leading prompt tokens that a context has already been charged for; left out of usage."""

    @property
    def operation(self) -> str:
        return "chat" if isinstance(self.prompt, Chat) else "text_completion"


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    """Those of the generated tokens that were thought."""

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
class Candidates:
    """In columns, which cross between processes far faster than an object for each."""

    ids: tuple[int, ...]
    data: tuple[bytes, ...]
    logprobs: tuple[float, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Candidate]:
        return map(Candidate, self.ids, self.data, self.logprobs)


@dataclass(frozen=True)
class TokenLogprob:
    token: Candidate
    alternatives: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class ToolCallPiece:
    """More of a call. The pieces' arguments join to those of the finished `ToolCall`."""

    index: int
    """Of the call within the answer, from 0."""
    arguments: str
    id: str = ""
    name: str = ""
    """The first piece of a call has its id and its whole name, and no other piece has either."""


@dataclass(frozen=True)
class Chunk:
    """What was generated since the last read: thought, then text, then calls.

    Each may be empty, and may lag the tokens.
    """

    text: str
    tokens: tuple[int, ...] = ()
    """With the end-of-text token, if one came. Empty from a server that does not tell its ids."""
    logprobs: tuple[TokenLogprob, ...] = ()
    thought: str = ""
    calls: tuple[ToolCallPiece, ...] = ()

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        pieces = (piece for chunk in chunks for piece in chunk.calls)
        calls = ([*run] for _, run in groupby(pieces, lambda piece: piece.index))
        return Chunk(
            "".join(chunk.text for chunk in chunks),
            tuple(token for chunk in chunks for token in chunk.tokens),
            tuple(entry for chunk in chunks for entry in chunk.logprobs),
            "".join(chunk.thought for chunk in chunks),
            tuple(replace(run[0], arguments="".join(p.arguments for p in run)) for run in calls),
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
    """The finished calls, which the chunks have already told in pieces."""


@dataclass(frozen=True)
class Completion:
    """A whole generation."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    outcome: Outcome
    thought: str = ""

    @staticmethod
    def of(chunks: Sequence[Chunk], outcome: Outcome) -> "Completion":
        whole = Chunk.join(chunks)
        return Completion(whole.text, whole.tokens, whole.logprobs, outcome, whole.thought)


# Embeddings and reranking


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(Request["Embeddings"]):
    operation: ClassVar = "embeddings"
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]
    """One row for each text."""
    usage: Usage
    truncated: tuple[int, ...] = ()
    """The positions of the texts that were cut to the model's length."""

    def unit_vectors(self) -> NDArray[np.float32]:
        """Spin's guests count on length 1, whatever the model's own files say."""
        lengths = np.linalg.norm(self.vectors, axis=-1, keepdims=True)
        # Dividing again would move last bits at each server on the way.
        stays = (lengths == 0) | (abs(lengths - 1) < 1e-6)
        return (self.vectors / np.where(stays, 1, lengths)).astype(np.float32, copy=False)


@dataclass(frozen=True, kw_only=True)
class RerankRequest(Request["Relevance"]):
    operation: ClassVar = "rerank"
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
class TokenizeRequest(Request[tuple[int, ...]]):
    prompt: Text | Chat
    fragment: bool = False
    """The text continues other text: it gets no BOS, and special tokens in it stay text."""


@dataclass(frozen=True, kw_only=True)
class DetokenizeRequest(Request[str]):
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Bookmark:
    """The first `length` tokens of the tenant's earlier query that had this name."""

    name: bytes
    length: int
    is_last_use: bool
    """Then the model moves on from it, and need not copy it."""


@dataclass(frozen=True)
class Query:
    """One token sequence to run through the model: that of `after`, and then `tokens`.

    A context is no more than its tokens: the tenant's prefix cache, which matches to the token,
    holds the KV. So forks share pages, and a context outlives pre-emption and worker restarts.
    """

    tokens: tuple[int, ...]
    candidates: int = 0
    """How many of the likeliest next tokens to report."""
    scored: int = 0
    """How many of the last tokens to report the log-probability of; fewer than there are."""
    paid_tokens: int = 0
    after: Bookmark | None = None
    name: bytes | None = None
    """For a later query's bookmark. It is never given to another sequence."""

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.after.length if self.after else 0)


@dataclass(frozen=True, kw_only=True)
class EvaluateRequest(Request["Evaluation"]):
    operation: ClassVar = "evaluate"
    queries: tuple[Query, ...]

    @property
    def unpaid_tokens(self) -> int:
        return sum(max(0, query.length - query.paid_tokens) for query in self.queries)


@dataclass(frozen=True)
class Answer:
    candidates: Candidates
    """Likeliest first; the first is the greedy choice."""
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class Evaluation:
    answers: tuple[Answer, ...]
    """Empty, and free, if the model does not know a bookmark: ask again with all the tokens."""
    usage: Usage
    end_tokens: tuple[int, ...]
    """The ids with which this model ends a text."""


# What a back end tells

READ_AHEAD_TOKENS = 256
"""How far a generation runs ahead of its reader before it is paused."""


@dataclass(frozen=True)
class Progress:
    chunk: Chunk | None
    usage: Usage


Ending = Outcome | Evaluation | Embeddings | Relevance | tuple[int, ...] | str | InferenceError
"""A request that is not cancelled gets exactly one of these, last."""


@dataclass(frozen=True)
class ModelStatus:
    """What an operator sees of one loaded model. Counters run from the start of the host."""

    names: tuple[str, ...] = ()
    state: Literal["loading", "ready", "unloaded", "failed", "remote"] = "unloaded"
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
    adapters: tuple[str, ...] = ()
    """Those of its names whose adapters are in memory."""
    adapter_bytes: int = 0
