"""The limits on a request that need no model to check, the same on every back end."""

import json
import math
import re
from collections.abc import Collection, Sized
from typing import Any

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    DetokenizeRequest,
    EmbedRequest,
    EvaluateRequest,
    GenerateRequest,
    JsonSchema,
    Options,
    Prompt,
    Regex,
    Request,
    RerankRequest,
    Text,
    TokenizeRequest,
    Tokens,
)
from wasmllm.ledger import RETRY_SECONDS

BYTES_PER_TOKEN = 4
"""The guess by which a text is reserved for, before a model has counted it."""

MAX_PROMPT_BYTES = 4 << 20
MAX_PROMPT_TOKENS = 4 << 20
MAX_DETOKENIZED = 1 << 20
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_CONSTRAINT_BYTES = 256 << 10
MAX_TEMPLATE_ARGUMENTS_BYTES = 256 << 10
MAX_CHOICES = 4096
MAX_STOPS = 64
MAX_BANNED_WORDS = 256
MAX_PHRASE_BYTES = 256
MAX_LOGIT_BIASES = 4096
MAX_ALTERNATIVES = 64
MAX_TEXTS = 8192
MAX_TEXTS_BYTES = 16 << 20
MAX_QUERIES = 256
MAX_CANDIDATES = 1024

_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def check(request: Request[Any]) -> int:
    """Returns a guess at the prompt tokens that it will be charged for."""
    match request:
        case GenerateRequest():
            _check_generation(request)
            return max(0, check_prompt(request.prompt) - request.paid_tokens)
        case EmbedRequest():
            return _check_texts(request.texts)
        case RerankRequest():
            return _check_texts(request.documents, request.query)
        case EvaluateRequest():
            _check_evaluation(request)
            return request.unpaid_tokens
        case TokenizeRequest():
            check_prompt(request.prompt)
        case DetokenizeRequest():
            _within("the number of tokens", len(request.tokens), 0, MAX_DETOKENIZED)
        case _:
            raise TypeError(f"{type(request).__name__} has no limits; give it some here")
    return 0


def check_message_count(messages: Sized) -> None:
    """For a caller too, ahead of its work on each. So is `check_text_count`."""
    _within("the number of messages", len(messages), 1, MAX_MESSAGES)


def check_text_count(texts: Sized) -> None:
    _within("the number of texts", len(texts), 0, MAX_TEXTS)


def template_arguments(text: str) -> dict[str, Any]:
    _check_bytes("the template arguments", [text], MAX_TEMPLATE_ARGUMENTS_BYTES)
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise _invalid("the template arguments are not a JSON object; send one")
    return arguments


def overloaded(request: Request[Any], places: int) -> InferenceError:
    message = f"`{request.model}` is at its `max_concurrent_requests` of {places}; try again"
    return InferenceError(ErrorKind.OVERLOADED, message, RETRY_SECONDS)


def shutting_down() -> InferenceError:
    return InferenceError(ErrorKind.RUNTIME, "the host is shutting down; try another")


def _check_generation(request: GenerateRequest) -> None:
    options = request.options
    _check_sampling(options)
    _check_phrases("stop strings", options.stop, MAX_STOPS)
    _check_phrases("banned words", options.banned_words, MAX_BANNED_WORDS)
    match options.constraint:
        case JsonSchema(source) | Regex(source):
            _check_bytes("the constraint", [source], MAX_CONSTRAINT_BYTES)
        case Choices(choices):
            _within("the number of choices", len(choices), 1, MAX_CHOICES)
            _check_bytes("the list of choices", choices, MAX_CONSTRAINT_BYTES)


def check_prompt(prompt: Prompt) -> int:
    """Returns a guess at its tokens."""
    match prompt:
        case Tokens(ids):
            _within("the number of tokens", len(ids), 0, MAX_PROMPT_TOKENS)
            return len(ids)
        case Text(text):
            what, texts = "the prompt", [text]
        case Chat():
            check_message_count(prompt.messages)
            _check_tools(prompt)
            _check_final_message(prompt)
            template_arguments(prompt.template_arguments)
            what, texts = "the chat", list(prompt.texts())
    return _check_bytes(what, texts, MAX_PROMPT_BYTES, ErrorKind.TOO_LONG) // BYTES_PER_TOKEN


def _check_texts(texts: Collection[str], query: str = "") -> int:
    """Returns a guess at their tokens, with the query once for each."""
    check_text_count(texts)
    paired = [part for text in texts for part in (query, text)]
    size = _check_bytes("the list of texts", paired, MAX_TEXTS_BYTES, ErrorKind.TOO_LONG)
    return size // BYTES_PER_TOKEN


def _check_evaluation(request: EvaluateRequest) -> None:
    queries = request.queries
    _within("the number of contexts in one call", len(queries), 1, MAX_QUERIES)
    _within("the number of tokens", sum(q.length for q in queries), 0, MAX_PROMPT_TOKENS)
    for query in queries:
        if not query.tokens:
            raise _invalid("the context is empty; append something to it first")
        _within("the number of candidates", query.candidates, 0, MAX_CANDIDATES)
        _within("the number of scored tokens", query.scored, 0, query.length - 1)


def _check_sampling(options: Options) -> None:
    _within("max-tokens", options.max_tokens or 0, 0, math.inf)
    _within("the thinking budget", options.thinking_budget or 0, 0, math.inf)
    _within("temperature", options.temperature, -1e6, 1e6)
    _within("top-k", options.top_k, 0, math.inf)
    _within("top-p", options.top_p, 0, 1)
    _within("min-p", options.min_p, 0, 1)
    _within("the repeat penalty's token count", options.repeat_last_n, 0, math.inf)
    _within("the repeat penalty", options.repeat_penalty, 0.01 if options.repeat_last_n else 0, 100)
    _within("the presence penalty", options.presence_penalty, -100, 100)
    _within("the frequency penalty", options.frequency_penalty, -100, 100)
    _within("the number of alternatives", options.logprobs or 0, 0, MAX_ALTERNATIVES)
    _within("the number of logit biases", len(options.logit_bias), 0, MAX_LOGIT_BIASES)
    for _, bias in options.logit_bias:
        _within("a logit bias", bias, -math.inf, 1e6)


def _check_phrases(what: str, phrases: Collection[str], limit: int) -> None:
    _within(f"the number of {what}", len(phrases), 0, limit)
    for phrase in phrases:
        if not _check_bytes(f"one of the {what}", [phrase], MAX_PHRASE_BYTES):
            raise _invalid(f"one of the {what} is empty; leave it out")


def _check_tools(chat: Chat) -> None:
    _within("the number of tools", len(chat.tools), int(chat.tool_choice == "required"), MAX_TOOLS)
    names = [tool.name for tool in chat.tools]
    if not all(map(_TOOL_NAME.fullmatch, names)):
        raise _invalid("a tool's name must be 1 to 128 letters, digits, `_`, `-` or `.`; rename it")
    if len(set(names)) < len(names):
        raise _invalid("two tools have the same name; rename one")
    _check_bytes("the tools' schemas", [t.parameters for t in chat.tools], MAX_CONSTRAINT_BYTES)


def _check_final_message(chat: Chat) -> None:
    last = chat.messages[-1]
    if chat.continue_final_message and (last.role != "assistant" or last.tool_calls):
        raise _invalid(
            "only the assistant's text can be continued; end the chat with such a message, or "
            "leave out `continue_final_message`"
        )


def _check_bytes(
    what: str, texts: Collection[str], limit: int, kind: ErrorKind = ErrorKind.INVALID_INPUT
) -> int:
    size = sum(map(len, texts))
    try:
        if size <= limit and not all(map(str.isascii, texts)):  # That is known without reading.
            size = sum(len(text.encode()) for text in texts)
    except UnicodeEncodeError:
        raise _invalid(f"{what} holds half of a surrogate pair; send valid Unicode") from None
    if size > limit:
        raise InferenceError(kind, f"{what} has {size} bytes or more; shorten it to {limit}")
    return size


def _within(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        allowed = f"at least {low:.10g}" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        raise _invalid(f"{what} is {str(value)[:24]}; it must be {allowed}")


def _invalid(message: str) -> InferenceError:
    return InferenceError(ErrorKind.INVALID_INPUT, message)
