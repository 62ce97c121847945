"""The processes that run an app's SQL. This one only forks them, which is quick and shares memory.

Each worker serves one guest at a time, so what the system can limit for a process, it limits for
that guest. To SQLite, a worker that its lifeline ends has crashed, after which a file is whole.
"""

import codecs
import os
import socket
import sys
from pathlib import Path

import apsw
import msgspec

from wasmllm.forking import limit_data, serve_forks
from wasmllm.sql import messages
from wasmllm.sql.connection import Bounds, Row, StateError
from wasmllm.sql.temporary import TemporaryFiles
from wasmllm.sql.untrusted import UntrustedConnection, extend

_INTERPRETER_MIB = 96
_SMALL_HEAP_BYTES = 4 << 20
_COMMANDS = msgspec.msgpack.Decoder[messages.Command](messages.Command)


class _Worker:
    def __init__(self, end: socket.socket, bounds: Bounds) -> None:
        self._channel = messages.Channel(end, _COMMANDS, sys.maxsize)
        self._bounds = bounds
        self._connections: dict[int, UntrustedConnection] = {}
        self._path = b""
        """That of the latest connection."""
        self._spare: UntrustedConnection | None = None
        """To that file, and never used."""
        self._heap_limit = 0
        self._is_awaited = False
        """Whether the host waits for a report, and so would answer a question."""
        self._temporary = TemporaryFiles(self._ask_for_disk)

    def serve(self) -> None:
        self._channel.send(messages.Started(os.getpid()))
        while True:
            command = self._channel.receive()
            self._is_awaited = isinstance(command, messages.Execute)
            if isinstance(command, messages.Execute):
                self._channel.send(self._execute(command))
            elif isinstance(command, messages.Close):
                self._close(command.connection)

    def _connect(self, path: bytes) -> UntrustedConnection:
        spare, self._spare = self._spare, None
        if spare and path == self._path and _read_schema(spare):
            return spare
        if spare:
            spare.close()
        self._path = path
        return UntrustedConnection(Path(os.fsdecode(path)), self._bounds)

    def _close(self, number: int) -> None:
        """The next connection is opened now, while nobody waits for it."""
        _limit_heap(0)  # Rolling back may need memory.
        self._connections.pop(number).close()
        self._temporary.settle()
        if not self._connections and apsw.memory_high_water() < _SMALL_HEAP_BYTES:
            _limit_heap(_SMALL_HEAP_BYTES)  # The schema may have grown, and nobody is charged.
            self._spare = self._connect(self._path)
            _read_schema(self._spare)
        _limit_heap(self._heap_limit)

    def _execute(self, command: messages.Execute) -> messages.Executed:
        if command.heap_limit != self._heap_limit:
            self._heap_limit = command.heap_limit
            _limit_heap(command.heap_limit)
        if (connection := self._connections.get(command.connection)) is None:
            connection = self._connections[command.connection] = self._connect(command.path)
        columns: list[str] = []
        rows: list[Row] = []
        failure = None
        try:
            columns, rows = connection.execute(command.statement, command.parameters)
        except StateError as error:
            failure = self._describe(error)
        return messages.Executed(
            columns,
            *messages.in_batches(rows),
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
        if not self._is_awaited:
            return False  # A closing connection rolls back a file that it is about to delete.
        self._channel.send(messages.WantsDisk(size))
        return self._channel.receive() == messages.Verdict(granted=True)


def _limit_heap(size: int) -> None:
    """SQLite can bound only a whole process. Near the soft limit it gives up cached pages."""
    apsw.hard_heap_limit(size)
    apsw.soft_heap_limit(size)


def _read_schema(connection: UntrustedConnection) -> bool:
    """Again, if it has changed: SQLite refuses some statements by the old one without a look."""
    try:
        connection.execute("SELECT 1 FROM sqlite_schema LIMIT 0")
    except StateError:
        return False
    return True


def main(bounds: Bounds) -> None:
    # For what SQLite's own limit misses: Python's copy of a row, and a library's own allocations.
    limit_data((_INTERPRETER_MIB + 2 * bounds.host_memory_mib) << 20)
    # Text in a database need not be UTF-8, and apsw has no other way to be told what to do then.
    codecs.register_error("strict", codecs.replace_errors)
    # While this is open, no connection has to load sqlite-vec from its file again.
    extend(keeper := apsw.Connection(":memory:"))
    serve_forks(lambda channel: _Worker(channel, bounds).serve())
    keeper.close()


if __name__ == "__main__":
    main(Bounds(*map(int, sys.argv[1:-1])))
