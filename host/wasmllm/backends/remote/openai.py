"""Requests in OpenAI's API, with the additions of the servers that we know."""

import base64
import functools
from collections.abc import Iterable
from typing import Any

import msgspec

from wasmllm.backends.checks import check_prompt
from wasmllm.backends.remote.client import Post
from wasmllm.backends.remote.openai_replies import read_embeddings, read_generation, read_ranking
from wasmllm.backends.remote.options import OptionFilter
from wasmllm.config.compute import RemoteServer, ServerKind
from wasmllm.config.models import ModelSettings
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import (
    Chat,
    Choices,
    EmbedRequest,
    GenerateRequest,
    Image,
    JsonSchema,
    Message,
    Options,
    Regex,
    Request,
    RerankRequest,
    Text,
    Tokens,
    Tool,
)
from wasmllm.wire.openai import Called, Function, ImageUrl, Offer, Part, PastCall, Turn

_STANDARD = (
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "logit_bias",
    "logprobs",
    "json_schema",
)
_SAMPLERS = ("top_k", "min_p", "repeat_penalty")
_ADDITIONS: dict[ServerKind, tuple[str, ...]] = {
    "standard": (),
    "llama.cpp": (*_SAMPLERS, "choices"),
    "vllm": (*_SAMPLERS, "choices", "regex", "banned_words"),
    "wasmllm": (*_SAMPLERS, "choices", "regex", "banned_words"),
}
_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_MAX_INT32 = (1 << 31) - 1

Json = dict[str, Any]


class OpenAiProtocol:
    title = "OpenAI's API"

    def __init__(self, server: RemoteServer) -> None:
        self._kind = server.server
        self._filter = OptionFilter(server, self.title, (*_STANDARD, *_ADDITIONS[self._kind]))

    def prepare(self, request: Request[Any], settings: ModelSettings) -> Post:
        body: Json = {"model": settings.remote_name or request.model}
        match request:
            case EmbedRequest(texts=texts):
                body |= {"input": texts, "encoding_format": "float"}
                return Post("/v1/embeddings", body, functools.partial(read_embeddings, texts))
            case RerankRequest(query=query, documents=documents) if self._kind != "standard":
                body |= {"query": query, "documents": documents, "top_n": len(documents)}
                return Post("/v1/rerank", body, functools.partial(read_ranking, documents))
            case RerankRequest():
                raise self._filter.refuse(request.model, "reranking")
            # A context must learn the ids of what was generated, and this API does not tell them.
            case GenerateRequest() if not (request.affinity and isinstance(request.prompt, Tokens)):
                return self._generation(request, settings, body)
        raise self._filter.refuse(request.model, "contexts or calls on the tokenizer")

    def _generation(self, request: GenerateRequest, settings: ModelSettings, body: Json) -> Post:
        prompt, options = request.prompt, request.options
        default = "chat" if self._kind == "standard" else "raw"
        if isinstance(prompt, Text) and (settings.prompt_format or default) == "chat":
            prompt = Chat((Message("user", (prompt.text,)),))
        chosen = self._filter.select(request.model, options)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= self._sampling(options, chosen)
        limit = None if options.max_tokens is None else min(options.max_tokens, _MAX_INT32)
        # With no alternatives, some servers send no log-probabilities at all.
        alternatives = None if options.logprobs is None else max(1, options.logprobs)
        if isinstance(prompt, Chat):
            path = "/v1/chat/completions"
            body |= _chat(prompt) | self._constraint(options)
            if limit is not None:
                body["max_completion_tokens" if self._kind == "standard" else "max_tokens"] = limit
            if alternatives:
                body |= {"logprobs": True, "top_logprobs": alternatives}
        else:
            path = "/v1/completions"
            if options.constraint and self._kind == "standard":
                raise self._filter.refuse(request.model, "a schema for raw text", "use chat")
            text = prompt.text if isinstance(prompt, Text) else prompt.ids
            body |= {"prompt": text, "max_tokens": limit} | self._constraint(options, raw=True)
            if alternatives:
                body["logprobs"] = alternatives
        guess = check_prompt(prompt)
        return Post(path, body, functools.partial(read_generation, guess, options.logprobs))

    def _sampling(self, options: Options, chosen: set[str]) -> Json:
        """Servers have defaults of their own, so a neutral value is sent as well."""
        body: Json = {"temperature": max(0.0, options.temperature), "top_p": options.top_p}
        for name in chosen & {"presence_penalty", "frequency_penalty", "stop"}:
            body[name] = getattr(options, name)
        if options.top_p == 0:  # Which vLLM refuses; it means the best token alone.
            body |= {"temperature": 0.0, "top_p": 1.0}
        if "seed" in chosen and options.seed is not None:
            body["seed"] = (options.seed + (1 << 63)) % (1 << 64) - (1 << 63)
        if "logit_bias" in chosen:
            # JSON has no infinity; in this API, -100 bans a token.
            body["logit_bias"] = {str(id): max(bias, -100) for id, bias in options.logit_bias}
        if "banned_words" in chosen:
            body["bad_words"] = options.banned_words
        if self._kind == "standard":
            return body
        body["top_k"] = min(options.top_k, _MAX_INT32) if "top_k" in chosen else 0
        body["min_p"] = options.min_p if "min_p" in chosen else 0.0
        penalty = options.repeat_penalty if "repeat_penalty" in chosen else 1.0
        if self._kind == "vllm":
            return body | {"repetition_penalty": penalty}
        window = min(options.repeat_last_n, _MAX_INT32)
        if self._kind == "llama.cpp" and not window:
            return body | {"repeat_penalty": 1.0}  # Its window also bounds the other penalties.
        return body | {"repeat_penalty": penalty, "repeat_last_n": window}

    def _constraint(self, options: Options, raw: bool = False) -> Json:
        match options.constraint:
            case JsonSchema(source):
                schema = _schema(source, "the JSON Schema")
                if raw and self._kind == "llama.cpp":
                    return {"json_schema": schema}
                named = {"name": "answer", "schema": schema, "strict": True}
                return {"response_format": {"type": "json_schema", "json_schema": named}}
            case Choices(choices) if self._kind == "llama.cpp":
                return {"grammar": f"root ::= {' | '.join(map(_grammar_literal, choices))}"}
            case Choices(choices):
                return {"structured_outputs": {"choice": choices}}
            case Regex(pattern):
                return {"structured_outputs": {"regex": pattern}}
        return {}


def _chat(chat: Chat) -> Json:
    body: Json = {"messages": [_turn(message) for message in chat.messages]}
    if chat.tools:
        body["tool_choice"] = chat.tool_choice
        body["tools"] = [
            Offer("function", Function(tool.name, tool.description, _parameters(tool)))
            for tool in chat.tools
        ]
    return body


def _parameters(tool: Tool) -> Any:
    return _schema(tool.parameters, f"`parameters` of the tool `{tool.name}`")


def _turn(message: Message) -> Turn:
    calls = [PastCall(call.id, Called(call.name, call.arguments)) for call in message.tool_calls]
    return Turn(message.role, _content(message.content), calls or None, message.tool_call_id)


def _content(parts: Iterable[str | Image]) -> str | list[Part]:
    if not any(isinstance(part, Image) for part in parts):
        return "".join(map(str, parts))
    return [
        Part("text", part) if isinstance(part, str) else Part("image_url", image_url=_url(part))
        for part in parts
    ]


def _url(image: Image) -> ImageUrl:
    for start, kind in _IMAGE_TYPES.items():
        if image.data.startswith(start):
            return ImageUrl(f"data:image/{kind};base64,{base64.b64encode(image.data).decode()}")
    raise InferenceError(
        ErrorKind.INVALID_INPUT, "an image is not a PNG, JPEG, WebP or GIF file; convert it"
    )


def _schema(source: str, what: str) -> object:
    try:
        return msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InferenceError(
            ErrorKind.INVALID_INPUT, f"{what} is not valid JSON ({error}); mend it"
        ) from None


def _grammar_literal(text: str) -> str:
    return '"' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'
