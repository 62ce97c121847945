"""Functions that a model may ask to have called."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from enum import Enum
from typing import Any

from wasmllm_sdk.llm._errors import InvalidInputError
from wasmllm_sdk.llm._messages import Message, ToolCall
from wasmllm_sdk.llm._schema import arguments_from_json, parameters_schema


@dataclass(frozen=True)
class Tool:
    """A tool described by hand. An annotated function with a docstring serves as one too."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})
    """A JSON Schema."""
    strict: bool = False
    """Refuse a keyword that cannot be enforced, rather than leave it to the model."""


Tools = Sequence[Tool | Callable[..., object]]


def as_tool(tool: Tool | Callable[..., object]) -> Tool:
    if isinstance(tool, Tool):
        return tool
    return Tool(tool.__name__, inspect.getdoc(tool) or "", parameters_schema(tool))


def call_tool(call: ToolCall, functions: Sequence[Callable[..., object]]) -> Message:
    """Run the function that the model asked for, and return its result as the next message."""
    for function in functions:
        if function.__name__ == call.name:
            result = function(**arguments_from_json(function, call.arguments))
            if not isinstance(result, str):
                result = json.dumps(result, default=_plain, ensure_ascii=False)
            return Message("tool", result, tool_call_id=call.id)
    raise InvalidInputError(f"none of the functions is called {call.name!r}")


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.value if isinstance(value, Enum) else str(value)
