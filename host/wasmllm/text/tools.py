"""How a model writes a tool call, and what to tell a model whose template knows no tools."""

import itertools
import json
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Turn = dict[str, Any]
"""A message as chat templates expect it."""


@dataclass(frozen=True, slots=True)
class ToolSyntax:
    """One call is `opening`, then `{"name": ..., arguments_key: {...}}`, then `closing`."""

    opening: str
    closing: str
    arguments_key: str


DESCRIBED_SYNTAX = ToolSyntax("<tool_call>\n", "\n</tool_call>", "arguments")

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
    with_call: str, with_text: str, name: str, ends: Iterable[str]
) -> ToolSyntax | None:
    """Learn from two conversations that differ in whether the answer calls the tool `name`."""
    answer = with_call[_shared_length(with_call, with_text) :]
    for start in (index for index, character in enumerate(answer) if character == "{"):
        try:
            call, end = json.JSONDecoder().raw_decode(answer, start)
        except ValueError:
            continue
        keys = [key for key, value in call.items() if isinstance(value, dict)]
        if call.get("name") == name and len(keys) == 1:
            closing = answer[end:]
            shared = _shared_length(closing[::-1], with_text[::-1])
            cuts = [closing.index(text) for text in ends if text in closing]
            closing = closing[: min(cuts, default=len(closing) - shared)]
            return ToolSyntax(answer[:start].lstrip(), closing.rstrip(), keys[0])
    return None


def describe_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """The same conversation in plain system, user and assistant turns."""
    plain: list[Turn] = []
    after_result = False
    for turn in turns:
        role, content = turn["role"], list(turn["content"])
        for call in turn.get("tool_calls", ()):
            written = _json(call["function"])
            content.append(text_part(DESCRIBED_SYNTAX.opening + written + DESCRIBED_SYNTAX.closing))
        if role == "tool":
            content = [text_part("<tool_response>"), *content, text_part("</tool_response>")]
        if role != "assistant" and role != "system" and after_result:
            plain[-1]["content"] += content
        else:
            plain.append({"role": "user" if role == "tool" else role, "content": content})
        after_result = role == "tool"
    if tools:
        listing = "\n".join(_json(tool["function"]) for tool in tools)
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": []})
        plain[0]["content"].append(text_part(_INSTRUCTIONS.format(tools=listing)))
    return plain


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _shared_length(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
