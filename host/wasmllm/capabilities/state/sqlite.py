"""Spin's `sqlite` interface in its four versions, which run a guest's own SQL."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wasmllm.capabilities.state.database import Database, Session, objects_in
from wasmllm.capabilities.state.labels import Labels
from wasmllm.capabilities.state.remote import Loan
from wasmllm.sandbox import Err, Guest, Interface, Pending, Variant
from wasmllm.sql.connection import Full, Row, StateError

_MOST_WORKERS = 3
"""For one guest. Each crash costs the host a process and a line of its log."""
_CASES = {int: "integer", float: "real", str: "text", bytes: "blob", type(None): "null"}


class _Results(Sequence[Any]):
    """Rows in the interface's form, which is several times larger, and so is made one at a time."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Results(self._rows[index])
        return {"values": [Variant(_CASES[type(value)], value) for value in self._rows[index]]}


class Connection:
    def __init__(self, session: Session) -> None:
        self._session = session

    def execute(self, statement: str, parameters: list[Variant]) -> dict[str, object]:
        columns, rows = self._session.execute(statement, [value.value for value in parameters])
        return {"columns": columns, "rows": _Results(rows)}

    def execute_async(self, statement: str, parameters: list[Variant]) -> tuple[object, ...]:
        columns, rows = self._session.execute(statement, [value.value for value in parameters])
        stream = self._session.stream(_Results(rows), objects_in(rows))
        return columns, stream, Pending()

    def last_insert_rowid(self) -> int:
        return int(self._session.execute("SELECT last_insert_rowid()")[1][0][0])

    def changes(self) -> int:
        return int(self._session.execute("SELECT changes()")[1][0][0])

    last_insert_rowid_async, changes_async = last_insert_rowid, changes

    def close(self) -> None:
        self._session.close()


class Sqlite:
    def __init__(
        self, guest: Guest, databases: Mapping[str, Database], borrow: Callable[[], Loan]
    ) -> None:
        self._guest = guest
        self._labels = Labels(guest, "sqlite_databases", databases)
        self._borrow = borrow
        self._loan: Loan | None = None
        self._loans = 0

    def connection_open(self, label: str) -> Connection:
        return Connection(self.connect(self._labels.require(label)))

    connection_open_async = connection_open

    def connect(self, database: Database) -> Session:
        """Always a new connection, so that no transaction, table or setting passes to a request."""
        if self._loan is None or self._loan.has_ended:
            if self._loans == _MOST_WORKERS:
                raise StateError(f"SQL has crashed {self._loans} times, the most for one request")
            self._loan = self._borrow()
            self._loans += 1
        return Session(database, self._guest, self._loan.connect(database.path))

    def close(self) -> None:
        if self._loan:
            self._loan.close()


class NumberedSqlite:
    """The unversioned interface, where a connection is a number."""

    def __init__(self, sqlite: Sqlite) -> None:
        self._sqlite = sqlite
        self._connections: dict[int, Connection] = {}
        self._numbers = itertools.count()

    @property
    def is_held(self) -> bool:
        return bool(self._connections)

    def open(self, label: str) -> int:
        self._connections[number := next(self._numbers)] = self._sqlite.connection_open(label)
        return number

    def execute(self, number: int, statement: str, parameters: list[Variant]) -> dict[str, object]:
        if number not in self._connections:
            raise Err("invalid-connection")
        return self._connections[number].execute(statement, parameters)

    def close(self, number: int | None = None) -> None:
        """The guest closes one; its end closes all."""
        for each in list(self._connections) if number is None else [number]:
            if connection := self._connections.pop(each, None):
                connection.close()


def _error(error: StateError) -> Variant:
    return Variant("database-full") if isinstance(error, Full) else Variant("io", str(error))


INTERFACES = (
    Interface("spin:sqlite/sqlite@3.1.0", Sqlite, {"connection": Connection}, {StateError: _error}),
    Interface("spin:sqlite/sqlite@3.0.0", Sqlite, {"connection": Connection}, {StateError: _error}),
    Interface(
        "fermyon:spin/sqlite@2.0.0", Sqlite, {"connection": Connection}, {StateError: _error}
    ),
    Interface("fermyon:spin/sqlite", NumberedSqlite, errors={StateError: _error}),
)
