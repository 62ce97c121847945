"""How a model writes tool calls, and what to tell a model whose template leaves them out."""

import itertools
import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from wasmllm.text.verbatim import to_json

Turn = dict[str, Any]
"""A message as chat templates expect it."""


@dataclass(frozen=True, slots=True)
class ToolSyntax:
    """`opening` name `middle` arguments, then `separator` and the next name, or `closing`."""

    opening: str
    middle: str
    closing: str
    separator: str | None = None
    """None where an answer holds one call at most."""
    heralds: tuple[str, ...] = ()
    """Other marks with which the model announces a call, in place of the one in `opening`."""

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        written = (f"{f['name']}{self.middle}{to_json(f['arguments'])}" for f in functions)
        return self.opening + (self.separator or "").join(written) + self.closing


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
TAGGED_SYNTAX = ToolSyntax(
    f"<tool_call>\n{_NAME}",
    _ARGUMENTS,
    "}\n</tool_call>",
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
)
"""That of Qwen and SmolLM3, and the one described to a model that has none of its own."""
GRANITE_SYNTAX = ToolSyntax(
    f"<|tool_call|>[{_NAME}", _ARGUMENTS, "}]", f"}}, {_NAME}", heralds=("<tool_call>",)
)
"""Granite 3.1 is told of the control token, and writes the plain tag."""
PHI_SYNTAX = ToolSyntax(f"<|tool_call|>[{_NAME}", _ARGUMENTS, "}]<|/tool_call|>", f"}}, {_NAME}")

PROBE_NAME, PROBE_ARGUMENTS, PROBE_ID = "probe_tool", '{"a": 1}', "probecall"
_PROBE_CALL = re.compile(rf'{PROBE_NAME}([^\w.-].*?)\{{\s*"a":\s*1\s*\}}', re.DOTALL)
# A template shows the id of a past call, but a model need not make one up.
_WRITTEN_ID = re.compile(rf',\s*"id":\s*"{PROBE_ID}"|"id":\s*"{PROBE_ID}",\s*|\[\w+\]{PROBE_ID}')
_PLAIN_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, reply in exactly this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def read_syntax(
    with_text: str, with_call: str, with_calls: str, ends: Collection[str]
) -> ToolSyntax | None:
    """Learn from conversations that end in a text, in the probe's call, and in that call twice."""
    start = _shared_length(with_call, with_text)
    if unfinished := re.search(r"<[^<>\s]*\Z", with_call[:start]):
        start = unfinished.start()
    match _PROBE_CALL.split(_WRITTEN_ID.sub("", with_call[start:])):
        case [opening, middle, after] if "probe" not in opening + middle + after:
            cuts = [after.index(text) for text in ends if text in after]
            shared = _shared_length(after[::-1], with_text[::-1])
            closing = after[: min(cuts, default=len(after) - shared)]
        case _:
            return None
    separator = None
    match _PROBE_CALL.split(_WRITTEN_ID.sub("", with_calls[start:])):
        case [_, first, between, second, _] if first == second == middle:
            separator = None if any(text in between for text in ends) else between
    return ToolSyntax(opening.lstrip(), middle, closing.rstrip(), separator)


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """For a template that refuses several calls at once: each comes just before its result."""
    spread: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            spread += reversed(waiting)
            calls = turn.get("tool_calls", ())
            alone = [{**turn, "content": [text_part("")], "tool_calls": [call]} for call in calls]
            waiting = alone[:0:-1]
            spread.append({**turn, "tool_calls": calls[:1]} if calls else turn)
            continue
        if waiting and spread[-1]["role"] == "tool":
            spread.append(waiting.pop())
        spread.append(turn)
    return spread + waiting[::-1]


def in_order_of_calls(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so a model can match a result to its call only by its place."""
    places: dict[str, int] = {}
    keyed, run = [], 0
    for turn in turns:
        if turn["role"] != "tool":
            run += 1
            places = {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
        place = places.get(turn.get("tool_call_id", ""), len(places))
        keyed.append(((run, place if turn["role"] == "tool" else -1), turn))
    return [turn for _, turn in sorted(keyed, key=lambda pair: pair[0])]


def calls_as_text(turns: list[Turn], syntax: ToolSyntax) -> list[Turn]:
    """For a template that ignores `tool_calls`."""
    written = []
    for turn in turns:
        turn = dict(turn)
        if calls := turn.pop("tool_calls", ()):
            said = [part for part in turn["content"] if part.get("text") != ""]
            turn["content"] = [*said, text_part(syntax.write(calls))]
        written.append(turn)
    return written


def tools_in_system_turn(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """Phi's template finds the tools there, and makes a control token of each role."""
    turns = [{**t, "role": "tool_response"} if t["role"] == "tool" else t for t in turns]
    if not tools:
        return turns
    system, *rest = _led_by_system(turns, [text_part("You are a helpful assistant with tools.")])
    return [{**system, "tools": to_json([tool["function"] for tool in tools])}, *rest]


def describe_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """The same conversation in plain system, user and assistant turns."""
    plain: list[Turn] = []
    after_result = False
    for turn in turns:
        role, content = turn["role"], list(turn["content"])
        if role == "tool":
            content = [text_part("<tool_response>"), *content, text_part("</tool_response>")]
        if role != "assistant" and role != "system" and after_result:
            plain[-1]["content"] += content
        elif role == "tool":
            plain.append({"role": "user", "content": content})
        else:
            plain.append({**turn, "content": content})
        after_result = role == "tool"
    if tools:
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        plain = _led_by_system(plain, [])
        plain[0]["content"].append(text_part(_INSTRUCTIONS.format(tools=listing)))
    return plain


def without_plain_tags(turns: list[Turn]) -> list[Turn]:
    """Where a tag is no control token, only another spelling tells a caller's from a real one."""

    def respell(part: dict[str, str]) -> dict[str, str]:
        return text_part(_PLAIN_TAG.sub("&lt;", part["text"])) if "text" in part else part

    return [{**turn, "content": list(map(respell, turn["content"]))} for turn in turns]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _led_by_system(turns: list[Turn], content: list[dict[str, str]]) -> list[Turn]:
    return (
        turns if turns[0]["role"] == "system" else [{"role": "system", "content": content}, *turns]
    )


def _shared_length(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
