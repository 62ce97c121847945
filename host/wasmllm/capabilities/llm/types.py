"""`wasmllm:llm/types`: errors, chats and prompts."""

import base64
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from wasmllm.capabilities.llm.access import Access, size_of
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message, Prompt, Text, Tokens, Tool, ToolCall, Usage
from wasmllm.sandbox import Interface, Record, Variant

MAX_CHAT_BYTES = 32 << 20
TOKEN_BYTES = 40
"""What an id takes in a list or a tuple."""
_PART_BYTES = 256
"""What a message, or a part of one, takes beside its text."""
_PIECE_CHARACTERS = 1 << 16


class Failure:
    """The resource `error`. It keeps no exception, whose frames would hold the guest's input."""

    def __init__(self, error: InferenceError) -> None:
        self._kind, self._message, self._retry_after = error.kind, error.message, error.retry_after

    def kind(self) -> str:
        return self._kind.value

    def message(self) -> str:
        return self._message

    def retry_after(self) -> float | None:
        return self._retry_after


@dataclass(slots=True)
class _Draft:
    role: str
    tool_call_id: str | None = None
    content: list[str | Image] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    thought: list[str] = field(default_factory=list)

    def build(self) -> Message:
        content, calls, thought = tuple(self.content), tuple(self.tool_calls), "".join(self.thought)
        return Message(self.role, content, calls, self.tool_call_id, thought)


class ChatBuilder:
    def __init__(self, access: Access) -> None:
        self._charge = access.guest.charge()
        self._drafts: list[_Draft] = []
        self._tools: list[Tool] = []
        self._settings: dict[str, Any] = {}

    def add_message(self, role: str) -> None:
        self._keep(role)
        self._drafts.append(_Draft(role))

    def add_tool_result(self, call_id: str) -> None:
        self._keep(call_id)
        self._drafts.append(_Draft("tool", call_id))

    def add_text(self, text: str) -> None:
        draft = self._last()
        self._keep(text)
        draft.content.append(text)

    def add_image(self, encoded: str) -> None:
        draft = self._last()
        try:
            data = decode_base64(encoded)
        except ValueError:
            raise InferenceError(
                ErrorKind.INVALID_INPUT,
                "the image is not valid base64; encode the file's bytes, without line breaks",
            ) from None
        self._keep(data)
        draft.content.append(Image(data))

    def add_tool_call(self, call: Record) -> None:
        draft = self._last()
        self._keep(call.id, call.name, call.arguments)
        draft.tool_calls.append(ToolCall(call.id, call.name, call.arguments))

    def add_thought(self, text: str) -> None:
        draft = self._last()
        self._keep(text)
        draft.thought.append(text)

    def add_tool(self, name: str, description: str, parameters: str) -> None:
        self._keep(name, description, parameters)
        self._tools.append(Tool(name, description, parameters))

    def add_strict_tool(self, name: str, description: str, parameters: str) -> None:
        self._keep(name, description, parameters)
        self._tools.append(Tool(name, description, parameters, strict=True))

    def set_tool_choice(self, choice: Literal["auto", "required", "none"]) -> None:
        self._settings["tool_choice"] = choice

    def set_parallel_tool_calls(self, allowed: bool) -> None:
        self._settings["parallel_tool_calls"] = allowed

    def set_thinking(self, enabled: bool) -> None:
        self._settings["thinking"] = enabled

    def set_template_arguments(self, arguments: str) -> None:
        self._keep(arguments)
        self._settings["template_arguments"] = arguments

    def set_continue_final_message(self, enabled: bool) -> None:
        self._settings["continue_final_message"] = enabled

    def close(self) -> None:
        self._charge.close()

    def build(self) -> Chat:
        messages = tuple(draft.build() for draft in self._drafts)
        return Chat(messages, tuple(self._tools), **self._settings)

    def _last(self) -> _Draft:
        if not self._drafts:
            raise InferenceError(
                ErrorKind.INVALID_INPUT, "the chat has no message yet; call `add-message` first"
            )
        return self._drafts[-1]

    def _keep(self, *parts: str | bytes) -> None:
        size = self._charge.size + _PART_BYTES + size_of(parts)
        if size > MAX_CHAT_BYTES:
            raise InferenceError(
                ErrorKind.TOO_LONG,
                f"the chat would take {size} bytes, and the limit is {MAX_CHAT_BYTES}; "
                "send fewer or smaller images and messages",
            )
        self._charge.resize(size)


class Types:
    def __init__(self, access: Access) -> None:
        self._access = access

    def new_chat(self) -> ChatBuilder:
        return ChatBuilder(self._access)


def prompt_size(prompt: Prompt) -> int:
    """Roughly what a prompt takes of the host's memory."""
    match prompt:
        case Text(text):
            return size_of([text])
        case Tokens(ids):
            return TOKEN_BYTES * len(ids)
        case Chat(messages, tools):
            parts = [part for message in messages for part in message.content]
            calls = [call for message in messages for call in message.tool_calls]
            return _PART_BYTES * len(messages) + size_of(
                [
                    *(part.data if isinstance(part, Image) else part for part in parts),
                    *(text for m in messages for text in (m.role, m.tool_call_id, m.thought)),
                    prompt.template_arguments,
                    *(text for call in calls for text in astuple(call)),
                    *(text for tool in tools for text in astuple(tool)),
                ]
            )


def read_prompt(prompt: Variant) -> Prompt:
    match prompt.case:
        case "text":
            return Text(prompt.value)
        case "tokens":
            return Tokens(tuple(prompt.value))
        case _:
            builder: ChatBuilder = prompt.value
            return builder.build()


def decode_base64(text: str) -> bytes:
    """In pieces, between which other threads get the GIL. Raises ValueError."""
    if text.find("=", 0, -2) >= 0:
        raise ValueError("padding before the end")
    starts = range(0, len(text), _PIECE_CHARACTERS)
    return b"".join(
        base64.b64decode(text[start : start + _PIECE_CHARACTERS], validate=True) for start in starts
    )


def usage_record(usage: Usage) -> dict[str, int]:
    return {
        "prompt_token_count": usage.prompt_tokens,
        "generated_token_count": usage.generated_tokens,
    }


def interface(name: str, host: type, **resources: type) -> Interface:
    errors: dict[type[Exception], Any] = {InferenceError: Failure}
    return Interface(f"wasmllm:llm/{name}@0.1.0", host=host, resources=resources, errors=errors)


TYPES = interface("types", Types, error=Failure, chat=ChatBuilder)
