"""What waits to be sent to a worker: at most one command for each request."""

import math
import threading
import time
from collections.abc import Mapping

from wasmllm.engine.messages import Acknowledge, Cancel, Command, Submit


class Outbox:
    """The requests of a tenant that has a delay wait for so long after the worker is ready."""

    def __init__(self, delays: Mapping[str, float]) -> None:
        self._delays = delays
        self._changed = threading.Condition(threading.Lock())
        self._commands: dict[int, Command] = {}
        self._ready_at = math.inf
        self._closed = False

    def put(self, command: Command) -> None:
        with self._changed:
            match self._commands.get(command.number), command:
                case Submit(), Cancel():
                    del self._commands[command.number]
                case Acknowledge(number, earlier), Acknowledge(_, tokens):
                    self._commands[number] = Acknowledge(number, earlier + tokens)
                case None | Acknowledge(), _ if not self._closed:
                    self._commands[command.number] = command
                    self._changed.notify()

    def is_clear_for(self, command: Command) -> bool:
        """Whether it would be the next to go, and at once."""
        with self._changed:
            return not self._commands and self._due(command) <= time.monotonic()

    def take(self) -> Command | None:
        """Waits for the next command, or returns None once closed."""
        with self._changed:
            while not self._closed:
                now, soonest = time.monotonic(), math.inf
                for number in self._commands:
                    if (due := self._due(self._commands[number])) <= now:
                        return self._commands.pop(number)
                    soonest = min(soonest, due)
                self._changed.wait(None if soonest == math.inf else soonest - now)
        return None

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

    def _due(self, command: Command) -> float:
        if isinstance(command, Submit) and command.request.tenant in self._delays:
            return self._ready_at + self._delays[command.request.tenant]
        return -math.inf
