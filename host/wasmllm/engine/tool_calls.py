"""Holding a model's tool calls to the tools' schemas, and taking them out of its text."""

import json
import re
import secrets

from llguidance import LLTokenizer

from wasmllm.engine.grammar import Grammar, json_rule, literal
from wasmllm.engine.stops import StopFinder
from wasmllm.inference import Chat, ToolCall
from wasmllm.models.generator import GeneratorModel

MAX_CALLS = 16
_CALL_START = '{"name": '


class ToolCalls:
    """Text is free until the model opens a call. From there on, only calls can follow."""

    def __init__(self, chat: Chat, model: GeneratorModel, vocabulary: LLTokenizer) -> None:
        syntax = model.tool_syntax
        self._vocabulary = vocabulary
        self._tokenizer = model.tokenizer
        self._arguments_key = syntax.arguments_key
        self._markers = {
            token.content: id
            for id, token in model.tokenizer.raw.get_added_tokens_decoder().items()
            if vocabulary.is_special_token(id) and token.content in syntax.opening + syntax.closing
        }
        self._grammar = Grammar(vocabulary, self._source(chat, syntax.opening, syntax.closing))
        first = self._pieces(syntax.opening.strip() or _CALL_START.rstrip())[0]
        self._opening_token = self._markers.get(first)
        self._opening = StopFinder([] if first in self._markers else [first])
        self._body = bytearray()
        self.calling = chat.tool_choice == "required"

    @property
    def finished(self) -> bool:
        return self._grammar.finished

    def allowed(self) -> bytes | None:
        return self._grammar.allowed() if self.calling else None

    def push(self, token: int, text: str) -> str:
        """Take a token and the text that it settled; return the part that is no call."""
        if self.calling or token == self._opening_token:
            self.calling = True
            self._grammar.accept(token)
            if token not in self._markers.values():
                self._body += self._tokenizer.token_bytes(token)
            return self.flush()
        visible, opened = self._opening.push(text)
        if opened is None:
            return visible
        self.calling = self._grammar.try_accept(self._vocabulary.greedy_tokenize(opened))
        if not self.calling:
            return visible + opened
        self._body += opened.encode()
        return visible

    def flush(self) -> str:
        return self._opening.flush()

    def calls(self) -> tuple[ToolCall, ...]:
        """The complete calls so far, with their arguments exactly as written."""
        body, end, calls = self._body.decode(errors="replace"), 0, []
        decode = json.JSONDecoder(parse_int=str).raw_decode
        while (start := body.find(_CALL_START, end)) >= 0:
            try:
                name, after_name = decode(body, start + len(_CALL_START))
                first = after_name + len(self._between())
                _, end = decode(body, first)
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, body[first:end]))
        return tuple(calls)

    def _between(self) -> str:
        return f", {json.dumps(self._arguments_key)}: "

    def _source(self, chat: Chat, opening: str, closing: str) -> str:
        rules = []
        for index, tool in enumerate(chat.tools):
            head = literal(_CALL_START + json.dumps(tool.name) + self._between())
            schema = json_rule(tool.parameters, f"`parameters` of the tool `{tool.name}`")
            rules += [
                f'tool_{index}: {head} arguments_{index} "}}"',
                f"arguments_{index}: {schema}",
            ]
        tools = " | ".join(f"tool_{index}" for index in range(len(chat.tools)))
        call = f"{self._marker_rule(opening.lstrip())} ({tools}) {self._marker_rule(closing)}"
        # A syntax with no closing marker has no way to hold a second call.
        more = f' ("\\n" call){{0,{MAX_CALLS - 1}}}' if closing else ""
        return "\n".join([f"start: call{more}", f"call: {call}", *rules])

    def _marker_rule(self, marker: str) -> str:
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else literal(piece)
            for piece in self._pieces(marker)
        )

    def _pieces(self, marker: str) -> list[str]:
        """A marker, cut into its control tokens and the plain text between them."""
        controls = "|".join(map(re.escape, self._markers))
        pieces = re.split(f"({controls})", marker) if controls else [marker]
        return [piece for piece in pieces if piece]
