"""A chat's messages and tools, in OpenAI's API."""

import base64
from collections.abc import Iterable
from typing import Any

import msgspec

from wasmllm.config.compute import ServerKind
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message, Tool
from wasmllm.wire.openai import Called, Function, ImageUrl, Offer, Part, PastCall, Turn

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


def conversation(chat: Chat, kind: ServerKind) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": [_turn(message, kind) for message in chat.messages]}
    # Ollama would call a tool that it is shown, whatever `tool_choice` says.
    if chat.may_call_tools or (chat.tools and kind != "ollama"):
        body |= {"tools": [*map(_offer, chat.tools)], "tool_choice": chat.tool_choice}
        # Some of OpenAI's models refuse the parameter, and llama.cpp's default may be false.
        if not chat.parallel_tool_calls or kind == "llama.cpp":
            body["parallel_tool_calls"] = chat.parallel_tool_calls
    return body


def parsed_schema(source: str, what: str) -> Any:
    try:
        return msgspec.json.decode(source)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InferenceError(
            ErrorKind.INVALID_INPUT, f"{what} is not valid JSON ({error}); mend it"
        ) from None


def _offer(tool: Tool) -> Offer:
    parameters = parsed_schema(tool.parameters, f"`parameters` of the tool `{tool.name}`")
    return Offer("function", Function(tool.name, tool.description, parameters, tool.strict or None))


def _turn(message: Message, kind: ServerKind) -> Turn:
    calls = [PastCall(call.id, Called(call.name, call.arguments)) for call in message.tool_calls]
    turn = Turn(message.role, _content(message.content), calls or None, message.tool_call_id)
    # TGI reads calls only where there is no content, and then shows them to the model as JSON.
    if calls and not turn.content:
        turn.content = None
    elif calls and kind == "tgi":
        turn.content = _content([*message.content, "\n", msgspec.json.encode(calls).decode()])
    if kind in ("ollama", "vllm"):
        turn.reasoning = message.thought or None
    elif kind not in ("standard", "tgi"):
        turn.reasoning_content = message.thought or None
    return turn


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
