"""Language models: completion, chat, embeddings, and decoding that you program.

A model is named as in the host's runtime config, and must have been granted to the guest.
"""

import weakref

from wasmllm_sdk.llm._contexts import Context, advance
from wasmllm_sdk.llm._errors import (
    DeniedError,
    InvalidInputError,
    LlmError,
    OverloadedError,
    QuotaError,
    TimedOutError,
    TooLongError,
    UnknownModelError,
    UnsupportedError,
)
from wasmllm_sdk.llm._generation import chat, extract, infer, stream, stream_chat
from wasmllm_sdk.llm._messages import Image, Message, ToolCall, assistant, system, user
from wasmllm_sdk.llm._models import count_tokens, detokenize, models, tokenize
from wasmllm_sdk.llm._options import ChatOptions, Options
from wasmllm_sdk.llm._results import (
    Completion,
    FinishReason,
    Stream,
    Thought,
    Token,
    ToolCallPiece,
    Usage,
)
from wasmllm_sdk.llm._retrieval import Embeddings, Ranked, Ranking, generate_embeddings, rerank
from wasmllm_sdk.llm._schema import json_schema
from wasmllm_sdk.llm._tools import Tool, call_tool

__all__ = [
    "ChatOptions",
    "Completion",
    "Context",
    "DeniedError",
    "Embeddings",
    "FinishReason",
    "Image",
    "InvalidInputError",
    "LlmError",
    "Message",
    "Options",
    "OverloadedError",
    "QuotaError",
    "Ranked",
    "Ranking",
    "Stream",
    "Thought",
    "TimedOutError",
    "Token",
    "TooLongError",
    "Tool",
    "ToolCall",
    "ToolCallPiece",
    "UnknownModelError",
    "UnsupportedError",
    "Usage",
    "advance",
    "assistant",
    "call_tool",
    "chat",
    "count_tokens",
    "detokenize",
    "extract",
    "generate_embeddings",
    "infer",
    "json_schema",
    "models",
    "rerank",
    "stream",
    "stream_chat",
    "system",
    "tokenize",
    "user",
]

# Every resource has a finalizer, and the first one registers itself with atexit. Done here, that
# is part of the build's snapshot; otherwise each fresh instance would pay for it.
weakref.finalize(Context, object).detach()
