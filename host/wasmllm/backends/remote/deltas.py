"""From the pieces that servers stream, each in its own way, to whole calls and a thought apart."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wasmllm.backends.remote.replies import Fault
from wasmllm.inference import ToolCall, ToolCallPiece
from wasmllm.wire.openai import CalledPiece, CallPiece

_OPENING, _CLOSING = "<think>", "</think>"
_LONGEST_LEAD = 64
"""The white space that may come before a thought."""


@dataclass
class _PartialCall:
    told_id: str | None
    id: str = ""
    name: str = ""
    index: int | None = None
    """None until its name has come, and for a call that is not passed on."""
    arguments: list[str] = field(default_factory=list)

    def is_over_at(self, id: str | None, function: CalledPiece) -> bool:
        """Gemini gives every call the index 0, or none. Others repeat the name in each piece."""
        if not (self.name and function.name):
            return False
        has_ended = "".join(self.arguments[-1:]).rstrip().endswith("}")
        begins_again = has_ended and (function.arguments or "").lstrip().startswith("{")
        is_other = id != self.told_id if id and self.told_id else begins_again
        return is_other or function.name != self.name


class Calls:
    def __init__(self, only_one: bool) -> None:
        self._only_one = only_one
        """Not every server heeds `parallel_tool_calls`."""
        self._calls: list[_PartialCall] = []
        self._latest: dict[int, _PartialCall] = {}

    def add(self, pieces: Sequence[CallPiece]) -> Iterator[ToolCallPiece]:
        for position, piece in enumerate(pieces):
            slot = position if piece.index is None else piece.index
            function, call = piece.function or CalledPiece(), self._latest.get(slot)
            if call is None or call.is_over_at(piece.id, function):
                call = self._latest[slot] = _PartialCall(piece.id)
            if function.arguments:
                call.arguments.append(function.arguments)
                if call.index is not None:
                    yield ToolCallPiece(call.index, function.arguments)
            if function.name and not call.name:
                call.name = function.name
                if not (self._only_one and self._calls):
                    call.index = len(self._calls)
                    call.id = call.told_id or f"call_{secrets.token_hex(12)}"
                    self._calls.append(call)
                    yield ToolCallPiece(call.index, "".join(call.arguments), call.id, call.name)

    def close(self) -> Iterator[ToolCallPiece]:
        """A call to a tool without parameters may come with no arguments at all."""
        if not all(call.name for call in self._latest.values()):
            raise Fault("sent a tool call with no name")
        for index, call in enumerate(self._calls):
            if not "".join(call.arguments).strip():
                call.arguments.append("{}")
                yield ToolCallPiece(index, "{}")

    def whole(self) -> tuple[ToolCall, ...]:
        return tuple(ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls)


class InlineThought:
    """A server with no parser for its model leaves the thought at the start of the text."""

    def __init__(self) -> None:
        self._held = ""
        self._step = self._before

    def split(self, text: str) -> tuple[str, str]:
        """The thought and the answer in it. What may be half of a tag is held back."""
        text, self._held = self._held + text, ""
        return self._step(text)

    def close(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._step == self._within else ("", held)

    def _before(self, text: str) -> tuple[str, str]:
        start = text.lstrip()
        if start.startswith(_OPENING):
            self._step = self._within
            return self._within(start.removeprefix(_OPENING))
        if _OPENING.startswith(start) and len(text) < _LONGEST_LEAD:
            self._held = text
            return "", ""
        self._step = self._answer
        return "", text

    def _within(self, text: str) -> tuple[str, str]:
        thought, closed, rest = text.partition(_CLOSING)
        if closed:
            self._step = self._after
            return thought, self._after(rest)[1]
        if (at := text.rfind("<")) >= 0 and _CLOSING.startswith(text[at:]):
            thought, self._held = text[:at], text[at:]
        return thought, ""

    def _after(self, text: str) -> tuple[str, str]:
        if text := text.lstrip():
            self._step = self._answer
        return "", text

    def _answer(self, text: str) -> tuple[str, str]:
        return "", text
