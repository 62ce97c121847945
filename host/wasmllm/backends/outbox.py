"""What waits to be sent to a worker: at most one command for each request."""

import math
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from wasmllm.engine.messages import Acknowledge, Cancel, Command, Submit
from wasmllm.inference import (
    Chat,
    DetokenizeRequest,
    EmbedRequest,
    EvaluateRequest,
    GenerateRequest,
    Image,
    Request,
    RerankRequest,
    Text,
    TokenizeRequest,
    Tokens,
)

WINDOW_BYTES = 32 << 20
"""Once the worker has so much of a tenant's large requests, the next waits here, uncopied."""
_LARGE_BYTES = 256 << 10
_ID_BYTES = 40
_MESSAGE_BYTES = 512
_BOOKMARKED_BYTES = 8
"""For each token that a query does not send. The worker copies only the list of them."""
_ENCODED_BYTES = 8
"""For each byte of a text to embed, which may be a token."""


class Outbox:
    """The requests of a tenant that has a delay wait for so long after the worker is ready."""

    def __init__(self, delays: Mapping[str, float]) -> None:
        self._delays = delays
        self._changed = threading.Condition(threading.Lock())
        self._commands: dict[int, Command] = {}
        self._large: dict[int, int] = {}
        """The size of each large request that waits."""
        self._sent: dict[int, tuple[str, int]] = {}
        """The tenant and size of each large one that the worker has not yet dealt with."""
        self._ready_at = math.inf
        self._closed = False

    def put(self, command: Command) -> None:
        size = _size_in_worker(command.request) if isinstance(command, Submit) else 0
        with self._changed:
            if size > _LARGE_BYTES:
                self._large[command.number] = size
            match self._commands.get(command.number), command:
                case Submit(), Cancel():
                    del self._commands[command.number]
                    self._large.pop(command.number, None)
                case Acknowledge(number, earlier), Acknowledge(_, tokens):
                    self._commands[number] = Acknowledge(number, earlier + tokens)
                case None | Acknowledge(), _ if not self._closed:
                    self._commands[command.number] = command
                    self._changed.notify()

    def is_clear_for(self, submit: Submit) -> bool:
        """Whether it would be the next to go, and at once, and need not be counted."""
        if _size_in_worker(submit.request) > _LARGE_BYTES:
            return False
        with self._changed:
            return not self._commands and self._due(submit) <= time.monotonic()

    def take(self) -> Command | None:
        """Waits for the next command, or returns None once closed."""
        with self._changed:
            while not self._closed:
                now, soonest = time.monotonic(), math.inf
                for number in self._commands:
                    if (due := self._due(self._commands[number])) <= now:
                        return self._send(number)
                    soonest = min(soonest, due)
                self._changed.wait(None if soonest == math.inf else soonest - now)
        return None

    def dealt_with(self, number: int) -> None:
        """The worker has sent news of the request, so it no longer holds its input."""
        if number in self._sent:
            with self._changed:
                self._sent.pop(number, None)
                self._changed.notify()

    def worker_is_ready(self) -> None:
        with self._changed:
            self._ready_at = time.monotonic()
            self._changed.notify()

    def close(self) -> set[int]:
        """Returns the numbers of the requests that were never sent."""
        with self._changed:
            commands, self._commands, self._closed = self._commands, {}, True
            self._changed.notify()
        return {number for number, command in commands.items() if isinstance(command, Submit)}

    def _send(self, number: int) -> Command:
        match command := self._commands.pop(number):
            case Submit(_, request) if number in self._large:
                self._sent[number] = request.tenant, self._large.pop(number)
            case Cancel():
                self._sent.pop(number, None)
        return command

    def _due(self, command: Command) -> float:
        if not isinstance(command, Submit):
            return -math.inf
        tenant = command.request.tenant
        if command.number in self._large:
            held = sum(size for holder, size in self._sent.values() if holder == tenant)
            if held >= WINDOW_BYTES:
                return math.inf
        return self._ready_at + self._delays[tenant] if tenant in self._delays else -math.inf


def _size_in_worker(input: Request[Any] | Text | Tokens | Chat) -> int:
    match input:
        case GenerateRequest(prompt=prompt) | TokenizeRequest(prompt=prompt):
            return _size_in_worker(prompt)
        case Text(text):
            return sys.getsizeof(text)
        case Chat(messages):
            images = (part for each in messages for part in each.content if isinstance(part, Image))
            texts = _MESSAGE_BYTES * len(messages) + sum(map(sys.getsizeof, input.texts()))
            return texts + sum(len(each.data) for each in images)
        case Tokens(ids) | DetokenizeRequest(tokens=ids):
            return _ID_BYTES * len(ids)
        case EvaluateRequest(queries=queries):
            bookmarked = sum(query.after.length for query in queries if query.after)
            return _ID_BYTES * sum(len(q.tokens) for q in queries) + _BOOKMARKED_BYTES * bookmarked
        case EmbedRequest(texts=texts):
            return _ENCODED_BYTES * sum(map(sys.getsizeof, texts))
        case RerankRequest(query=query, documents=texts):
            return _ENCODED_BYTES * (sum(map(sys.getsizeof, texts)) + len(query) * len(texts))
    return 0
