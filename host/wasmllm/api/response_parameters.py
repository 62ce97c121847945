"""The body of `/v1/responses`, whose list of items becomes a chat."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from wasmllm.api.errors import invalid, unsupported
from wasmllm.api.parameters import (
    ABSENT,
    Conversing,
    Unread,
    allowing,
    forcing,
    format_constraint,
    image_in,
)
from wasmllm.backends.checks import MAX_MESSAGES
from wasmllm.inference import Chat, Image, Message, Options, ToolCall
from wasmllm.wire.openai import Count, Effort, Function

MAX_ITEMS = 4 * MAX_MESSAGES
"""A thought, a text and each call are items of one message."""
THOUGHT_PREFIX = "rs"
"""Of the id of an item of reasoning."""
_WHOLE_CONVERSATION = "nothing is stored here, so send the whole conversation in `input`"


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    """The fields of every type of item. A message may leave its type out."""

    type: str = "message"
    role: str | None = None
    id: str | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | list[_Part] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list[_Tool] | None = None


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: Effort | None = None
    summary: str | None = None


class ResponseParameters(Conversing, kw_only=True):
    input: str | tuple[_Item, ...] = ()
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "required", "none"] | _ToolChoice | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    previous_response_id: str | None = None
    conversation: Raw = ABSENT
    prompt: Raw = ABSENT
    background: bool | None = None

    access_programs: Unread = ABSENT
    background_options: Unread = ABSENT
    context_management: Unread = ABSENT
    image: Unread = ABSENT
    max_tool_calls: Unread = ABSENT
    storage_routing: Unread = ABSENT
    truncation: Unread = ABSENT

    @property
    def wants_summary(self) -> bool:
        return bool(self.reasoning and self.reasoning.summary)

    def options(self) -> Options:
        self._refuse("previous_response_id", "conversation", "prompt", remedy=_WHOLE_CONVERSATION)
        self._refuse("background")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs, form = (self.top_logprobs or 0) if has_logprobs else None, self._format
        constraint = format_constraint(form.type, form.schema, form.strict, "text.format")
        options = self._options(self.max_output_tokens, logprobs, constraint)
        return self._budgeted(options, self._effort)

    def chat(self) -> Chat:
        items = self.input
        items = (_Item(role="user", content=items),) if isinstance(items, str) else items
        if len(items) > MAX_ITEMS:
            raise invalid("input", f"has {len(items)} items; send at most {MAX_ITEMS}")
        first = [_Item(role="system", content=self.instructions)] if self.instructions else []
        tools = map(_function, self.tools or ())
        chat = self._chat(_messages([*first, *items]), tools, self._effort)
        match self.tool_choice:
            case _ToolChoice("function", name):
                return forcing(chat, name)
            case _ToolChoice(mode=mode, tools=allowed):
                return allowing(chat, {tool.name for tool in allowed or ()}, mode or "auto")
            case choice:
                return replace(chat, tool_choice=choice or "auto")

    def echo(self) -> dict[str, object]:
        """What a response repeats of its request."""
        return {
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": self.reasoning or _Reasoning(),
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "text": _Text(self._format),
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "top_p": 1.0 if self.top_p is None else self.top_p,
            "store": False,
            "truncation": "disabled",
        }

    @property
    def _effort(self) -> Effort | None:
        return self.reasoning.effort if self.reasoning else None

    @property
    def _format(self) -> _Format:
        return self.text.format if self.text and self.text.format else _Format("text")


@dataclass
class _Answer:
    """The items that follow each other in one turn of the assistant's."""

    thoughts: list[str] = field(default_factory=list)
    content: list[str | Image] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    refers_to_text: bool = False

    def take(self) -> Iterator[Message]:
        # A tool loop does without its earlier thoughts and remarks; a chat needs its answers.
        if self.refers_to_text and not self.calls:
            remedy = "in Vercel's AI SDK, use `openai.chat(name)` or its option `store: false`"
            raise unsupported("item_reference", f"{_WHOLE_CONVERSATION} ({remedy})")
        if self.content or self.calls:
            thought = "\n\n".join(self.thoughts)
            yield Message("assistant", tuple(self.content), tuple(self.calls), thought=thought)


def _messages(items: Iterable[_Item]) -> Iterator[Message]:
    answer = _Answer()
    for item in items:
        match item:
            case _Item("reasoning"):
                answer.thoughts += map(str, _content(item.content or item.summary))
            case _Item("item_reference", id=id):
                answer.refers_to_text |= not (id or "").startswith(f"{THOUGHT_PREFIX}_")
            case _Item("function_call"):
                answer.calls.append(ToolCall(item.call_id, item.name or "", item.arguments or "{}"))
            case _Item("message", "assistant"):
                answer.content += _content(item.content)
            case _:
                yield from answer.take()
                yield _said_to_the_model(item)
                answer = _Answer()
    yield from answer.take()


def _said_to_the_model(item: _Item) -> Message:
    match item:
        case _Item("function_call_output"):
            return Message("tool", _content(item.output), tool_call_id=item.call_id)
        case _Item("message", str(role)):
            return Message("system" if role == "developer" else role, _content(item.content))
        case _Item("message"):
            raise invalid("input", "has a message with no `role`; add it")
    raise unsupported("input", f"leave out items of the type {item.type[:40]!r}")


def _content(content: str | list[_Part] | None) -> tuple[str | Image, ...]:
    return (content,) if isinstance(content, str) else tuple(map(_part, content or ()))


def _part(part: _Part) -> str | Image:
    if part.type == "input_image":
        return image_in(part.image_url or "")
    if part.type not in ("input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
        raise unsupported("input", f"send text and images, not {part.type[:40]!r}")
    return part.text or part.refusal


def _function(tool: _Tool) -> Function:
    if tool.type != "function":
        raise unsupported("tools", f"offer functions, not {tool.type[:40]!r}")
    return Function(tool.name, tool.description, tool.parameters, tool.strict)
