"""OpenAI's API. Unknown fields are skipped, and one that is `UNSET` is not written."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from wasmllm.inference import Candidate, TokenLogprob

UNKNOWN_TOKEN = (1 << 32) - 1
"""The id of a candidate whose server does not tell ids."""

_LEAST_LOGPROB = -9999.0
"""What OpenAI says for a token that cannot occur; JSON has no infinity."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_BUDGETS = {
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": 65536,
    "max": 262144,
}
"""The tokens of thought that each `reasoning_effort` stands for here."""

Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
Row = TypeVar("Row")


class _Sparse(Struct, omit_defaults=True):
    pass


# In requests


class ImageUrl(Struct):
    url: str


class Part(_Sparse):
    type: Literal["text", "refusal", "image_url"]
    text: str | UnsetType = UNSET
    refusal: str = ""
    image_url: ImageUrl | None = None


class Called(Struct):
    name: str
    arguments: str = ""


class PastCall(Struct):
    id: str
    function: Called
    type: object = "function"


class Turn(_Sparse):
    role: str
    content: str | list[Part] | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Function(_Sparse):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Offer(Struct):
    type: Literal["function"]
    function: Function


# In replies


class TokenDetails(Struct):
    reasoning_tokens: Count | None = None


class TokenCounts(_Sparse):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    completion_tokens_details: TokenDetails | None = None


class Token(Struct):
    token: str
    logprob: float | None
    id: Count = UNKNOWN_TOKEN
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[Token] | UnsetType | None" = UNSET

    @staticmethod
    def of(candidate: Candidate, others: "list[Token] | UnsetType" = UNSET) -> "Token":
        data, logprob = candidate.data, max(candidate.logprob, _LEAST_LOGPROB)
        return Token(data.decode(errors="replace"), logprob, candidate.id, list(data), others)

    @staticmethod
    def all_of(entries: Iterable[TokenLogprob]) -> "list[Token]":
        return [Token.of(entry.token, [*map(Token.of, entry.alternatives)]) for entry in entries]

    def candidate(self) -> Candidate:
        data = self.token.encode() if self.bytes is None else bytes(self.bytes)
        return Candidate(self.id, data, -math.inf if self.logprob is None else self.logprob)


class Logprobs(_Sparse):
    """Chat has `content`; completions have the lists."""

    content: list[Token] | None = None
    refusal: object = UNSET
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: object = None


class CalledPiece(_Sparse):
    name: str | None = None
    arguments: str | None = None


class CallPiece(_Sparse):
    index: int | None = None
    id: str | None = None
    type: object = None
    function: CalledPiece | None = None


class Delta(_Sparse):
    """A piece of an answer, or all of one."""

    role: object = None
    content: str | UnsetType | None = UNSET
    refusal: str | UnsetType | None = UNSET
    tool_calls: list[CallPiece] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """OpenAI's chats have no thought. Other servers tell it under one of these two names."""


class Choice(Struct):
    index: object = 0
    text: str | UnsetType | None = UNSET
    delta: Delta | UnsetType | None = UNSET
    message: Delta | UnsetType | None = UNSET
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class Vector(Struct, Generic[Row]):
    embedding: Row
    index: int = 0
    object: Any = "embedding"


class Score(_Sparse):
    index: int
    relevance_score: float
    document: object = None
