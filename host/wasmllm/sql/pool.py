"""The host's end of an app's SQL workers."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec

from wasmllm.sql import messages
from wasmllm.sql.connection import Bounds, StateError

IDLE_WORKERS = 16

_GROWN_BYTES = 8 << 20
"""A worker that has once needed this much is not kept, since it may not give the memory back."""
_ENDING_SECONDS = 10
_INHERITED = ("PYTHON", "LD_", "DYLD_", "LANG", "LC_", "HOME", "TZ", "TMPDIR", "SQLITE_TMPDIR")
"""The starts of the variables that a worker gets. The host's others may hold secrets."""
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
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def borrow(self) -> Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).is_alive:
                    return worker
                worker.close()
            try:
                return self._fork()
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
            if self._parent:
                process, control = self._parent
                self._parent = None
                control.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_ENDING_SECONDS)
                process.kill()
                process.wait()

    def _fork(self) -> Worker:
        if self._parent is None or self._parent[0].poll() is not None:
            if self._parent:
                self._parent[1].close()
            self._parent = self._start_parent()
        (end, their_end), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        worker = Worker(end, lifeline, self._bounds)
        with their_end, their_lifeline:
            try:
                theirs = [their_end.fileno(), their_lifeline.fileno()]
                socket.send_fds(self._parent[1], [b"\0"], theirs)
            except OSError:
                worker.close()
                raise
        return worker

    def _start_parent(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        arguments = theirs.fileno(), self._bounds.host_memory_mib, self._bounds.database_mib
        with ours, theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "wasmllm.sql.worker", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env={key: text for key, text in os.environ.items() if key.startswith(_INHERITED)},
            )
            return process, ours.dup()
