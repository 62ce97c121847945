"""From messages and tools to the tokens that a model was trained to see for them."""

import functools
import json
from typing import Any

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message, Tool, ToolCall
from wasmllm.store.directory import ModelDirectory
from wasmllm.text.escaping import Escaper
from wasmllm.text.template import ChatTemplate
from wasmllm.text.tokenizer import Tokenizer
from wasmllm.text.tools import (
    DESCRIBED_SYNTAX,
    ToolSyntax,
    Turn,
    describe_tools,
    read_syntax,
    text_part,
)

ROLES = ("system", "user", "assistant", "tool")
"""Templates build control tokens out of roles, as in `<|{{ role }}|>`, so no other is let in."""

MAX_JSON_DEPTH = 100

_QUESTION = Message("user", ("probe question",))
_ANSWER = Message("assistant", ("probe answer",))
_TOOL = Tool(
    "probe_tool",
    "probe description",
    '{"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}',
)
_CALL = Message("assistant", (), (ToolCall("probecall", _TOOL.name, '{"a": 1}'),))
_RESULT = Message("tool", ("probe result",), tool_call_id="probecall")


class ChatFormat:
    """What a template can do is found by trying it, since its source follows no convention."""

    def __init__(
        self, directory: ModelDirectory, tokenizer: Tokenizer, end_tokens: frozenset[int]
    ) -> None:
        self._template = ChatTemplate(directory, tokenizer)
        self._escaper = Escaper(tokenizer, end_tokens)
        self._end_texts = [text for id in end_tokens if (text := tokenizer.raw.id_to_token(id))]
        self._takes_strings = True
        self._takes_strings = "probe question" in self._try(_QUESTION)

    @property
    def tool_syntax(self) -> ToolSyntax:
        return self._own_syntax or DESCRIBED_SYNTAX

    def render(self, chat: Chat) -> str:
        """The prompt as text, still escaped; `encode` finishes it."""
        turns = self._turns(chat.messages)
        tools = [] if chat.tool_choice == "none" else list(map(self._tool, chat.tools))
        uses_tools = tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        if uses_tools and self._own_syntax is None:
            turns, tools = describe_tools(turns, tools), []
        if any(turn["role"] == "system" for turn in turns) and not self._takes_system:
            turns = _without_system(turns)
        return self._template.render(self._shaped(turns), tools)

    def encode(self, rendered: str) -> list[int]:
        return self._escaper.encode(rendered)

    @functools.cached_property
    def _takes_system(self) -> bool:
        return "probe system" in self._try(Message("system", ("probe system",)), _QUESTION)

    @functools.cached_property
    def _own_syntax(self) -> ToolSyntax | None:
        """None unless the template shows tools, calls in JSON, and their results."""
        whole = self._try(_QUESTION, _CALL, _RESULT, tool=_TOOL)
        if _TOOL.description not in whole or "probe result" not in whole:
            return None
        with_call, with_text = (self._try(_QUESTION, last, tool=_TOOL) for last in (_CALL, _ANSWER))
        return read_syntax(with_call, with_text, _TOOL.name, self._end_texts)

    def _try(self, *messages: Message, tool: Tool | None = None) -> str:
        turns, tools = self._shaped(self._turns(messages)), [self._tool(tool)] if tool else None
        try:
            return self._template.render(turns, tools, add_generation_prompt=False)
        except InferenceError:
            return ""

    def _shaped(self, turns: list[Turn]) -> list[Turn]:
        """Content becomes one string, except with images or for a template that wants parts."""

        def shape(parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
            if self._takes_strings and all("text" in part for part in parts):
                return "\n".join(part["text"] for part in parts)
            return parts

        return [{**turn, "content": shape(turn["content"])} for turn in turns]

    def _turns(self, messages: tuple[Message, ...]) -> list[Turn]:
        escape = self._escaper.escape
        called: dict[str, str] = {}
        turns = []
        for message in messages:
            role = "system" if message.role == "developer" else message.role
            if role not in ROLES:
                raise _invalid(f"{role[:40]!r} is not a role; use one of {', '.join(ROLES)}")
            if message.tool_calls and role != "assistant":
                raise _invalid(f"a {role} message has tool calls; only the assistant makes them")
            parts = [
                {"type": "image"}
                if isinstance(part, Image)
                else text_part(escape(part, reasoning=role == "assistant"))
                for part in message.content
                if part
            ]
            turn: Turn = {"role": role, "content": parts or [text_part("")]}
            if message.tool_calls:
                turn["tool_calls"] = list(map(self._call, message.tool_calls))
                called |= {call.id: call.name for call in message.tool_calls}
            if message.tool_call_id is not None:
                turn["tool_call_id"] = escape(message.tool_call_id)
                if message.tool_call_id in called:
                    turn["name"] = escape(called[message.tool_call_id])
            turns.append(turn)
        return turns

    def _call(self, call: ToolCall) -> Any:
        arguments = _parse(call.arguments, f"the arguments of the call to {call.name[:64]!r}")
        function = self._escaper.escape_json({"name": call.name, "arguments": arguments})
        return {"id": self._escaper.escape(call.id), "type": "function", "function": function}

    def _tool(self, tool: Tool) -> Any:
        parameters = _parse(tool.parameters, f"the parameters of the tool {tool.name[:64]!r}")
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self._escaper.escape_json(function)}


def _without_system(turns: list[Turn]) -> list[Turn]:
    """For a template that refuses or drops system messages: they lead the next user message."""
    kept: list[Turn] = []
    waiting: list[dict[str, str]] = []
    for turn in turns:
        if turn["role"] == "system":
            waiting += turn["content"]
        elif turn["role"] == "user":
            kept.append({**turn, "content": waiting + turn["content"]})
            waiting = []
        else:
            kept.append(turn)
    return [*kept, {"role": "user", "content": waiting}] if waiting else kept


def _parse(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise _invalid(f"{what} are not valid JSON ({error}); send a JSON object") from None
    if not isinstance(value, dict):
        raise _invalid(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        nests = (item for item in level if isinstance(item, dict | list))
        level = [
            item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)
        ]
    if level:
        raise _invalid(f"{what} are nested more than {MAX_JSON_DEPTH} deep; flatten them")
    return value


def _invalid(message: str) -> InferenceError:
    return InferenceError(ErrorKind.INVALID_INPUT, message)
