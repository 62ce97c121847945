"""A model that says what it is told to."""

import functools
import math
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

from wasmllm_sdk._bindings.imports import (
    llm_contexts,
    llm_generation,
    llm_models,
    llm_retrieval,
    llm_types,
)
from wasmllm_sdk.llm import DeniedError, LlmError, Message, Tool, ToolCall
from wasmllm_sdk.testing import _resources
from wasmllm_sdk.testing._checks import check_options, require
from wasmllm_sdk.testing._resources import decode, encode

DIMENSIONS = 384


@dataclass(frozen=True)
class Request:
    """What the code under test asked a model to continue."""

    model: str
    prompt: str
    """The text; for a chat, a line of `role: content` for each message."""
    options: Mapping[str, Any]
    """Only those that were given."""
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    tool_choice: str = "auto"


Reply = str | ToolCall | Message | LlmError


class FakeLlm:
    """Inside its `with` block, `wasmllm_sdk.llm` talks to this in place of a host.

    Each generation gets the next of `replies`: a text, a tool call, an error to raise, or a
    `Message`, which can hold a thought and several calls. A function among them is given the
    `Request`, and answers that one and all later ones. A context finds its reply likely, token by
    token; a token is one byte. Texts that share words get similar embeddings and rank higher. If
    `models` is given, all others are denied.
    """

    def __init__(
        self, *replies: Reply | Callable[[Request], Reply], models: Iterable[str] | None = None
    ) -> None:
        self.requests: list[Request] = []
        self._replies = deque(replies)
        self._models = None if models is None else sorted(models)
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        for target, name, replacement in (
            (llm_types, "Chat", _resources.Chat),
            (llm_generation, "Options", _resources.Options),
            (llm_generation, "generate", self._generate),
            (llm_models, "granted", lambda: list(self._models or ())),
            (llm_models, "tokenize", self._tokenize),
            (llm_models, "count_tokens", lambda *call: len(self._tokenize(*call))),
            (llm_models, "detokenize", self._detokenize),
            (llm_retrieval, "embed", self._embed),
            (llm_retrieval, "rerank", self._rerank),
            (llm_contexts.Context, "open", self._open),
            (llm_contexts, "advance", _advance),
        ):
            self._patches.enter_context(patch.object(target, name, replacement))
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def _generate(
        self, model: str, prompt: llm_types.Prompt, options: _resources.Options
    ) -> _resources.Generation:
        tokens = self._tokenize(model, prompt)
        chat = prompt.value if isinstance(prompt.value, _resources.Chat) else _resources.Chat()
        given = options.values | chat.options
        check_options(given)
        parts = tuple(chat.messages), tuple(chat.tools), chat.tool_choice
        reply = self._reply(Request(model, decode(tokens), given, *parts))
        return _resources.Generation(reply, len(tokens), given)

    def _reply(self, request: Request) -> str | ToolCall | Message:
        self.requests.append(request)
        if not self._replies:
            raise AssertionError(f"FakeLlm has no reply left for {request.prompt!r}; give it more")
        upcoming = self._replies[0]
        if callable(upcoming):
            reply = upcoming(request)
        else:
            reply = upcoming
            self._replies.popleft()
        if isinstance(reply, LlmError):
            raise reply
        return reply

    def _open(self, model: str) -> _resources.Context:
        self._require(model)

        def ask(prompt: llm_types.Prompt) -> Callable[[], str]:
            request = Request(model, decode(encode(prompt)), {})
            return functools.cache(lambda: str(self._reply(request)))

        return _resources.Context(model, ask)

    def _tokenize(self, model: str, prompt: llm_types.Prompt) -> list[int]:
        self._require(model)
        return encode(prompt)

    def _detokenize(self, model: str, tokens: list[int]) -> str:
        self._require(model)
        return decode(tokens)

    def _embed(self, model: str, texts: list[str]) -> _resources.Retrieved:
        self._require(model)
        return _resources.Retrieved(list(map(_vector, texts)), len("".join(texts).encode()))

    def _rerank(self, model: str, query: str, documents: list[str]) -> _resources.Retrieved:
        embedded = self._embed(model, [query, *documents])
        wanted, *rows = embedded.rows
        scores = [[sum(a * b for a, b in zip(wanted, row, strict=True))] for row in rows]
        return _resources.Retrieved(scores, embedded.token_count)

    def _require(self, model: str) -> None:
        if self._models is not None and model not in self._models:
            raise DeniedError(f"the model {model!r} is not among FakeLlm's models")


def _advance(steps: list[Any], count: int) -> list[list[llm_types.Token]]:
    contexts: list[_resources.Context] = [step.context for step in steps]
    require(len(set(contexts)) == len(steps), "one context is named in two steps; fork it first")
    models = {context.model for context in contexts}
    require(len(models) <= 1, "the contexts belong to different models; advance each model's apart")
    for context, step in zip(contexts, steps, strict=True):
        context.require_idle()
        require(context.length() or step.tokens, "a context is empty; append a prompt first")
    for step in steps:
        step.context.append(llm_types.Prompt_Tokens(step.tokens))
    return [context.candidates(count) for context in contexts]


def _vector(text: str) -> list[float]:
    counts = [0.0] * DIMENSIONS
    for word in re.findall(r"\w+", text.casefold()) or [""]:
        counts[zlib.crc32(word.encode()) % DIMENSIONS] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]
