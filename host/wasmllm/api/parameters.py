"""The bodies of OpenAI's completions and chats. An unknown parameter is refused, as it is there."""

import base64
import binascii
import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from wasmllm import inference
from wasmllm.api.errors import invalid, unsupported
from wasmllm.backends.checks import check_message_count
from wasmllm.inference import Chat, Choices, Constraint, Image, JsonSchema, Options, Regex
from wasmllm.wire.openai import EFFORT_BUDGETS, Count, Effort, Function, Offer, Part, Turn

MAX_CHOICES = 128
_BANNED = -100
_ANY_OBJECT = '{"type": "object"}'
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'
_EVERYTHING = 1 << 31

_Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Unread = Raw
"""A parameter that cannot change an answer here. It is skipped, and never built in memory."""
ABSENT = Raw(b"null")


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def constraint(self) -> Constraint | None:
        named = self.json_schema or _NamedSchema()
        return format_constraint(
            self.type, named.schema, named.strict, "response_format.json_schema"
        )


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Offer]


class _ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _Allowed | None = None


class _StructuredOutputs(_Strict):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: tuple[str, ...] | None = None


class Parameters(_Strict, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | tuple[str, ...] | None = None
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

    def _refuse(self, *names: str, remedy: str = "leave it out") -> None:
        for name in names:
            if (value := getattr(self, name)) and value != ABSENT:
                raise unsupported(name, remedy)

    def _options(
        self, max_tokens: int | None, logprobs: int | None, form: Constraint | None
    ) -> Options:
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
            constraint=self._constraint(form),
        )

    def _constraint(self, form: Constraint | None) -> Constraint | None:
        found = [form] if form else []
        if outputs := self.structured_outputs:
            found += [] if outputs.json is None else [JsonSchema(_text(outputs.json))]
            found += [] if outputs.regex is None else [Regex(outputs.regex)]
            found += [] if outputs.choice is None else [Choices(outputs.choice)]
        if len(found) > 1:
            raise invalid("structured_outputs", "makes more than one constraint; keep one")
        return found[0] if found else None


class CompletionParameters(Parameters, kw_only=True):
    prompt: str | list[str | Count | tuple[Count, ...]]
    n: _Choices | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def options(self) -> Options:
        self._refuse("echo", "suffix")
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported("best_of")
        form = self.response_format.constraint() if self.response_format else None
        return self._options(self.max_tokens, self.logprobs, form)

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


class Conversing(Parameters, kw_only=True):
    """What chats and responses have in common."""

    top_logprobs: Count | None = None
    parallel_tool_calls: bool | None = None
    moderation: Raw = ABSENT
    # Additions, under vLLM's names.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    thinking_token_budget: Count | None = None

    store: bool | None = None
    service_tier: Unread = ABSENT
    safety_identifier: Unread = ABSENT
    prompt_cache_key: Unread = ABSENT
    prompt_cache_options: Unread = ABSENT
    prompt_cache_retention: Unread = ABSENT

    def _budgeted(self, options: Options, effort: Effort | None) -> Options:
        if self.thinking_token_budget is not None:
            return replace(options, thinking_budget=self.thinking_token_budget)
        if effort is None or effort == "none":
            return options
        budget = EFFORT_BUDGETS[effort]
        return replace(options, thinking_budget=budget, unchosen=frozenset(["thinking_budget"]))

    def _chat(
        self,
        messages: Iterable[inference.Message],
        tools: Iterable[Function],
        effort: Effort | None,
    ) -> Chat:
        self._refuse("moderation")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise unsupported("add_generation_prompt", "add `continue_final_message`")
        arguments = dict(self.chat_template_kwargs or {})
        thinking = None if effort is None else effort != "none"
        if isinstance(arguments.get("enable_thinking"), bool):
            thinking = arguments.pop("enable_thinking")
        return Chat(
            tuple(messages),
            tuple(map(_tool, tools)),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            thinking=thinking,
            template_arguments=_text(arguments) if arguments else "",
            continue_final_message=bool(self.continue_final_message),
        )


class ChatParameters(Conversing, kw_only=True):
    messages: list[Turn]
    n: _Choices | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    tools: list[Offer] | None = None
    tool_choice: Literal["auto", "required", "none"] | _ToolChoice | None = None
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = None
    audio: Raw = ABSENT
    web_search_options: Raw = ABSENT
    functions: Raw = ABSENT
    function_call: Raw = ABSENT

    metadata: Unread = ABSENT
    prediction: Unread = ABSENT
    verbosity: Unread = ABSENT

    def options(self) -> Options:
        self._refuse("audio", "web_search_options")
        self._refuse("functions", "function_call", remedy="use `tools` and `tool_choice`")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true; add that")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        form = self.response_format.constraint() if self.response_format else None
        options = self._options(limit, (self.top_logprobs or 0) if self.logprobs else None, form)
        return self._budgeted(options, self.reasoning_effort)

    def prompts(self) -> list[inference.Prompt]:
        check_message_count(self.messages)
        tools = (tool.function for tool in self.tools or ())
        chat = self._chat(map(_message, self.messages), tools, self.reasoning_effort)
        match self.tool_choice:
            case _ToolChoice("function", Function(name)):
                return [forcing(chat, name)]
            case _ToolChoice("allowed_tools", allowed_tools=_Allowed(mode, allowed)):
                return [allowing(chat, {tool.function.name for tool in allowed}, mode)]
            case _ToolChoice(kind):
                raise invalid("tool_choice", f"has no `{kind}`; add it")
            case choice:
                return [replace(chat, tool_choice=choice or "auto")]


def allowing(chat: Chat, names: Collection[str], mode: Literal["auto", "required"]) -> Chat:
    if not {tool.name for tool in chat.tools}.issuperset(names):
        raise invalid("tool_choice", "names a function that is not in `tools`; add it there")
    tools = tuple(tool for tool in chat.tools if tool.name in names)
    return replace(chat, tools=tools, tool_choice=mode)


def forcing(chat: Chat, name: str) -> Chat:
    return replace(allowing(chat, [name], "required"), parallel_tool_calls=False)


def format_constraint(
    kind: str, schema: dict[str, Any] | None, strict: bool | None, parameter: str
) -> Constraint | None:
    if kind != "json_schema":
        return JsonSchema(_ANY_OBJECT, strict=False) if kind == "json_object" else None
    if schema is None:
        raise invalid(parameter, "has no `schema`; add it")
    return JsonSchema(_text(schema), bool(strict))


def image_in(url: str) -> Image:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        # Fetching it would let a client reach whatever this server can.
        raise unsupported("image_url", "send the image itself, as a base64 `data:` URL")
    try:
        return Image(base64.b64decode(data))
    except (binascii.Error, ValueError):
        raise invalid("image_url", "is not valid base64; encode the image again") from None


def _tool(function: Function) -> inference.Tool:
    schema = _text(function.parameters) if function.parameters else _NO_ARGUMENTS
    return inference.Tool(function.name, function.description or "", schema, bool(function.strict))


def _message(message: Turn) -> inference.Message:
    content = message.content
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content or ()))
    calls = tuple(
        inference.ToolCall(call.id, call.function.name, call.function.arguments or "{}")
        for call in message.tool_calls or ()
    )
    thought = message.reasoning_content or message.reasoning or ""
    return inference.Message(message.role, parts, calls, message.tool_call_id, thought)


def _part(part: Part) -> str | Image:
    if part.type != "image_url":
        return part.text or part.refusal
    return image_in(part.image_url.url if part.image_url else "")


def _text(schema: dict[str, Any] | str) -> str:
    return schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
