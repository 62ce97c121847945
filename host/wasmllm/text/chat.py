"""From messages and tools to the tokens that a model was trained to see for them."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Chat, Image, Message, Tool, ToolCall
from wasmllm.store.directory import ModelDirectory
from wasmllm.text import tools as forms
from wasmllm.text.escaping import END_OF_PROMPT, Escaper
from wasmllm.text.pieces import ANY_TEXT, TokenLimit
from wasmllm.text.template import ChatTemplate
from wasmllm.text.thinking import Thinking, find_tags
from wasmllm.text.tokenizer import Tokenizer
from wasmllm.text.tools import ToolSyntax, Turn, text_part
from wasmllm.text.verbatim import Verbatim

ROLES = ("system", "user", "assistant", "tool")
"""Templates build control tokens out of roles, as in `<|{{ role }}|>`, so no other is let in."""

MAX_JSON_DEPTH = 100

_SYSTEM = Message("system", ("probe system",))
_QUESTION = Message("user", ("probe question",))
_ANSWER = Message("assistant", ("probe answer",))
_TOOL = Tool(
    forms.PROBE_NAME,
    "probe description",
    '{"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}',
)
_CALL = Message("assistant", (), (ToolCall(forms.PROBE_ID, _TOOL.name, forms.PROBE_ARGUMENTS),))
_RESULT = Message("tool", ("probe result",), tool_call_id=forms.PROBE_ID)
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_LLAMA_HERALD = "<|python_tag|>"

Offers = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Rendering:
    text: str
    """Still escaped; `encode` finishes it."""
    thinking: Thinking | None
    """None if no thought can follow."""


@dataclass(frozen=True, slots=True)
class _ToolForm:
    syntax: ToolSyntax
    renders_calls: bool = False
    offer: Callable[[list[Turn], Offers], list[Turn]] | None = None
    """Puts the tools into the turns, for a template that does not list them."""


class ChatFormat:
    """What a template can do is found by trying it, since its source follows no convention."""

    def __init__(
        self, directory: ModelDirectory, tokenizer: Tokenizer, end_tokens: frozenset[int]
    ) -> None:
        self._template = ChatTemplate(directory, tokenizer)
        self._escaper = Escaper(tokenizer, end_tokens)
        self._controls = frozenset(tokenizer.control_tokens.values())
        self._end_texts = [text for id in end_tokens if (text := tokenizer.raw.id_to_token(id))]
        self._tags = find_tags(self._template.source, self._controls)
        self._takes_strings = True
        self._takes_strings = "probe question" in self._try(_QUESTION)

    @property
    def tool_syntax(self) -> ToolSyntax:
        return self._tool_form.syntax

    def render(self, chat: Chat) -> Rendering:
        variables = self._variables(chat)
        turns, tools = self._with_tools(chat)
        if any(turn["role"] == "system" for turn in turns) and not self._shows_system(turns):
            turns = _without_system(turns)
        if chat.continue_final_message:
            return self._continued(turns, tools, variables)
        text = self._template.render(self._shaped(turns), tools, variables)
        tags, wanted = self._tags, variables.get("enable_thinking")
        if tags is None or text.rstrip().endswith(tags.closing):
            return Rendering(text, None)
        is_open = text.rstrip().endswith(tags.opening)
        if is_open and wanted is False:  # This template has no switch.
            return Rendering(f"{text}\n{tags.closing}\n\n", None)
        return Rendering(text, Thinking(tags, is_open, wanted, tags.are_in(self._template.source)))

    def encode(self, rendered: str, limit: TokenLimit = ANY_TEXT) -> list[int]:
        return self._escaper.encode(rendered, limit)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        given = _parse(chat.template_arguments, "the template arguments")
        if taken := self._template.own_names & given.keys():
            raise _invalid(f"`{min(taken)}` cannot be a template argument; leave it out")
        variables: dict[str, Any] = self._escaper.escape_json(given)
        wanted = given.get("enable_thinking") if chat.thinking is None else chat.thinking
        if wanted is None:
            return variables
        if not isinstance(wanted, bool):
            raise _invalid("the template argument `enable_thinking` must be true or false")
        # Granite and DeepSeek have the second name for the switch.
        return variables | {"enable_thinking": wanted, "thinking": wanted}

    def _with_tools(self, chat: Chat) -> tuple[list[Turn], Offers]:
        tools = list(map(self._tool, chat.tools)) if chat.may_call_tools else []
        messages = chat.messages
        if not (tools or any(each.tool_calls or each.role == "tool" for each in messages)):
            return self._turns(messages), []
        form = self._tool_form
        if form.renders_calls and not self._takes_any_id:
            messages = tuple(map(_with_short_ids, messages))
        turns = forms.in_order_of_calls(self._turns(messages))
        if form.syntax.opening.startswith("<tool_call>") or "<tool_call>" in form.syntax.heralds:
            turns = forms.without_plain_tags(turns)
        if not form.renders_calls:
            turns = forms.calls_as_text(turns, form.syntax)
        elif form.syntax.separator is None:
            turns = forms.one_call_a_turn(turns)
        return (form.offer(turns, tools), []) if form.offer else (turns, tools)

    def _continued(self, turns: list[Turn], tools: Offers, variables: dict[str, Any]) -> Rendering:
        *earlier, last = turns
        *parts, final = last["content"]
        # The space shows whether the template trims its messages.
        ending = text_part(f"{final.get('text', '')}{END_OF_PROMPT} ")
        shaped = self._shaped([*earlier, {**last, "content": [*parts, ending]}])
        whole = self._template.render(shaped, tools, variables, add_generation_prompt=False)
        text, found, after = whole.partition(END_OF_PROMPT)
        if not found or "text" not in final:
            raise _invalid(
                "the model's chat template does not end with the final message's text, so that "
                "cannot be continued; leave out `continue_final_message`"
            )
        tags, said = self._tags, "".join(part.get("text", "") for part in last["content"])
        thinking = None
        if tags and said.lstrip().startswith(tags.opening) and tags.closing not in said:
            thinking = Thinking(tags, True, variables.get("enable_thinking"))
        return Rendering(text if after.startswith(" ") else text.rstrip(), thinking)

    def _shows_system(self, turns: list[Turn]) -> bool:
        return self._takes_system and (turns[-1]["role"] != "tool" or self._keeps_system)

    @functools.cached_property
    def _takes_system(self) -> bool:
        return "probe system" in self._try(_SYSTEM, _QUESTION)

    @functools.cached_property
    def _keeps_system(self) -> bool:
        """Mistral's older templates drop it unless the user has the last word."""
        return "probe system" in self._try(_SYSTEM, _QUESTION, _CALL, _RESULT, tool=_TOOL)

    @functools.cached_property
    def _takes_any_id(self) -> bool:
        call = replace(_CALL, tool_calls=(replace(_CALL.tool_calls[0], id="call_1"),))
        return bool(self._try(_QUESTION, call, replace(_RESULT, tool_call_id="call_1"), tool=_TOOL))

    @functools.cached_property
    def _tool_form(self) -> _ToolForm:
        whole = self._try(_QUESTION, _CALL, _RESULT, tool=_TOOL)
        if _TOOL.description in whole and "probe result" in whole:
            lasts = _ANSWER, _CALL, replace(_CALL, tool_calls=_CALL.tool_calls * 2)
            text, call, calls = (self._try(_QUESTION, last, tool=_TOOL) for last in lasts)
            if syntax := forms.read_syntax(text, call, calls, self._end_texts):
                heralds = (_LLAMA_HERALD,) if syntax.opening.startswith("{") else ()
                return _ToolForm(replace(syntax, heralds=heralds), renders_calls=True)
            # Some list the tools and tell the model a form, but write no calls themselves.
            if whole.count(_TOOL.name) == text.count(_TOOL.name):
                if "<|tool_call|>" in whole:
                    return _ToolForm(forms.GRANITE_SYNTAX)
                if "<tool_call>" in whole:
                    return _ToolForm(forms.TAGGED_SYNTAX)
        if "<|/tool|>" in self._template.source and "<|tool_response|>" in self._controls:
            return _ToolForm(forms.PHI_SYNTAX, offer=forms.tools_in_system_turn)
        return _ToolForm(forms.TAGGED_SYNTAX, offer=forms.describe_tools)

    def _try(self, *messages: Message, tool: Tool | None = None) -> str:
        turns, tools = self._shaped(self._turns(messages)), [self._tool(tool)] if tool else []
        try:
            return self._template.render(turns, tools, {}, add_generation_prompt=False)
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
            if (message.tool_calls or message.thought) and role != "assistant":
                raise _invalid(
                    f"a {role} message has tool calls or a thought; only the assistant makes them"
                )
            turn: Turn = {"role": role, "content": self._parts(message) or [text_part("")]}
            if message.thought:
                turn["reasoning_content"] = escape(message.thought)
            if message.tool_calls:
                turn["tool_calls"] = list(map(self._call, message.tool_calls))
                called |= {call.id: call.name for call in message.tool_calls}
            if message.tool_call_id is not None:
                turn["tool_call_id"] = escape(message.tool_call_id)
                if message.tool_call_id in called:
                    turn["name"] = escape(called[message.tool_call_id])
            turns.append(turn)
        return turns

    def _parts(self, message: Message) -> list[dict[str, str]]:
        may_think = message.role == "assistant" and not message.thought
        return [
            {"type": "image"}
            if isinstance(part, Image)
            else text_part(
                self._answer(part) if may_think and not at else self._escaper.escape(part)
            )
            for at, part in enumerate(filter(None, message.content))
        ]

    def _answer(self, text: str) -> str:
        """A thought with which an answer begins keeps its tags, for the template to find."""
        escape, tags = self._escaper.escape, self._tags
        if tags is None or not text.lstrip().startswith(tags.opening):
            return escape(text)
        space, _, rest = text.partition(tags.opening)
        thought, closing, answer = rest.partition(tags.closing)
        return space + tags.opening + escape(thought) + closing + escape(answer)

    def _call(self, call: ToolCall) -> Any:
        escape = self._escaper.escape
        try:
            arguments = self._escaper.escape_json(_parse(call.arguments, "the arguments"))
        except InferenceError:
            arguments = Verbatim(escape(call.arguments))
        function = {"name": escape(call.name), "arguments": arguments}
        return {"id": escape(call.id), "type": "function", "function": function}

    def _tool(self, tool: Tool) -> Any:
        parameters = _parse(tool.parameters, f"the parameters of the tool {tool.name[:64]!r}")
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self._escaper.escape_json(function)}


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take nine letters or digits, and nothing else."""

    def short(id: str) -> str:
        digest = hashlib.sha256(id.encode(errors="replace")).hexdigest()
        return id if _SHORT_ID.fullmatch(id) else digest[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in message.tool_calls)
    answered = short(message.tool_call_id or "") if message.role == "tool" else None
    return replace(message, tool_calls=calls, tool_call_id=answered)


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
