"""The parts of a conversation."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn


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
class Message(dict[str, Any]):
    """It is also a dict of its fields, so `json.dumps` takes it; a chat takes that JSON back."""

    role: str
    content: str | Sequence[str | Image] = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    """The call that this message holds the result of."""
    thought: str = ""
    """What the assistant thought first. The model's template may leave it out."""

    def __post_init__(self) -> None:
        dict.update(self, {x.name: _plain(getattr(self, x.name)) for x in fields(Message)})

    def __setstate__(self, state: dict[str, object]) -> None:
        """For what was pickled before a message was a dict."""
        vars(self).update(state)
        Message.__post_init__(self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Message cannot be changed; change a copy, made with `dict(message)`")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
    __ne__ = object.__ne__  # A dict's own would disagree with the dataclass's `==`.


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Image):
        url = f"data:image/*;base64,{base64.b64encode(value.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    return dict(vars(value)) if isinstance(value, ToolCall) else value


Messages = Sequence[Message | Mapping[str, Any]]
"""A mapping has the keys of a `Message`, or those of OpenAI's."""


def system(text: str) -> Message:
    return Message("system", text)


def user(*content: str | Image) -> Message:
    return Message("user", content)


def assistant(text: str) -> Message:
    return Message("assistant", text)
