"""SQLite databases, which outlive a request. A write is on disk once it is committed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from wasmllm_sdk import _host
from wasmllm_sdk._bindings.imports import spin_sqlite

__all__ = ["Connection", "Row", "SqliteError", "Value", "open"]

Value = int | float | str | bytes | None
Row = dict[str, Any]
"""Values by the names of their columns. Tell two columns of one name apart with `AS`."""


class SqliteError(Exception):
    """A database was not granted, or a statement failed."""


def _exception(error: spin_sqlite.Error) -> SqliteError:
    if isinstance(error, spin_sqlite.Error_Io):
        return SqliteError(error.value)
    if isinstance(error, spin_sqlite.Error_DatabaseFull):
        return SqliteError("the database or its disk is full")
    return SqliteError(
        "the database was not granted; add it to the component's `sqlite_databases` in spin.toml"
    )


_calls_host = _host.translating(_exception, "FakeSqlite")


class Connection:
    """Outside `transaction`, each statement is committed by itself."""

    def __init__(self, connection: spin_sqlite.Connection) -> None:
        self._open: spin_sqlite.Connection | None = connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @_calls_host
    def execute(self, statement: str, parameters: Sequence[Value] = ()) -> list[Row]:
        """Run one statement, with a parameter for each `?` in it."""
        if isinstance(parameters, str | bytes | dict):
            raise TypeError("parameters must be a list, with a value for each `?`")
        values = [_host_value(value) for value in parameters]
        result = self._connection.execute(_host.text(statement, "a statement"), values)
        return [
            dict(zip(result.columns, map(_python_value, row.values), strict=True))
            for row in result.rows
        ]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's statements together, or none of them if it raises."""
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(SqliteError):  # Some failures have rolled it back already.
                self.execute("ROLLBACK")
            raise

    @property
    def last_insert_rowid(self) -> int:
        return self._connection.last_insert_rowid()

    @property
    def changes(self) -> int:
        """How many rows the last INSERT, UPDATE or DELETE changed."""
        return self._connection.changes()

    def close(self) -> None:
        if self._open is not None:
            with self._open:
                self._open = None

    @property
    def _connection(self) -> spin_sqlite.Connection:
        if self._open is None:
            raise SqliteError("the connection has been closed; open it again")
        return self._open


@_calls_host
def open(label: str = "default") -> Connection:
    """Open one of the component's `sqlite_databases`."""
    return Connection(spin_sqlite.Connection.open(_host.text(label, "a label")))


def _host_value(value: object) -> spin_sqlite.Value:
    match value:
        case None:
            return spin_sqlite.Value_Null()
        case int():
            return spin_sqlite.Value_Integer(_host.signed(value, "a parameter"))
        case float():
            return spin_sqlite.Value_Real(value)
        case str():
            return spin_sqlite.Value_Text(_host.text(value, "a parameter"))
        case bytes() | bytearray() | memoryview():
            return spin_sqlite.Value_Blob(bytes(value))
    raise TypeError(f"SQLite cannot store a {type(value).__name__}; pass a number, text or bytes")


def _python_value(value: spin_sqlite.Value) -> Value:
    return None if isinstance(value, spin_sqlite.Value_Null) else value.value
