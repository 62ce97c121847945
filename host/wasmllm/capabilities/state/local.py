"""The host's own statements, which run in its process on connections that requests pass on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wasmllm.ledger import Charge
from wasmllm.sandbox import Guest
from wasmllm.sql.connection import Bounds, Connection, Table

IDLE_CONNECTIONS = 2

_OBJECT_FACTOR = 3
"""What Python's objects for short keys take, over what they count in a result."""


class Connections:
    """To one file. Opening one costs as much as twenty reads."""

    def __init__(self, path: Path, bounds: Bounds) -> None:
        self._path, self._bounds = path, bounds
        self._idle: list[Connection] = []

    def borrow(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self._path, self._bounds)

    def give_back(self, connection: Connection) -> None:
        if len(self._idle) < IDLE_CONNECTIONS and not connection.is_writing:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class LocalConnection:
    """A guest's use of one. A long result is read in the guest's turns, and charged as it grows."""

    def __init__(self, connections: Connections, guest: Guest) -> None:
        self._connections, self._guest = connections, guest
        self._borrowed: Connection | None = None
        self._rows = Charge(guest.ledger.memory)

    @property
    def is_writing(self) -> bool:
        return self._borrowed is not None and self._borrowed.is_writing

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Table:
        if self._borrowed is None:
            self._borrowed = self._connections.borrow()
        try:
            return self._borrowed.execute(statement, parameters, self._pace)
        finally:
            if self._rows.size:
                self._rows.close()

    def close(self) -> None:
        borrowed, self._borrowed = self._borrowed, None
        if borrowed:
            self._connections.give_back(borrowed)

    def _pace(self, size: int) -> None:
        self._rows.resize(_OBJECT_FACTOR * size)
        self._guest.pace()
