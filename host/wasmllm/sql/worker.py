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
