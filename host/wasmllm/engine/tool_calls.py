"""Holding a model's tool calls to the tools' schemas, and taking them out of its text."""

import codecs
import re
import secrets

from llguidance import LLTokenizer

from wasmllm.engine.call_openings import opening_tokens, text_opening
from wasmllm.engine.grammar import Grammar, arguments_source, calls_source, split_at_markers
from wasmllm.engine.growth import Meter
from wasmllm.inference import Chat, ToolCall, ToolCallPiece
from wasmllm.models.generator import GeneratorModel
from wasmllm.models.workplace import Workplace
from wasmllm.text.tools import ToolSyntax

MAX_CALLS = 16


class ToolCalls:
    """Text is free until the model opens a call. From there on, only calls can follow."""

    def __init__(
        self,
        chat: Chat,
        model: GeneratorModel,
        vocabulary: LLTokenizer,
        workplace: Workplace,
        meter: Meter,
    ) -> None:
        syntax, controls = model.tool_syntax, model.tokenizer.control_tokens
        self._vocabulary = vocabulary
        self._tokenizer = model.tokenizer
        fixed = syntax.opening + syntax.middle + syntax.closing + (syntax.separator or "")
        self._markers = {
            text: id
            for id, text in controls.items()
            if text in fixed and vocabulary.is_special_token(id)
        }
        self._limit = MAX_CALLS if chat.parallel_tool_calls and syntax.separator else 1
        arguments = workplace.grammar(arguments_source, chat.tools)
        source = calls_source(chat.tools, arguments, syntax, self._markers, self._limit)
        self._grammar = Grammar(vocabulary, source, meter)
        self._opening_tokens = opening_tokens(syntax, controls)
        self._opening = text_opening(syntax, controls.values(), [t.name for t in chat.tools])
        self._undecided = ""
        self.reader = CallReader(syntax)
        self.calling = chat.tool_choice == "required"

    @property
    def finished(self) -> bool:
        """The last call that may come needs no closing, which would only cost tokens."""
        return len(self.reader.calls) == self._limit or self._grammar.finished

    def allowed(self) -> bytes:
        return self._grammar.allowed()

    def push(self, token: int, text: str) -> str:
        """Take a token and the text that it settled; return the part that is no call."""
        if self.calling:
            self._grammar.accept(token)
            self.reader.push(self._tokenizer.token_bytes(token))
            return ""
        if token in self._opening_tokens:
            self._open(self._opening_tokens[token])
            return self.flush() + text.removesuffix(self._tokenizer.control_tokens[token])
        visible, opened = self._opening.push(text)
        if opened is None:
            return visible
        written = self._opening.flush()
        return visible if self._open(opened) else visible + written

    def push_beside(self, token: int, text: str, fits_answer: bool) -> str | None:
        """For the start of an answer that has a constraint of its own, while it may be a call.

        Returns None while it may be, and all the text so far once it cannot.
        """
        self._undecided += text
        if not self._grammar.try_accept([token]):
            return self.flush()
        self.reader.push(self._tokenizer.token_bytes(token))
        self.calling = self.reader.has_begun or not fits_answer
        return None

    def flush(self) -> str:
        held, self._undecided = self._undecided, ""
        return self._opening.flush() + ("" if self.calling else held)

    def _open(self, beginning: str) -> bool:
        tokens: list[int] = []
        for piece in split_at_markers(beginning, self._markers):
            marker = self._markers.get(piece)
            tokens += self._vocabulary.greedy_tokenize(piece) if marker is None else [marker]
        self.calling = self._grammar.try_accept(tokens)
        if self.calling:
            self.reader.push(beginning.encode())
        return self.calling


class CallReader:
    """Reads calls as they are written. The grammar has already held them to the syntax."""

    def __init__(self, syntax: ToolSyntax) -> None:
        leads = "|".join(map(re.escape, filter(None, (syntax.opening, syntax.separator))))
        self._head = re.compile(rf"(?:{leads})([\w.-]+){re.escape(syntax.middle)}\{{")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._between = ""
        self._id, self._name, self._arguments = "", "", list[str]()
        self._depth, self._in_string, self._escaped = 0, False, False
        self._pieces: list[ToolCallPiece] = []
        self.calls: list[ToolCall] = []
        """The finished ones, with their arguments exactly as written."""

    @property
    def has_begun(self) -> bool:
        return bool(self._name)

    def push(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        while text:
            text = self._read_arguments(text) if self._depth else self._read_head(text)

    def take_pieces(self) -> tuple[ToolCallPiece, ...]:
        pieces, self._pieces = self._pieces, []
        return tuple(pieces)

    def _read_head(self, text: str) -> str:
        self._between += text
        if (head := self._head.match(self._between)) is None:
            return ""
        self._id, self._name, self._arguments = f"call_{secrets.token_hex(12)}", head[1], ["{"]
        self._pieces.append(ToolCallPiece(len(self.calls), "{", self._id, self._name))
        self._depth, self._between = 1, ""
        return head.string[head.end() :]

    def _read_arguments(self, text: str) -> str:
        end = 0
        while self._depth and end < len(text):
            character, end = text[end], end + 1
            if self._escaped:
                self._escaped = False
            elif character == "\\":
                self._escaped = True
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (character == "{") - (character == "}")
        self._arguments.append(text[:end])
        self._pieces.append(ToolCallPiece(len(self.calls), text[:end]))
        if not self._depth:
            self.calls.append(ToolCall(self._id, self._name, "".join(self._arguments)))
        return text[end:]
