"""Messages from dicts: our own, after a trip through JSON, and OpenAI's."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._errors import InvalidInputError
from wasmllm_sdk.llm._messages import Image, Message, ToolCall

_THOUGHTS = ("thought", "reasoning_content", "reasoning")
_READ = frozenset({"role", "content", "tool_calls", "tool_call_id", *_THOUGHTS})
_PASSED_OVER = frozenset({"name", "refusal", "annotations"})
"""OpenAI's clients keep these in a message, and no model here reads them."""


def as_message(message: object) -> Message:
    """Its parts and calls may still be dicts, as they are in `Message(**stored)`."""
    if isinstance(message, Message):
        return message
    if not isinstance(message, Mapping) or not {"role"} < message.keys():
        raise InvalidInputError(
            "each message must be a Message, or a dict with the keys `role` and `content`"
        )
    for key, value in message.items():
        if value is not None and key not in _READ | _PASSED_OVER:
            raise InvalidInputError(
                f"a message cannot have the key {key!r:.40}; beside `role` and `content`, it may "
                "have `tool_calls`, `tool_call_id` and `thought`"
            )
    content, calls = message.get("content"), message.get("tool_calls") or ()
    return Message(
        message["role"],
        "" if content is None and calls else content,  # type: ignore[arg-type]
        _values.items(calls, "a message's tool_calls"),
        message.get("tool_call_id"),
        next(filter(None, map(message.get, _THOUGHTS)), ""),
    )


def as_part(part: Any) -> Any:
    match part:
        case {"type": "text", "text": text}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            kind, _, data = url.partition(";base64,")
            try:
                if kind.startswith("data:") and data:
                    return Image(base64.b64decode(data))
            except ValueError:
                pass
            raise InvalidInputError("an image's URL must be `data:` and base64; fetch it first")
        case {}:
            raise InvalidInputError("a part of a message must have the type `text` or `image_url`")
    return part


def as_call(call: object) -> ToolCall:
    match call:
        case ToolCall():
            return call
        case {"id": id, "function": {"name": name, "arguments": arguments}} | {
            "id": id,
            "name": name,
            "arguments": arguments,
        }:
            try:
                parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            except (ValueError, RecursionError):
                parsed = None
            if not isinstance(parsed, Mapping):
                raise InvalidInputError("a tool call's `arguments` must be a JSON object")
            return ToolCall(id, name, parsed)
    raise InvalidInputError(
        "a tool call must have an `id`, and a `name` and `arguments` beside it or in its `function`"
    )
