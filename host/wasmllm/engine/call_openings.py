"""Telling where a model's free text turns into a tool call."""

import re
from collections.abc import Collection, Mapping
from typing import Protocol

from wasmllm.engine.stops import StopFinder
from wasmllm.text.tools import ToolSyntax

_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_JSON_NAME = '{"name":"'


class Opening(Protocol):
    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is no call; and once one opens, its beginning as the syntax spells it."""

    def flush(self) -> str:
        """What has been held back."""


def opening_tokens(syntax: ToolSyntax, controls: Mapping[int, str]) -> dict[int, str]:
    """The control tokens that open a call, each with the part of the syntax that it stands for."""
    tag = _tag(syntax)
    return {id: tag for id, text in controls.items() if text == tag or text in syntax.heralds}


def text_opening(syntax: ToolSyntax, controls: Collection[str], names: Collection[str]) -> Opening:
    """A control token's name, spelled out, opens nothing: the model is quoting someone."""
    if not (tag := _tag(syntax)):
        return _WholeAnswer(syntax, names)
    return _Tagged(syntax, [each for each in (tag, *syntax.heralds) if each not in controls])


def _tag(syntax: ToolSyntax) -> str:
    return match[0] if (match := _TAG.match(syntax.opening)) else ""


class _Tagged:
    """A tag in plain text opens a call if a new line or JSON follows, and not in a sentence."""

    def __init__(self, syntax: ToolSyntax, tags: list[str]) -> None:
        opening = syntax.opening
        brace = opening.find("{") + 1
        self._spellings: dict[str, str] = {}
        for tag in tags:
            if brace:
                self._spellings |= {f"{tag}{gap}{{": opening[:brace] for gap in ("", " ", "[")}
            start = opening[: len(_tag(syntax)) + 1]
            if start[-1] != " ":
                self._spellings[tag + start[len(_tag(syntax)) :]] = start
        self._finder = StopFinder(list(self._spellings))
        self._found = ""

    def push(self, text: str) -> tuple[str, str | None]:
        visible, found = self._finder.push(text)
        self._found = found or ""
        if found is None:
            return visible, None
        written = min(filter(found.startswith, self._spellings), key=len)
        return visible, self._spellings[written] + found[len(written) :].strip()

    def flush(self) -> str:
        found, self._found = self._found, ""
        return found + self._finder.flush()


class _WholeAnswer:
    """With no mark, as in Llama 3, a call must begin the answer and name a tool that is offered."""

    def __init__(self, syntax: ToolSyntax, names: Collection[str]) -> None:
        self._heads: dict[str, str] = {}
        for name in names:
            head = f"{syntax.opening}{name}{syntax.middle}{{"
            dense = _dense(head)
            typed = dense.replace(_JSON_NAME, '{"type":"function","name":"', 1)
            self._heads |= {dense: head, typed: head}
        self._held, self._dense = "", ""

    def push(self, text: str) -> tuple[str, str | None]:
        if not self._heads:
            return text, None
        self._held += text
        self._dense += _dense(text)
        for dense, head in self._heads.items():
            if self._dense.startswith(dense):
                return "", head + self._dense[len(dense) :]
        if any(dense.startswith(self._dense) for dense in self._heads):
            return "", None
        return self.flush(), None

    def flush(self) -> str:
        held, self._held, self._heads = self._held, "", {}
        return held


def _dense(text: str) -> str:
    return "".join(text.split())
