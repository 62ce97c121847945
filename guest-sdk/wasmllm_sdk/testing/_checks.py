"""What the host refuses whatever the model, so that a test fails where the guest would."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from wasmllm_sdk.llm import InvalidInputError, Message, Tool


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInputError(message)


def check_options(options: Mapping[str, Any]) -> None:
    ranges = {
        "temperature": (-1e6, 1e6),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "repeat_penalty": (0 if options.get("repeat_last_n") == 0 else 0.01, 100),
        "presence_penalty": (-100, 100),
        "frequency_penalty": (-100, 100),
    }
    for name, (low, high) in ranges.items():
        require(low <= options.get(name, low) <= high, f"{name} must be from {low:g} to {high:g}")
    require(options.get("timeout", 1) > 0, "timeout must be above 0 seconds")
    require(options.get("choices", True), "there are no choices; give at least one")
    for name in ("stop", "banned_words"):
        require(all(options.get(name, ())), f"one of the strings in {name} is empty; leave it out")


def check_chat(messages: Sequence[Message], tools: Sequence[Tool], continued: bool) -> None:
    require(messages, "the chat has no messages; give at least one")
    is_text = messages[-1].role == "assistant" and not messages[-1].tool_calls
    require(is_text or not continued, "only the assistant's text can be continued")
    names = {tool.name for tool in tools}
    require(len(names) == len(tools), "two tools have the same name; rename one")
    require(
        all(re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII) for name in names),
        "a tool's name must be 1 to 128 letters, digits, `_`, `-` or `.`; rename it",
    )
