"""Prompts as the host takes them."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Literal

from wasmllm_sdk._bindings.imports import llm_types
from wasmllm_sdk.llm import _values
from wasmllm_sdk.llm._dicts import as_call, as_message, as_part
from wasmllm_sdk.llm._errors import InvalidInputError
from wasmllm_sdk.llm._messages import Image, Message, Messages, user
from wasmllm_sdk.llm._tools import Tools, as_tool

Prompt = str | Sequence[int] | Messages
"""Text, token ids, or messages for the model's chat template."""

ToolChoice = Literal["auto", "required", "none"]


def host_prompt(prompt: Prompt) -> llm_types.Prompt:
    if isinstance(prompt, str):
        return llm_types.Prompt_Text(_values.text(prompt, "the prompt"))
    if isinstance(prompt, bytes | bytearray):
        raise InvalidInputError("the prompt is bytes; decode it to a string")
    listed = _values.items(prompt, "a prompt that is not a string")
    if listed and isinstance(listed[0], Message | Mapping):
        return host_chat(listed)
    return llm_types.Prompt_Tokens(_values.token_ids(listed))


def host_chat(
    messages: str | Messages, tools: Tools = (), tool_choice: ToolChoice = "auto"
) -> llm_types.Prompt_Chat:
    if tool_choice not in ("auto", "required", "none"):
        raise InvalidInputError(
            f"tool_choice must be 'auto', 'required' or 'none', not {tool_choice!r:.40}"
        )
    chat = llm_types.Chat()
    listed = [user(messages)] if isinstance(messages, str) else _values.items(messages, "messages")
    for message in listed:
        _add_message(chat, as_message(message))
    for tool in map(as_tool, tools):
        add = chat.add_strict_tool if tool.strict else chat.add_tool
        add(
            _values.text(tool.name, "a tool's name"),
            _values.text(tool.description, "a tool's description"),
            json.dumps(tool.parameters),
        )
    if tools:
        chat.set_tool_choice(llm_types.ToolChoice[tool_choice.upper()])
    elif tool_choice == "required":
        raise InvalidInputError("tool_choice is 'required', but no tools are offered")
    return llm_types.Prompt_Chat(chat)


def _add_message(chat: llm_types.Chat, message: Message) -> None:
    if message.tool_call_id is None:
        chat.add_message(_values.text(message.role, "a message's role"))
    else:
        chat.add_tool_result(_values.text(message.tool_call_id, "a tool call's id"))
    if message.thought:
        chat.add_thought(_values.text(message.thought, "a message's thought"))
    content = message.content
    for part in map(as_part, content) if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Image):
            chat.add_image(base64.b64encode(part.data).decode())
        else:
            chat.add_text(_values.text(part, "a message's content"))
    for call in map(as_call, message.tool_calls):
        chat.add_tool_call(
            llm_types.ToolCall(
                _values.text(call.id, "a tool call's id"),
                _values.text(call.name, "a tool call's name"),
                json.dumps(call.arguments),
            )
        )
