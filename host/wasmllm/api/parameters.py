"""The bodies of OpenAI's two ways to generate. An unknown parameter is refused, as it is there."""

import base64
import binascii
import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from wasmllm import inference
from wasmllm.api.errors import invalid, unsupported
from wasmllm.inference import Chat, Choices, Constraint, Image, JsonSchema, Options, Regex
from wasmllm.wire.openai import Count, Function, Offer, Part, Turn

MAX_CHOICES = 128
_BANNED = -100
_ANY_OBJECT = '{"type": "object"}'
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'
_EVERYTHING = 1 << 31


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(_Strict):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None


class Parameters(_Strict, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | tuple[str, ...] | None = None
    response_format: _ResponseFormat | None = None
    # Additions, under the names that vLLM and llama.cpp gave them.
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 32)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Count | None = None
    bad_words: tuple[str, ...] | None = None
    structured_outputs: _StructuredOutputs | None = None
    user: str | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _options(self, max_tokens: int | None, logprobs: int | None) -> Options:
        given = {
            name: value
            for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
            if (value := getattr(self, name)) is not None
        }
        penalty = self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty
        if penalty is not None:
            window = _EVERYTHING if self.repeat_last_n is None else self.repeat_last_n
            given |= {"repeat_penalty": penalty, "repeat_last_n": window}
        biases = (self.logit_bias or {}).items()
        return Options(
            **given,
            max_tokens=max_tokens,
            top_k=max(0, self.top_k or 0),
            logit_bias=tuple((id, bias if bias > _BANNED else -math.inf) for id, bias in biases),
            banned_words=self.bad_words or (),
            seed=self.seed,
            stop=(self.stop,)
            if self.stop and isinstance(self.stop, str)
            else tuple(self.stop or ()),
            logprobs=logprobs,
            constraint=self._constraint(),
        )

    def _constraint(self) -> Constraint | None:
        found: list[Constraint] = []
        match self.response_format:
            case _ResponseFormat("json_schema", _NamedSchema(dict(schema))):
                found.append(JsonSchema(_text(schema)))
            case _ResponseFormat("json_schema"):
                raise invalid("response_format", "has no `json_schema.schema`; add it")
            case _ResponseFormat("json_object"):
                found.append(JsonSchema(_ANY_OBJECT))
        if outputs := self.structured_outputs:
            found += [] if outputs.json is None else [JsonSchema(_text(outputs.json))]
            found += [] if outputs.regex is None else [Regex(outputs.regex)]
            found += [] if outputs.choice is None else [Choices(outputs.choice)]
        if len(found) > 1:
            raise invalid("structured_outputs", "makes more than one constraint; keep one")
        return found[0] if found else None


class CompletionParameters(Parameters, kw_only=True):
    prompt: str | list[str | Count | tuple[Count, ...]]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def options(self) -> Options:
        refused = {"echo": self.echo, "suffix": self.suffix}
        refused["best_of"] = (self.best_of or 1) > (self.n or 1)
        if name := next(filter(refused.get, refused), None):
            raise unsupported(name)
        return self._options(self.max_tokens, self.logprobs)

    def prompts(self) -> list[inference.Prompt]:
        items = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        ids = tuple(item for item in items if isinstance(item, int))
        if len(ids) == len(items):
            return [inference.Tokens(ids)]
        if ids or len(items) * (self.n or 1) > MAX_CHOICES:
            raise invalid("prompt", f"must be one prompt, or a list for {MAX_CHOICES} choices")
        return [
            inference.Text(item) if isinstance(item, str) else inference.Tokens(item)
            for item in items
            if not isinstance(item, int)
        ]


class ChatParameters(Parameters, kw_only=True):
    messages: list[Turn]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: list[Offer] | None = None
    tool_choice: Literal["auto", "required", "none"] | Offer | None = None
    parallel_tool_calls: bool | None = None
    modalities: list[Literal["text"]] | None = None
    # None of these can change an answer.
    store: bool | None = None
    metadata: object = None
    prediction: object = None
    service_tier: object = None
    safety_identifier: object = None
    prompt_cache_key: object = None
    prompt_cache_options: object = None
    prompt_cache_retention: object = None

    def options(self) -> Options:
        if self.store:
            raise unsupported("store")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true; add that")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return self._options(limit, (self.top_logprobs or 0) if self.logprobs else None)

    def prompts(self) -> list[inference.Prompt]:
        tools = tuple(_tool(tool.function) for tool in self.tools or ())
        chat = Chat(tuple(map(_message, self.messages)), tools)
        if not isinstance(choice := self.tool_choice or "auto", Offer):
            return [replace(chat, tool_choice=choice)]
        if not (named := tuple(tool for tool in tools if tool.name == choice.function.name)):
            raise invalid("tool_choice", "names a function that is not in `tools`; add it there")
        return [replace(chat, tools=named, tool_choice="required")]


def _tool(function: Function) -> inference.Tool:
    schema = _text(function.parameters) if function.parameters else _NO_ARGUMENTS
    return inference.Tool(function.name, function.description or "", schema)


def _message(message: Turn) -> inference.Message:
    content = message.content
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content or ()))
    calls = tuple(
        inference.ToolCall(call.id, call.function.name, call.function.arguments or "{}")
        for call in message.tool_calls or ()
    )
    return inference.Message(message.role, parts, calls, message.tool_call_id)


def _part(part: Part) -> str | Image:
    if part.type != "image_url":
        return part.text or part.refusal
    head, _, data = (part.image_url.url if part.image_url else "").partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        # Fetching it would let a client reach whatever this server can.
        raise unsupported("image_url", "send the image itself, as a base64 `data:` URL")
    try:
        return Image(base64.b64decode(data))
    except (binascii.Error, ValueError):
        raise invalid("image_url", "is not valid base64; encode the image again") from None


def _text(schema: dict[str, Any] | str) -> str:
    return schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
