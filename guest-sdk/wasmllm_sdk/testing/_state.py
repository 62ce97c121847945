"""Stand-ins for an app's stores, databases, variables and outbound requests."""

import sqlite3
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self
from unittest.mock import patch

from wasmllm_sdk import sqlite
from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import (
    keyvalue_atomics,
    keyvalue_batch,
    keyvalue_store,
    spin_sqlite,
    spin_variables,
)
from wasmllm_sdk.http import Request, Response, _fetch
from wasmllm_sdk.testing._sqlite_vec import with_sqlite_vec


class _Fake:
    def __init__(self, *replacements: tuple[object, str, Callable[..., Any]]) -> None:
        self._replacements = replacements
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        for target, name, replacement in self._replacements:
            self._patches.enter_context(patch.object(target, name, replacement))
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()


class FakeKeyValue(_Fake):
    """Inside its `with` block, every store opens. `stores[label]` is a dict of its entries."""

    def __init__(self) -> None:
        self.stores: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        super().__init__(
            (keyvalue_store, "open", lambda label: _Bucket(self.stores[label])),
            (keyvalue_atomics, "increment", _Bucket.increment),
            (keyvalue_batch, "set_many", lambda bucket, pairs: bucket.update(pairs)),
        )


class FakeSqlite(_Fake):
    """Inside its `with` block, every database opens, empty. `databases[label]` connects to it.

    The app gets that same connection, with its functions and hooks, unless it has it open already.
    """

    def __init__(self) -> None:
        self.databases: defaultdict[str, sqlite3.Connection] = defaultdict(self._create)
        self._files: dict[sqlite3.Connection, str] = {}
        """Of the databases made here. One that the test supplies is always shared as it is."""
        self._lent: set[str] = set()
        self._authorizer = _Authorizer()
        super().__init__((spin_sqlite.Connection, "open", self._open))

    def _create(self) -> sqlite3.Connection:
        """In a file, since only there does each connection have a transaction of its own."""
        folder = self._patches.enter_context(tempfile.TemporaryDirectory())
        database = self._connect(file := f"{folder}/fake.db")
        self._files[database] = file
        database.execute("PRAGMA journal_mode = WAL")
        return database

    def _connect(self, file: str) -> sqlite3.Connection:
        database = with_sqlite_vec(
            lambda: sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
        )
        self._patches.callback(database.close)
        database.text_factory = lambda data: data.decode(errors="replace")
        database.set_authorizer(self._authorizer)
        database.execute("PRAGMA foreign_keys = ON")
        database.execute("PRAGMA synchronous = OFF")
        return database

    def _open(self, label: str) -> "_Connection":
        database, ending = self.databases[label], ExitStack()
        if label not in self._lent:
            self._lent.add(label)
            ending.callback(self._lent.remove, label)
            # Dropping it undoes what the app began, but never a transaction of the test's.
            if database in self._files and not database.in_transaction:
                ending.callback(database.rollback)
        elif file := self._files.get(database):
            database = self._connect(file)
            ending.callback(database.close)
        self._patches.push(ending)
        return _Connection(database, self._authorizer, ending)


class FakeVariables(_Fake):
    """Inside its `with` block, these are the component's variables."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        super().__init__((spin_variables, "get", self._get))

    def _get(self, name: str) -> str:
        if name not in self.values:
            raise Err(spin_variables.Error_Undefined(f"FakeVariables was not given `{name}`"))
        return self.values[name]


class FakeFetch(_Fake):
    """Inside its `with` block, `answer` gets all that `http.fetch` sends. `requests` keeps them."""

    def __init__(self, answer: Callable[[Request], Response]) -> None:
        self.requests: list[Request] = []
        self._answer = answer
        super().__init__((_fetch, "send", self._send))

    def _send(self, request: Request, timeout: float) -> Response:
        self.requests.append(request)
        return self._answer(request)


class _Bucket:
    def __init__(self, entries: dict[str, bytes]) -> None:
        self._entries = entries
        self.get, self.set, self.exists = entries.get, entries.__setitem__, entries.__contains__
        self.update = entries.update

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None: ...

    def delete(self, key: str) -> None:
        self._entries.pop(key, None)

    def list_keys(self, cursor: str | None) -> keyvalue_store.KeyResponse:
        return keyvalue_store.KeyResponse(sorted(self._entries), None)

    def increment(self, key: str, by: int) -> int:
        if len(stored := self._entries.get(key, bytes(8))) != 8:
            raise Err(keyvalue_store.Error_Other("the key holds a value that is not a counter"))
        count = int.from_bytes(stored, "little", signed=True) + by
        if not -(1 << 63) <= count < 1 << 63:
            raise Err(keyvalue_store.Error_Other("the counter would not fit in 64 bits"))
        self._entries[key] = count.to_bytes(8, "little", signed=True)
        return count


class _Authorizer:
    """Refuses the app another file. VACUUM attaches a nameless one, which the host allows too."""

    app_is_executing = False

    def __call__(self, action: int, file: str | None, *_: object) -> int:
        is_denied = self.app_is_executing and action == sqlite3.SQLITE_ATTACH and file != ""
        return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK


class _Connection:
    def __init__(
        self, database: sqlite3.Connection, authorizer: _Authorizer, ending: ExitStack
    ) -> None:
        self._database = database
        self._authorizer = authorizer
        self._end = weakref.finalize(self, ending.close)
        self._end.atexit = False

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        with suppress(sqlite3.ProgrammingError):  # The fake ended first, and closed it.
            self._database.rollback()
        self._end()

    def execute(self, statement: str, values: list[spin_sqlite.Value]) -> spin_sqlite.QueryResult:
        self._authorizer.app_is_executing = True
        try:
            cursor = self._database.execute(statement, list(map(sqlite._python_value, values)))
            rows = [spin_sqlite.RowResult(list(map(sqlite._host_value, row))) for row in cursor]
        except (sqlite3.Error, ValueError) as error:
            raise Err(spin_sqlite.Error_Io(str(error))) from None
        finally:
            self._authorizer.app_is_executing = False
        return spin_sqlite.QueryResult([column[0] for column in cursor.description or ()], rows)

    def last_insert_rowid(self) -> int:
        return int(self._database.execute("SELECT last_insert_rowid()").fetchone()[0])

    def changes(self) -> int:
        return int(self._database.execute("SELECT changes()").fetchone()[0])
