"""A SQLite file, and one guest's connection to it, which takes turns with the others to write."""

import itertools
import random
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from wasmllm.capabilities.state.local import LocalConnection
from wasmllm.capabilities.state.remote import RemoteConnection
from wasmllm.config.limits import Limits
from wasmllm.errors import ConfigError
from wasmllm.ledger import Charge
from wasmllm.sandbox import Guest, Items
from wasmllm.sql.connection import (
    CACHE_KIB,
    Bounds,
    Busy,
    FullLog,
    Row,
    StateError,
    Table,
    connect,
)

LOCK_PATIENCE_SECONDS = 30

_FULL_LOG_ATTEMPTS = 16
"""With their pauses, they give readers about a quarter of a second."""
_WEIGHED_AT_ONCE = 2048


def bounds_of(limits: Limits) -> Bounds:
    return Bounds(limits.host_memory_mib, limits.database_mib)


def objects_in(rows: list[Row]) -> Iterator[object]:
    return itertools.chain(rows, itertools.chain.from_iterable(rows))


class Database:
    """Held open while its app is: the last connection to close would rewrite the file."""

    def __init__(self, path: Path, schema: str = "") -> None:
        self.path = path
        self.writer: Session | None = None
        """The session that keeps it locked between statements."""
        self.waiting: list[Guest] = []
        """Those that found it locked, in order. A session that lets go of it wakes the first."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._anchor = connect(path)
        except (OSError, apsw.Error) as error:
            raise _unusable(path, error) from None
        try:
            self._anchor.set_busy_timeout(LOCK_PATIENCE_SECONDS * 1000)
            # A read-only file can still be read.
            with suppress(apsw.ReadOnlyError, apsw.BusyError, apsw.CantOpenError):
                self._anchor.pragma("journal_mode", "WAL")
            self._anchor.execute(f"{schema}; SELECT count(*) FROM sqlite_master").fetchall()
            self._anchor.pragma("writable_schema", "RESET")  # Frees the schema, which may be large.
        except (apsw.Error, ValueError) as error:
            self._anchor.close()
            raise _unusable(path, error) from None

    def close(self) -> None:
        self._anchor.close()


class Session:
    """One guest's use of a connection, which it closes."""

    def __init__(
        self, database: Database, guest: Guest, connection: LocalConnection | RemoteConnection
    ) -> None:
        self._database, self._guest, self._connection = database, guest, connection
        self.bounds = bounds_of(guest.limits)
        self._cache = guest.charge(CACHE_KIB << 10)
        self._result = Charge(guest.ledger.memory) if guest.ledger.memory.is_limited else None
        """The last, which a paused guest may still be receiving."""

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Table:
        """Waits its turn while another session writes."""
        try:
            self._guest.pace()
            try:
                table = self._connection.execute(statement, parameters)
            except Busy:
                table = self._try_again(statement, parameters)
        finally:
            self._note_lock()
        if self._result:
            self._result.resize(self._weigh(objects_in(table[1])))
        return table

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(StateError):  # Some failures have rolled it back already.
                self._connection.execute("ROLLBACK")
            self._note_lock()
            raise

    def stream(self, items: Sequence[Any], objects: Iterable[object]) -> Items:
        """A result that the guest reads later, and whose `objects` it is charged for until then."""
        return Items(items, self._guest.charge(self._weigh(objects)))

    def close(self) -> None:
        """Rolls back what was not committed."""
        self._connection.close()
        self._cache.close()
        if self._result:
            self._result.close()
        self._note_lock()

    def _weigh(self, objects: Iterable[object]) -> int:
        """Each with a reference to it. A sum holds the GIL, so it is taken a part at a time."""
        total, sizes = 0, map(sys.getsizeof, objects)
        while part := list(itertools.islice(sizes, _WEIGHED_AT_ONCE)):
            total += sum(part) + 8 * len(part)
            self._guest.give_way()
        return total

    def _try_again(self, statement: str, parameters: Sequence[Any]) -> Table:
        patience, pause = time.monotonic() + LOCK_PATIENCE_SECONDS, 0.001
        attempts_left = _FULL_LOG_ATTEMPTS
        while True:
            self._wait_in_line(patience, random.uniform(0, pause))
            pause = min(2 * pause, 0.05)
            self._guest.pace()
            try:
                return self._connection.execute(statement, parameters)
            except FullLog:
                if not (attempts_left := attempts_left - 1) or time.monotonic() >= patience:
                    raise
            except Busy as error:
                if time.monotonic() >= patience:
                    raise Busy(
                        f"{error}: a statement waits at most {LOCK_PATIENCE_SECONDS} s for another "
                        "connection's write; keep transactions short"
                    ) from None

    def _wait_in_line(self, patience: float, pause: float) -> None:
        """Only a lock that no session owns up to is tried again unasked: another process's, or
        that of a statement which is still running.
        """
        guest, waiting = self._guest, self._database.waiting
        waiting.append(guest)
        try:
            until = patience if self._database.writer else time.monotonic() + pause
            guest.wait(lambda: guest not in waiting, until)
        finally:
            with suppress(ValueError):
                waiting.remove(guest)

    def _note_lock(self) -> None:
        database = self._database
        if self._connection.is_writing:
            database.writer = self
            return
        if database.writer is self:
            database.writer = None
        if database.writer is None and database.waiting:
            with suppress(IndexError):
                database.waiting.pop(0).wake()


def _unusable(path: Path, error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(f"cannot open {path}: {cause}; mend or move it, or pass another --state-dir")
