"""The resources of `wasmllm:llm`, without a host. A token is a byte, and END ends a text."""

import base64
import json
import re
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from wasmllm_sdk._bindings.imports import llm_generation, llm_types
from wasmllm_sdk._bindings.imports.llm_generation import FinishReason, TokenLogprob
from wasmllm_sdk.llm import Image, Message, Tool, ToolCall, UnsupportedError
from wasmllm_sdk.testing._checks import check_chat, check_options, require

END = 256
LIKELY, UNLIKELY = -0.1, -10.0


def token(number: int, logprob: float = LIKELY) -> llm_types.Token:
    return llm_types.Token(number, b"" if number == END else bytes([number]), logprob)


def ranked_tokens(best: int, count: int) -> list[llm_types.Token]:
    others = [token(number, UNLIKELY) for number in range(END + 1) if number != best]
    return [token(best), *others][:count]


def decode(tokens: Sequence[int]) -> str:
    return bytes(number for number in tokens if number < END).decode(errors="replace")


def encode(prompt: llm_types.Prompt) -> list[int]:
    value: Any = prompt.value
    if isinstance(value, Chat):
        check_chat(value.messages, value.tools, value.options.get("continue_final_message", False))
        turns = (f"{each.role}: {text_of(each)}\n" for each in value.messages)
        value = "".join(turns) + "assistant: "
    return list(value.encode() if isinstance(value, str) else value)


def text_of(message: Message) -> str:
    return "".join(part for part in message.content if isinstance(part, str))


def _cut(text: str, tokens: int | None) -> str:
    return text.encode()[:tokens].decode(errors="ignore")


def _words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


class Resource:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Chat(Resource):
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tools: list[Tool] = []
        self.tool_choice = "auto"
        self.options: dict[str, Any] = {}

    def add_message(self, role: str) -> None:
        self.messages.append(Message(role))

    def add_tool_result(self, call_id: str) -> None:
        self.messages.append(Message("tool", tool_call_id=call_id))

    def add_text(self, text: str) -> None:
        self._add(text)

    def add_image(self, encoded: str) -> None:
        self._add(Image(base64.b64decode(encoded)))

    def add_tool_call(self, call: llm_types.ToolCall) -> None:
        last, parsed = self.messages[-1], ToolCall(call.id, call.name, json.loads(call.arguments))
        self.messages[-1] = replace(last, tool_calls=(*last.tool_calls, parsed))

    def add_thought(self, text: str) -> None:
        self.messages[-1] = replace(self.messages[-1], thought=self.messages[-1].thought + text)

    def add_tool(self, name: str, description: str, parameters: str) -> None:
        self.tools.append(Tool(name, description, json.loads(parameters)))

    def add_strict_tool(self, name: str, description: str, parameters: str) -> None:
        self.tools.append(Tool(name, description, json.loads(parameters), strict=True))

    def set_parallel_tool_calls(self, allowed: bool) -> None:
        self.options["parallel_tool_calls"] = allowed

    def set_thinking(self, enabled: bool) -> None:
        self.options["thinking"] = enabled

    def set_template_arguments(self, arguments: str) -> None:
        self.options["template_arguments"] = json.loads(arguments)

    def set_continue_final_message(self, enabled: bool) -> None:
        self.options["continue_final_message"] = enabled

    def set_tool_choice(self, choice: llm_types.ToolChoice) -> None:
        self.tool_choice = choice.name.lower()

    def _add(self, part: str | Image) -> None:
        last = self.messages[-1]
        earlier = [last.content] if isinstance(last.content, str) else last.content
        parts = (*filter(None, earlier), part)
        alone = len(parts) == 1 and isinstance(part, str)
        self.messages[-1] = replace(last, content=str(part) if alone else parts)


class Options(Resource):
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def __getattr__(self, setter: str) -> Callable[[object], None]:
        return lambda value: self.values.update({setter.removeprefix("set_"): value})


class Generation(Resource):
    """Gives its reply word by word, and heeds `stop`, `logprobs`, and the switches and limits."""

    def __init__(
        self,
        reply: str | ToolCall | Message,
        prompt_length: int,
        options: dict[str, Any],
        on_tokens: Callable[[bytes], object] = len,
    ) -> None:
        if not isinstance(reply, Message):
            parts = (reply, ()) if isinstance(reply, str) else ("", (reply,))
            reply = Message("assistant", *parts)
        self._calls = reply.tool_calls[: None if options.get("parallel_tool_calls", True) else 1]
        budget = options.get("thinking_budget") if options.get("thinking", True) else 0
        thought, text = _cut(reply.thought, budget), text_of(reply)
        for stop in options.get("stop", ()):
            text = text.partition(stop)[0]
        kept = _cut(thought + text, options.get("max_tokens"))
        self._reason = FinishReason.TOOL_CALLS if self._calls else FinishReason.STOP
        if kept != thought + text:
            self._reason, self._calls = FinishReason.LENGTH, ()
        self._pieces: deque[llm_generation.Piece] = deque()
        self._pieces += map(llm_generation.Piece_Thought, _words(kept[: len(thought)]))
        self._pieces += map(llm_generation.Piece_Text, _words(kept[len(thought) :]))
        for index, call in enumerate(self.tool_calls()):
            for word in _words(call.arguments):
                piece = llm_generation.ToolCallPiece(index, call.id, call.name, word)
                self._pieces.append(llm_generation.Piece_ToolCall(piece))
        self._prompt_length = prompt_length
        self._alternatives: int | None = options.get("logprobs")
        self._on_tokens = on_tokens
        self._read = b""
        self._reported = self._reasoning_tokens = 0
        self._thought = ""
        self.running = True

    def next(self) -> str | None:
        while (piece := self.next_piece()) is not None:
            if isinstance(piece, llm_generation.Piece_Text):
                return piece.value
            if isinstance(piece, llm_generation.Piece_Thought):
                self._thought += piece.value
        return None

    def next_piece(self) -> llm_generation.Piece | None:
        if not self._pieces:
            self.running = False
            return None
        piece = self._pieces.popleft()
        if isinstance(piece.value, str):
            self._read += piece.value.encode()
            self._on_tokens(piece.value.encode())
        if isinstance(piece, llm_generation.Piece_Thought):
            self._reasoning_tokens = len(self._read)
        return piece

    def rest(self) -> str:
        return "".join(iter(self.next, None))

    def cancel(self) -> None:
        self.running = False
        if self._pieces:
            self._reason = FinishReason.CANCELLED

    def finish_reason(self) -> FinishReason:
        return self._reason

    def usage(self) -> llm_types.Usage:
        return llm_types.Usage(self._prompt_length, len(self._read))

    def reasoning_token_count(self) -> int:
        return self._reasoning_tokens

    def take_thought(self) -> str:
        thought, self._thought = self._thought, ""
        return thought

    def tool_calls(self) -> list[llm_types.ToolCall]:
        return [llm_types.ToolCall(c.id, c.name, json.dumps(c.arguments)) for c in self._calls]

    def take_tokens(self) -> list[int]:
        return list(self._read)

    def take_logprobs(self) -> list[TokenLogprob]:
        new, self._reported = self._read[self._reported :], len(self._read)
        if self._alternatives is None:
            return []
        return [TokenLogprob(token(each), ranked_tokens(each, self._alternatives)) for each in new]


@dataclass
class Script:
    """The reply that a context's model finds likely, from a position on. Forks share it."""

    start: int
    fetch: Callable[[], str]


class Context(Resource):
    def __init__(self, model: str, ask: Callable[[llm_types.Prompt], Callable[[], str]]) -> None:
        self.model = model
        self._ask = ask
        self._generations: weakref.WeakSet[Generation] = weakref.WeakSet()
        self._tokens: list[int] = []
        self._script = Script(0, ask(llm_types.Prompt_Tokens([])))

    def append(self, more: llm_types.Prompt) -> None:
        self.require_idle()
        messages = more.value.messages if isinstance(more.value, Chat) else []
        if any(isinstance(part, Image) for each in messages for part in each.content):
            raise UnsupportedError("a context holds only tokens; use `chat` for images")
        first = not self._tokens
        self._tokens += encode(more)
        if first or not isinstance(more, llm_types.Prompt_Tokens):
            self._script = Script(self.length(), self._ask(llm_types.Prompt_Tokens(self.tokens())))

    def length(self) -> int:
        return len(self._tokens)

    def tokens(self) -> list[int]:
        return list(self._tokens)

    def fork(self) -> "Context":
        fork = Context(self.model, self._ask)
        fork._tokens, fork._script = self.tokens(), self._script
        return fork

    def truncate(self, length: int) -> None:
        self.require_idle()
        require(length <= self.length(), f"there are only {self.length()} tokens to roll back to")
        del self._tokens[length:]

    def candidates(self, count: int) -> list[llm_types.Token]:
        return ranked_tokens(self._expected()[0], count)

    def score(self, continuations: list[llm_types.Prompt]) -> list[list[float]]:
        endings = list(map(encode, continuations))
        require(all(endings), "a continuation is empty, so it has no score; give it some text")
        expected = dict(enumerate(self._expected()))
        return [
            [LIKELY if expected.get(at) == each else UNLIKELY for at, each in enumerate(tokens)]
            for tokens in endings
        ]

    def end_tokens(self) -> list[int]:
        return [END]

    def generate(self, options: Options) -> Generation:
        self.require_idle()
        check_options(options.values)
        reply = decode(self._expected())
        generation = Generation(reply, self.length(), options.values, self._tokens.extend)
        self._generations.add(generation)
        return generation

    def require_idle(self) -> None:
        is_idle = not any(generation.running for generation in self._generations)
        require(is_idle, "the context is generating; read that to its end, or drop it, first")

    def _expected(self) -> list[int]:
        require(self._tokens, "the context is empty; append a prompt first")
        return [*self._script.fetch().encode()[self.length() - self._script.start :], END]


@dataclass
class Retrieved(Resource):
    """Both `embeddings` and `relevance`: rows of numbers."""

    rows: list[list[float]]
    token_count: int

    def packed(self) -> str:
        return base64.b64encode(array("f", [x for row in self.rows for x in row])).decode()

    def dimensions(self) -> int:
        return len(self.rows[0]) if self.rows else 0

    def scores(self) -> list[float]:
        return [score for (score,) in self.rows]

    def usage(self) -> llm_types.Usage:
        return llm_types.Usage(self.token_count, 0)

    def truncated(self) -> list[int]:
        return []
