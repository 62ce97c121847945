"""The processes that run an app's SQL. This one only forks them, which is quick and shares memory.

Each worker serves one guest at a time, so what the system can limit for a process, it limits for
that guest. A worker ends the moment that the host closes its lifeline, or dies.
"""

import codecs
import gc
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import apsw
import msgspec

from wasmllm.sql import messages
from wasmllm.sql.connection import Bounds, Row, StateError
from wasmllm.sql.temporary import TemporaryFiles
from wasmllm.sql.untrusted import UntrustedConnection, extend

_INTERPRETER_MIB = 96
_COMMANDS = msgspec.msgpack.Decoder[messages.Command](messages.Command)


class _Worker:
    def __init__(self, end: socket.socket, bounds: Bounds) -> None:
        self._channel = messages.Channel(end, _COMMANDS, sys.maxsize)
        self._bounds = bounds
        self._connections: dict[int, UntrustedConnection] = {}
        self._temporary = TemporaryFiles(self._ask_for_disk)

    def serve(self) -> None:
        self._channel.send(messages.Started(os.getpid()))
        while True:
            match self._channel.receive():
                case messages.Execute() as command:
                    self._channel.send(self._execute(command))
                case messages.Close(number) if number in self._connections:
                    apsw.hard_heap_limit(0)  # Rolling back may need memory.
                    self._connections.pop(number).close()
                    self._temporary.settle()

    def _execute(self, command: messages.Execute) -> messages.Executed:
        if (connection := self._connections.get(command.connection)) is None:
            connection = UntrustedConnection(Path(os.fsdecode(command.path)), self._bounds)
            self._connections[command.connection] = connection
        # SQLite can bound only a whole process. Near the soft limit it gives up cached pages.
        apsw.hard_heap_limit(max(1, command.heap_limit))
        apsw.soft_heap_limit(max(1, command.heap_limit))
        columns: list[str] = []
        rows: list[Row] = []
        failure = None
        try:
            columns, rows = connection.execute(command.statement, command.parameters)
        except StateError as error:
            failure = self._describe(error)
        return messages.Executed(
            columns,
            rows,
            failure,
            connection.is_writing,
            apsw.memory_used(),
            apsw.memory_high_water(),
            self._temporary.settle(),
        )

    def _describe(self, error: StateError) -> tuple[messages.FailureKind, str]:
        if self._temporary.was_refused:
            return "other", (
                f"the app's temporary tables and sorts would take over {self._bounds.database_mib} "
                "MiB of disk; use an index or fewer rows, or raise `limits.database_mib`"
            )
        kinds = (kind for kind, each in messages.FAILURES.items() if isinstance(error, each))
        return next(kinds), str(error)

    def _ask_for_disk(self, size: int) -> bool:
        self._channel.send(messages.WantsDisk(size))
        return self._channel.receive() == messages.Verdict(granted=True)


def _work(end: socket.socket, lifeline: socket.socket, bounds: Bounds) -> None:
    def end_with_lifeline() -> None:
        with suppress(OSError):
            lifeline.recv(1)
        os._exit(0)  # To SQLite this is a crash, after which a file is whole.

    threading.Thread(target=end_with_lifeline, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _Worker(end, bounds).serve()


def _prepare(bounds: Bounds) -> None:
    # Requests in flight outlast a signal to the host's whole group. Nobody collects a worker.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # For what SQLite's own limit misses: Python's copy of a row, and a library's own allocations.
    most = (_INTERPRETER_MIB + 2 * bounds.host_memory_mib) << 20
    with suppress(ValueError, OSError, OverflowError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    # Text in a database need not be UTF-8, and apsw has no other way to be told what to do then.
    codecs.register_error("strict", codecs.replace_errors)
    gc.freeze()  # A collection would touch, and so copy, every page that the workers share.


def main(control: socket.socket, bounds: Bounds) -> None:
    _prepare(bounds)
    # While this is open, no connection has to load sqlite-vec from its file again.
    extend(keeper := apsw.Connection(":memory:"))
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        end, lifeline = (socket.socket(fileno=each) for each in descriptors)
        # If there is no room for a process, the host finds these closed.
        with end, lifeline, suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    _work(end, lifeline, bounds)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
    keeper.close()
    with suppress(ChildProcessError):
        os.wait()  # For all of them, since they are not collected.


if __name__ == "__main__":
    descriptor, *limits = map(int, sys.argv[1:])
    main(socket.socket(fileno=descriptor), Bounds(*limits))
