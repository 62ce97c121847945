"""One connection to a SQLite file, which bounds its results, its file and that file's log."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes

import apsw

CACHE_KIB = 512

_VALUE_BYTES = 32
"""What a value costs in a result, beside its contents."""
_SIZED = (str, bytes)
_KEPT_LOG_BYTES = 8 << 20
_CHECKPOINT_PAGES = 1000
"""SQLite's default."""
_PACED_BYTES = 64 << 10
_CACHED_BYTES = 64 << 10
"""apsw keeps a statement's last parameters with it, so one with larger ones is not kept."""
_MESSAGE_CHARACTERS = 4096

Row = tuple[Any, ...]
Table = tuple[list[str], list[Row]]
"""The names of the columns, and the rows."""
Pace = Callable[[int], None] | None
"""Told the size of a long result as it grows. It may wait, or raise."""


class StateError(Exception):
    """A statement failed. The message goes to the guest."""


class Full(StateError):
    """The file has reached its limit, or its disk has."""


class Busy(StateError):
    """Another connection is writing. The same statement may be tried again."""


class FullLog(Busy):
    """A reader keeps the log from being emptied. Most are gone in a moment."""


@dataclass(frozen=True)
class Bounds:
    """The keys of `[limits]` that concern SQL."""

    host_memory_mib: int
    database_mib: int

    @property
    def result_bytes(self) -> int:
        """SQLite and Python each hold a copy, and Python's objects outweigh a small value."""
        return min(self.host_memory_mib << 17, 1 << 29)

    def measure(self, size: int) -> None:
        if size > self.result_bytes:
            raise self.too_large()

    def too_large(self) -> StateError:
        return StateError(
            f"a statement, a value or a result is over {self.result_bytes / (1 << 20):g} MiB; ask "
            "for less at a time, or raise `limits.host_memory_mib`, of which it may take an eighth"
        )


def connect(path: Path) -> apsw.Connection:
    """With no limits, and no wait for a lock: SQLite's own cannot be cut short."""
    # As a URI, since a path need not be UTF-8.
    name = f"file://{quote_from_bytes(bytes(path.absolute()))}"
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI
    connection = apsw.Connection(name, flags, statementcachesize=32)
    connection.config(apsw.SQLITE_DBCONFIG_ENABLE_FKEY, 1)  # As in Spin's build of SQLite.
    # These two are as in the first release. Stored texts and indexes depend on the digits.
    connection.config(apsw.SQLITE_DBCONFIG_FP_DIGITS, 15)
    connection.pragma("secure_delete", "ON")
    return connection


class Connection:
    """The file is opened by the first statement, so that only `execute` ever fails."""

    def __init__(self, path: Path, bounds: Bounds) -> None:
        self._path, self._bounds = path, bounds
        self._log = Path(f"{os.path.realpath(path)}-wal")  # SQLite follows links too.
        self._result_bytes = bounds.result_bytes
        self._opened: apsw.Connection | None = None

    @property
    def is_writing(self) -> bool:
        """Whether it holds the file's one lock for writing."""
        return self._opened is not None and self._opened.txn_state("main") == apsw.SQLITE_TXN_WRITE

    def execute(self, statement: str, parameters: Sequence[Any] = (), pace: Pace = None) -> Table:
        try:
            if self._opened is None:
                self._opened = self._open()
            return self._run(self._opened, statement, parameters, pace)
        except (apsw.Error, MemoryError, OverflowError, ValueError) as error:
            raise self._failure(error) from None

    def close(self) -> None:
        """Rolls back what was not committed."""
        if self._opened is not None:
            self._opened.close(force=True)
            self._opened = None

    def _configure(self, connection: apsw.Connection) -> None:
        connection.limit(apsw.SQLITE_LIMIT_LENGTH, self._bounds.result_bytes)
        file_bytes = self._bounds.database_mib << 20
        pages = min(file_bytes // connection.pragma("page_size"), (1 << 31) - 1)
        connection.execute(
            f"PRAGMA synchronous = FULL; PRAGMA cache_size = -{CACHE_KIB};"
            f"PRAGMA max_page_count = {pages};"
            f"PRAGMA wal_autocheckpoint = {min(pages // 2, _CHECKPOINT_PAGES)};"
            f"PRAGMA journal_size_limit = {min(file_bytes, _KEPT_LOG_BYTES)}"
        ).fetchall()

    def _open(self) -> apsw.Connection:
        connection = connect(self._path)
        try:
            self._configure(connection)
        except BaseException:
            connection.close(force=True)
            raise
        return connection

    def _run(
        self, connection: apsw.Connection, statement: str, parameters: Sequence[Any], pace: Pace
    ) -> Table:
        columns: list[str] | None = None

        def admit(cursor: apsw.Cursor, prepared: str, _: object) -> bool:
            """Called for each statement of the text, once it is compiled and before it runs."""
            nonlocal columns
            if columns is None:
                if len(prepared) < len(statement) and not _is_blank(statement, len(prepared)):
                    raise StateError("the text holds more than one statement; send one at a time")
                if (wanted := cursor.bindings_count) != len(parameters):
                    raise apsw.BindingsError(f"it takes {wanted} values, and got {len(parameters)}")
                if not cursor.is_readonly or connection.in_transaction:
                    self._bound_log(connection, writes=not cursor.is_readonly)
                columns = self._names(cursor.get_description())
            return True

        if "\0" in statement:
            raise StateError("the statement holds a NUL character; pass that text as a parameter")
        cursor = connection.cursor()
        cursor.exec_trace = admit
        rows: list[Row] = []
        size, checked_at = 0, 0
        can_cache = size_of(parameters) <= _CACHED_BYTES
        try:
            for row in cursor.execute(statement, parameters, can_cache=can_cache):
                if not rows:
                    # It was compiled again if another connection had changed a table. apsw keeps
                    # each form of description once it is made, so this asks for the other.
                    columns = self._names(cursor.description)
                size += size_of(row)
                if size > self._result_bytes:
                    raise self._bounds.too_large()
                if pace and size > checked_at + _PACED_BYTES:
                    pace(checked_at := size)
                rows.append(row)
        except BaseException:
            # A write with RETURNING has been done by its first row, and closing would commit it.
            connection.set_commit_hook(lambda: True)
            cursor.close(force=True)
            connection.set_commit_hook(None)
            raise
        return columns or [], rows

    def _names(self, description: Sequence[Row]) -> list[str]:
        names = [column[0] for column in description]
        if sum(map(len, names)) > self._result_bytes:
            raise self._bounds.too_large()
        return names

    def _bound_log(self, connection: apsw.Connection, writes: bool) -> None:
        """No write begins on a full log, and one transaction adds at most the file's size to it.

        SQLite empties the log by itself, but never past the oldest reader, and only on a commit.
        """
        state, limit = connection.txn_state("main"), self._bounds.database_mib
        if state == apsw.SQLITE_TXN_WRITE or self._log_bytes() <= limit << 20:
            return
        try:
            connection.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
        except (apsw.BusyError, apsw.LockedError):
            if writes:
                raise FullLog(
                    f"the write-ahead log has {limit} MiB, and cannot be emptied while an older "
                    "transaction is open; end that one, or raise `limits.database_mib`"
                ) from None

    def _log_bytes(self) -> int:
        try:
            return self._log.stat().st_size
        except OSError:
            return 0

    def _failure(self, error: Exception) -> StateError:
        code = getattr(error, "extendedresult", None)
        match error:
            # A transaction that has read an older state can never write.
            case apsw.BusyError() if code != apsw.SQLITE_BUSY_SNAPSHOT:
                return Busy(str(error))
            case apsw.FullError():
                limit = self._bounds.database_mib
                return Full(f"the disk is full, or the file has {limit} MiB (limits.database_mib)")
            case apsw.TooBigError() | OverflowError():
                return self._bounds.too_large()
            case apsw.NoMemError() | MemoryError():
                return StateError(
                    f"out of memory: SQL has what is left of {self._bounds.host_memory_mib} MiB, "
                    f"and no result may be over {self._bounds.result_bytes / (1 << 20):g} MiB; "
                    "ask for less at a time, or raise `limits.host_memory_mib`"
                )
            case apsw.AuthError():
                return StateError(f"{error}: ATTACH, and pragmas that reach the host, are denied")
            case apsw.Error() if "Could not insert a new vector chunk" in str(error):
                return StateError(  # sqlite-vec drops the cause.
                    f"{error}: it may be over an eighth of `limits.host_memory_mib` (lower the "
                    "table's `chunk_size`), or the file may have reached `limits.database_mib`"
                )
        return StateError(str(error)[:_MESSAGE_CHARACTERS])


def size_of(row: Sequence[Any]) -> int:
    size = _VALUE_BYTES * len(row)
    for value in row:
        if isinstance(value, _SIZED):
            size += len(value)
    return size


def _is_blank(text: str, start: int) -> bool:
    """Whether nothing but spaces, semicolons and comments stands from `start` on."""
    while start < len(text):
        if text[start] in " \t\n\f\r;":
            start += 1
            continue
        if not (closer := {"--": "\n", "/*": "*/"}.get(text[start : start + 2])):
            return False
        if (end := text.find(closer, start + 2)) < 0:
            break
        start = end + len(closer)
    return True
