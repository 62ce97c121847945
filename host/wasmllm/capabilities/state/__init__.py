"""What outlives a request: key-value stores and SQLite databases, in Spin's own files."""

from contextlib import closing

from wasmllm.capabilities import AppContext, Capability, Grants, Prepare
from wasmllm.capabilities.state import key_value, sqlite
from wasmllm.capabilities.state.database import Database, Session, bounds_of
from wasmllm.capabilities.state.local import Connections, LocalConnection
from wasmllm.capabilities.state.remote import Loan
from wasmllm.ledger import Account
from wasmllm.sandbox import Guest
from wasmllm.sql.pool import Pool


def _configure(app: AppContext) -> Prepare:
    files, bounds = app.state_files, bounds_of(app.limits)
    of_stores = {path for (kind, _), path in files.items() if kind == "key_value_store"}
    of_sql = {path for (kind, _), path in files.items() if kind == "sqlite_database"}
    opened, local = {}, {}
    for path in dict.fromkeys(files.values()):
        database = Database(path, key_value.SCHEMA if path in of_stores else "")
        opened[path] = app.resources.enter_context(closing(database))
        # Where a guest can add a trigger or a view, the host's statements run the guest's SQL.
        if path not in of_sql:
            local[database] = app.resources.enter_context(closing(Connections(path, bounds)))
    pool = app.resources.enter_context(closing(Pool(bounds)))
    temporary_files = Account(app.limits.database_mib << 20)

    def prepare(guest: Guest, grants: Grants) -> None:
        def connect(database: Database) -> Session:
            if database not in local:
                return sql.connect(database)
            return Session(database, guest, LocalConnection(local[database], guest))

        stores = {x: opened[files["key_value_store", x]] for x in grants.key_value_stores}
        databases = {x: opened[files["sqlite_database", x]] for x in grants.sqlite_databases}
        sql = guest.provide(
            sqlite.Sqlite(guest, databases, lambda: Loan(guest, pool, temporary_files))
        )
        guest.provide(sqlite.NumberedSqlite(sql))
        keys = guest.provide(key_value.KeyValue(guest, stores, connect))
        guest.provide(key_value.StreamingKeyValue(keys))
        guest.provide(key_value.NumberedKeyValue(guest, keys))

    return prepare


CAPABILITY = Capability((*key_value.INTERFACES, *sqlite.INTERFACES), _configure)
