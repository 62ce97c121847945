"""What a model says after any thought: text, which may be constrained and stopped, then calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wasmllm.engine.detokenizer import Detokenizer
from wasmllm.engine.stops import StopFinder
from wasmllm.inference import FinishReason, ToolCall, ToolCallPiece
from wasmllm.models.generator import GeneratorModel

if TYPE_CHECKING:
    from wasmllm.engine.grammar import Grammar
    from wasmllm.engine.tool_calls import ToolCalls


class AnswerWriter:
    def __init__(
        self,
        model: GeneratorModel,
        stops: Sequence[str],
        *,
        continues_text: bool,
        grammar: "Grammar | None" = None,
        tools: "ToolCalls | None" = None,
    ) -> None:
        self._end_tokens = model.end_tokens
        self._detokenizer = Detokenizer(model.tokenizer, continues_text=continues_text)
        self._stops = StopFinder(stops)
        self._grammar = grammar
        self._shown = grammar.copy() if grammar and stops else None
        """The constraint's place after the text that has been let through."""
        self._tools = tools
        self.finish_reason: FinishReason | None = None

    @property
    def is_bound(self) -> bool:
        """Whether a grammar decides what may come next."""
        return self._grammar is not None or self._calling is not None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(self._tools.reader.calls) if self._tools else ()

    def allowed(self) -> bytes | None:
        if calls := self._calling:
            return calls.allowed()
        if self._grammar is None:
            return None
        mask = self._grammar.allowed()
        return _either(mask, self._tools.allowed()) if self._tools else mask

    def push(self, token: int, is_last: bool) -> str:
        """The text that the token lets through."""
        text = "" if token in self._end_tokens else self._accept(token)
        calls = self._calling
        rule = calls or self._grammar
        if token in self._end_tokens or (rule is not None and rule.finished):
            self.finish_reason = FinishReason.TOOL_CALLS if calls else FinishReason.STOP
        elif is_last:
            self.finish_reason = FinishReason.LENGTH
        pending = "" if calls else self._detokenizer.pending
        if self.finish_reason or self._would_stop(text + pending.rstrip("\ufffd")):
            text += (self._tools.flush() if self._tools else "") + pending
        visible = self._until_stop(text)
        return visible + self._stops.flush() if self.finish_reason or calls else visible

    def take_pieces(self) -> tuple[ToolCallPiece, ...]:
        return calls.reader.take_pieces() if (calls := self._calling) else ()

    @property
    def _calling(self) -> "ToolCalls | None":
        return self._tools if self._tools and self._tools.calling else None

    def _accept(self, token: int) -> str:
        grammar, tools, text = self._grammar, self._tools, self._detokenizer.push(token)
        if tools and tools.calling:
            return tools.push(token, text)
        if tools and grammar is None:
            visible = tools.push(token, text)
            return visible + self._detokenizer.pending if self._calling else visible
        if tools and grammar:
            held = tools.push_beside(token, text, grammar.try_accept([token]))
            if held is not None:
                self._tools = None
            return held or ""
        if grammar:
            grammar.accept(token)
        return text

    def _would_stop(self, text: str) -> bool:
        """A constrained answer may go on past a stop string, so its text has to settle first."""
        return self._shown is None and self._stops.would_stop(text)

    def _until_stop(self, text: str) -> str:
        """A stop string ends a constrained answer only where the text before it fits."""
        shown = ""
        while True:
            visible, stopped = self._stops.push(text)
            shown += visible
            fits = self._shown is None or self._shown.fits_after(visible)
            if stopped is None:
                return shown
            if fits or self._shown is None:
                self.finish_reason, self._tools = FinishReason.STOP, None
                return shown
            self._shown.fits_after(stopped[0])
            shown, text = shown + stopped[0], stopped[1:]


def _either(first: bytes, second: bytes) -> bytes:
    union = int.from_bytes(first, "little") | int.from_bytes(second, "little")
    return union.to_bytes(len(first), "little")
