"""A SQLite file, and one guest's connection to it within the guest's limits."""

import random
import sqlite3
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from wasmllm.config.limits import Limits
from wasmllm.errors import ConfigError
from wasmllm.sandbox import Guest, Items

LOCK_PATIENCE_SECONDS = 30.0

_CACHE_KIB = 512
_VALUE_BYTES = 32
"""What a value costs in a result, beside its contents."""

Row = tuple[Any, ...]


class StateError(Exception):
    """A statement failed. The message goes to the guest."""


class Full(StateError):
    """The file has reached its limit, or its disk has."""


class Database:
    """Held open while its app is: the last connection to close would rewrite the file."""

    def __init__(self, path: Path, limits: Limits, schema: str = "") -> None:
        self.path = path
        self.waiting: list[Guest] = []
        """Those that found it locked, in order. A session that lets go of it wakes the first."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._anchor = sqlite3.connect(
                path, LOCK_PATIENCE_SECONDS, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise _unusable(path, error) from None
        try:
            # SQLite can bound only the whole process. Without this, one wide row could take all.
            self._anchor.execute(
                f"PRAGMA hard_heap_limit = {max(limits.host_memory_mib, 128) << 23}"
            )
            with suppress(sqlite3.OperationalError):  # A read-only file can still be read.
                self._anchor.execute("PRAGMA journal_mode = WAL")
            self._anchor.execute(schema)
            self._anchor.execute("SELECT count(*) FROM sqlite_master").fetchall()
        except sqlite3.Error as error:
            self._anchor.close()
            raise _unusable(path, error) from None

    def close(self) -> None:
        self._anchor.close()


class Session:
    """Never pooled, so no transaction, temporary table or setting passes to the next request."""

    def __init__(self, database: Database, guest: Guest) -> None:
        self._guest = guest
        self._waiting = database.waiting
        # SQLite and Python each hold a copy, and Python's objects outweigh a small value.
        self._max_bytes = min(guest.limits.host_memory_mib << 17, 1 << 29)
        self._closing = threading.Lock()
        self._closed = False
        try:
            # No time-out: SQLite's own wait for a lock cannot be cut short.
            self.connection = sqlite3.connect(
                database.path, 0, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise StateError(str(error)) from None
        self._cache = guest.charge(_CACHE_KIB << 10)
        try:
            self._configure()
        except BaseException:
            self.close()
            raise

    def execute(
        self, statement: str, parameters: Sequence[Any] = ()
    ) -> tuple[list[str], list[Row]]:
        """The names of the columns, and the rows. Waits its turn while another session writes."""
        patience, pause = time.monotonic() + LOCK_PATIENCE_SECONDS, 0.001
        while True:
            self._guest.check()
            try:
                result = self._attempt(statement, parameters)
                if not self.connection.in_transaction:
                    self._wake_next()
                return result
            except (sqlite3.Error, MemoryError, OverflowError, ValueError) as error:
                self._guest.check()
                code = getattr(error, "sqlite_errorcode", None)
                busy = code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_BUSY_RECOVERY)
                if not busy or time.monotonic() > patience:
                    raise self._failure(error, code) from None
            self._wait_in_line(random.uniform(0, pause))
            pause = min(2 * pause, 0.05)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self.connection.rollback()

    def measure(self, size: int) -> None:
        if size > self._max_bytes:
            raise self._too_large()

    def stream(self, items: Sequence[Any], objects: Iterable[object]) -> Items:
        """A result that the guest reads later, and whose `objects` it is charged for until then."""
        return Items(items, self._guest.charge(sum(8 + sys.getsizeof(x) for x in objects)))

    def interrupt(self) -> None:
        """From any thread."""
        with self._closing:
            if not self._closed:
                self.connection.interrupt()

    def close(self) -> None:
        """Rolls back what was not committed."""
        with self._closing:
            if not self._closed:
                self._closed = True
                self.connection.close()
                self._cache.close()
        self._wake_next()

    def _wait_in_line(self, seconds: float) -> None:
        """The time limit is for a lock held elsewhere, as by another process: that wakes nobody."""
        guest = self._guest
        self._waiting.append(guest)
        try:
            guest.wait(lambda: guest not in self._waiting, time.monotonic() + seconds)
        finally:
            with suppress(ValueError):
                self._waiting.remove(guest)

    def _wake_next(self) -> None:
        with suppress(IndexError):
            self._waiting.pop(0).wake()

    def _configure(self) -> None:
        self.connection.text_factory = lambda data: data.decode(errors="replace")
        self.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, self._max_bytes)
        [(page_bytes,)] = self.execute("PRAGMA page_size")[1]
        pages = min((self._guest.limits.database_mib << 20) // page_bytes, (1 << 31) - 1)
        for setting in (
            "synchronous = FULL",
            "foreign_keys = ON",  # As in Spin's build of SQLite.
            f"cache_size = -{_CACHE_KIB}",
            f"max_page_count = {pages}",
        ):
            self.execute(f"PRAGMA {setting}")

    def _attempt(self, statement: str, parameters: Sequence[Any]) -> tuple[list[str], list[Row]]:
        bound: Any = parameters
        if parameters and "?" not in statement:
            # Guests fill `$1` and `:name` by position, which newer Pythons refuse. A mapping is
            # asked for the names in that same order.
            bound = _InOrder(parameters)
        with closing(self.connection.execute(statement, bound)) as cursor:
            columns = [column[0] for column in cursor.description or ()]
            rows, size = [], 0
            for row in cursor:
                size += size_of(row)
                self.measure(size)
                rows.append(row)
        return columns, rows

    def _failure(self, error: Exception, code: int | None) -> StateError:
        if code == sqlite3.SQLITE_FULL:
            limit = self._guest.limits.database_mib
            return Full(f"the disk is full, or the file has {limit} MiB (limits.database_mib)")
        if code == sqlite3.SQLITE_TOOBIG or isinstance(error, MemoryError | OverflowError):
            return self._too_large()
        if code == sqlite3.SQLITE_AUTH:
            return StateError(f"{error}: ATTACH, and pragmas that reach the host, are denied")
        return StateError(str(error))

    def _too_large(self) -> StateError:
        return StateError(
            f"a value or a result is over {self._max_bytes / (1 << 20):g} MiB; ask for less at a "
            "time, or raise `limits.host_memory_mib`, of which it may take an eighth"
        )


class _InOrder(dict[str, Any]):
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = iter(values)

    def __missing__(self, name: str) -> Any:
        for value in self._values:
            return value
        raise KeyError(name)


def size_of(row: Row) -> int:
    lengths = (len(value) for value in row if isinstance(value, str | bytes))
    return _VALUE_BYTES * len(row) + sum(lengths)


def _unusable(path: Path, error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(f"cannot open {path}: {cause}; mend or move it, or pass another --state-dir")
