"""The parts of a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    """The bytes of a PNG, JPEG, WebP or GIF file."""

    data: bytes = field(repr=False)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str | Sequence[str | Image] = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    """The call that this message holds the result of."""
    thought: str = ""
    """What the assistant thought first. The model's template may leave it out."""


Messages = Sequence[Message | Mapping[str, Any]]
"""A mapping has the keys `role` and `content`."""


def system(text: str) -> Message:
    return Message("system", text)


def user(*content: str | Image) -> Message:
    return Message("user", content)


def assistant(text: str) -> Message:
    return Message("assistant", text)
