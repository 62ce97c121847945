"""The host's end of an app's SQL workers."""

import socket
import threading
from contextlib import suppress

import msgspec

from wasmllm.forking import Forker
from wasmllm.sql import messages
from wasmllm.sql.connection import Bounds, StateError

IDLE_WORKERS = 16

_GROWN_BYTES = 8 << 20
"""A worker that has once needed this much is not kept, since it may not give the memory back."""
_REPORTS = msgspec.msgpack.Decoder[messages.Report](messages.Report)


class Worker:
    """One thread at a time talks to it. Any may `kill` it."""

    def __init__(self, end: socket.socket, lifeline: socket.socket, bounds: Bounds) -> None:
        # A character of a result takes up to four bytes, and the columns' names count apart.
        self.channel = messages.Channel(end, _REPORTS, 8 * bounds.result_bytes + (1 << 20))
        self.pid: int | None = None
        """Known from its first report."""
        self.peak_heap_bytes = 0
        self._lifeline = lifeline
        lifeline.setblocking(False)

    @property
    def is_alive(self) -> bool:
        try:
            self._lifeline.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def has_grown(self) -> bool:
        return max(self.peak_heap_bytes, 8 * self.channel.largest) > _GROWN_BYTES

    def kill(self) -> None:
        """Whatever it is doing. Whoever waits for its report finds the channel closed."""
        for end in (self._lifeline, self.channel.socket):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self.channel.close()
        self._lifeline.close()


class Pool:
    """A worker never serves two apps. No process starts until one is needed."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._forker = Forker("wasmllm.sql.worker", (bounds.host_memory_mib, bounds.database_mib))

    def borrow(self) -> Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).is_alive:
                    return worker
                worker.close()
            try:
                return Worker(*self._forker.fork(), self._bounds)
            except OSError as error:
                raise StateError(f"cannot start a process for SQL: {error.strerror}") from None

    def give_back(self, worker: Worker) -> None:
        """Its connections have been closed."""
        with self._lock:
            if len(self._idle) < IDLE_WORKERS and not worker.has_grown and worker.is_alive:
                self._idle.append(worker)
            else:
                worker.close()

    def close(self) -> None:
        """After every worker has been given back. They have let go of their files on return."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            self._forker.close()
