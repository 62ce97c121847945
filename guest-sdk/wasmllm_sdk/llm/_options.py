"""The keyword arguments of every call that generates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

from wasmllm_sdk._bindings.imports import llm_generation, llm_types
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import InvalidInputError
from wasmllm_sdk.llm._schema import json_schema


class Options(TypedDict, total=False):
    """How to generate. None means the default."""

    max_tokens: int | None
    """Default: 512."""
    temperature: float | None
    """Default: 0.8. Zero always takes the likeliest token."""
    top_k: int | None
    """Default: 40. Zero is off."""
    top_p: float | None
    """Default: 0.9. One is off."""
    min_p: float | None
    repeat_penalty: float | None
    """Default: 1, which is off."""
    repeat_last_n: int | None
    """How many of the last tokens the repeat penalty looks at. Default: 64."""
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    banned_words: str | Sequence[str] | None
    seed: int | None
    stop: str | Sequence[str] | None
    timeout: float | None
    """Seconds from the start, after which a read that would wait raises `TimedOutError`."""
    logprobs: int | None
    """Report each token's log-probability, with this many of the likeliest alternatives."""
    json_schema: Mapping[str, Any] | type | str | None
    """The text fits this schema, given as a dict, a dataclass or JSON text."""
    regex: str | None
    choices: Sequence[str] | None
    thinking_budget: int | None
    """A chat's thought is closed after this many tokens, which count toward `max_tokens` too."""


class ChatOptions(Options, total=False):
    """What a chat takes beside them."""

    thinking: bool | None
    """Whether a model that can think does. Default: the host's setting, or the model's own."""
    template_arguments: Mapping[str, Any] | None
    """More variables for the model's template."""
    parallel_tool_calls: bool | None
    """Default: True. False ends the answer with its first call."""
    continue_final_message: bool | None
    """The last message is the assistant's, and the answer is the rest of it."""


def configure_chat(chat: llm_types.Chat, options: ChatOptions) -> Options:
    """Returns the options that are not the chat's."""
    rest: Any = dict(options)
    for name in ChatOptions.__optional_keys__ - Options.__optional_keys__:
        if (value := rest.pop(name, None)) is not None:
            convert = _values.json_object if name == "template_arguments" else _values.switch
            getattr(chat, f"set_{name}")(convert(value, name))
    return cast(Options, rest)


def host_options(options: Options) -> llm_generation.Options:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"there is no option {min(unknown)!r}; the options are {known}")
    if len(given.keys() & {"json_schema", "regex", "choices"}) > 1:
        raise InvalidInputError("give only one of json_schema, regex and choices")
    built = llm_generation.Options()
    for name, value in given.items():
        getattr(built, f"set_{name}")(_host_value(name, value))
    return built


def _host_value(name: str, value: Any) -> object:
    match name:
        case "max_tokens" | "top_k" | "repeat_last_n" | "logprobs" | "thinking_budget":
            return _values.unsigned(value, name)
        case "seed":
            return _values.unsigned(value, name, bits=64)
        case "stop" | "banned_words" | "choices":
            return _values.texts(value, name)
        case "logit_bias":
            return [
                (_values.unsigned(token, "a token id"), _values.real(bias, "a bias"))
                for token, bias in value.items()
            ]
        case "json_schema" if not isinstance(value, str):
            return json.dumps(dict(value) if isinstance(value, Mapping) else json_schema(value))
        case "json_schema" | "regex":
            return _values.text(value, name)
        case _:
            return _values.real(value, name)
