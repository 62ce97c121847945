"""Spin's `sqlite` interface in its four versions, which run a guest's own SQL."""

import itertools
import sqlite3
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from wasmllm.capabilities.state.database import Database, Full, Row, Session, StateError
from wasmllm.capabilities.state.labels import Labels
from wasmllm.sandbox import Err, Guest, Interface, Interrupted, Pending, Variant

_CASES = {int: "integer", float: "real", str: "text", bytes: "blob", type(None): "null"}
_DENIED_FUNCTIONS = ("load_extension", "fts3_tokenizer")
"""Each can make SQLite run native code of the caller's choosing."""
_ALLOWED_PRAGMAS = frozenset(
    """
    application_id auto_vacuum case_sensitive_like collation_list data_version defer_foreign_keys
    encoding foreign_key_check foreign_key_list foreign_keys freelist_count function_list
    ignore_check_constraints incremental_vacuum index_info index_list index_xinfo integrity_check
    legacy_alter_table module_list optimize page_count query_only quick_check recursive_triggers
    secure_delete table_info table_list table_xinfo user_version wal_checkpoint
    """.split()  # noqa: SIM905
)
_HOSTS_PRAGMAS = frozenset(
    """
    busy_timeout cache_size journal_mode journal_size_limit locking_mode max_page_count mmap_size
    page_size synchronous temp_store wal_autocheckpoint
    """.split()  # noqa: SIM905
)
"""Apps set these out of habit. They can be read, and setting them does nothing."""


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
        stream = self._session.stream(_Results(rows), itertools.chain(rows, *rows))
        return columns, stream, Pending()

    def last_insert_rowid(self) -> int:
        return int(self._session.execute("SELECT last_insert_rowid()")[1][0][0])

    def changes(self) -> int:
        return int(self._session.execute("SELECT changes()")[1][0][0])

    last_insert_rowid_async, changes_async = last_insert_rowid, changes

    def close(self) -> None:
        self._session.close()


class Sqlite:
    def __init__(self, guest: Guest, databases: Mapping[str, Database]) -> None:
        self._guest = guest
        self._labels = Labels(guest, "sqlite_databases", databases)
        self._watchdog: _Watchdog | None = None

    def connection_open(self, label: str) -> Connection:
        session = Session(self._labels.require(label), self._guest)
        session.connection.set_authorizer(_authorize)
        session.connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 4096)
        if sys.version_info >= (3, 12):
            session.connection.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE)
        if self._watchdog is None:
            self._watchdog = self._guest.provide(_Watchdog(self._guest))
        self._watchdog.watch(session)
        return Connection(session)

    connection_open_async = connection_open


class NumberedSqlite:
    """The unversioned interface, where a connection is a number."""

    def __init__(self, sqlite: Sqlite) -> None:
        self._sqlite = sqlite
        self._connections: dict[int, Connection] = {}
        self._numbers = itertools.count()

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


class _Watchdog:
    """Stops a guest's statement when the guest's time is up, or its client has left.

    A progress handler would take the GIL all through a query, and still miss a run of slow steps.
    """

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="wasmllm-sql-watchdog", daemon=True).start()

    def watch(self, session: Session) -> None:
        with self._lock:
            self._sessions.add(session)

    def close(self) -> None:
        self._ended.set()
        self._guest.wake()

    def _run(self) -> None:
        with suppress(Interrupted):
            self._guest.wait(self._ended.is_set)
        # Again and again, since an interrupt just before a statement begins is lost.
        while not self._ended.is_set():
            with self._lock:
                for session in self._sessions:
                    session.interrupt()
            self._ended.wait(0.05)


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_ATTACH:
        # VACUUM attaches a nameless temporary file. VACUUM INTO names one, and is denied here too.
        return sqlite3.SQLITE_OK if first == "" else sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _DENIED_FUNCTIONS:
        return sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_PRAGMA and (name := str(first).lower()) not in _ALLOWED_PRAGMAS:
        if name not in _HOSTS_PRAGMAS:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK if second is None else sqlite3.SQLITE_IGNORE
    return sqlite3.SQLITE_OK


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
