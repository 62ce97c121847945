"""What outlives a request: key-value stores and SQLite databases, in Spin's own files."""

from contextlib import closing

from wasmllm.capabilities import AppContext, Capability, Grants, Prepare
from wasmllm.capabilities.state import key_value, sqlite
from wasmllm.capabilities.state.database import Database, bounds_of
from wasmllm.capabilities.state.remote import Loan
from wasmllm.ledger import Account
from wasmllm.sandbox import Guest
from wasmllm.sql.pool import Pool


def _configure(app: AppContext) -> Prepare:
    opened = {}
    for (kind, label), path in app.state_files.items():
        database = Database(path, key_value.SCHEMA if kind == "key_value_store" else "")
        opened[kind, label] = app.resources.enter_context(closing(database))
    pool = app.resources.enter_context(closing(Pool(bounds_of(app.limits))))
    temporary_files = Account(app.limits.database_mib << 20)

    def prepare(guest: Guest, grants: Grants) -> None:
        stores = {label: opened["key_value_store", label] for label in grants.key_value_stores}
        databases = {label: opened["sqlite_database", label] for label in grants.sqlite_databases}
        keys = guest.provide(key_value.KeyValue(guest, stores))
        guest.provide(key_value.StreamingKeyValue(keys))
        guest.provide(key_value.NumberedKeyValue(guest, keys))
        sql = guest.provide(
            sqlite.Sqlite(guest, databases, lambda: Loan(guest, pool, temporary_files))
        )
        guest.provide(sqlite.NumberedSqlite(sql))

    return prepare


CAPABILITY = Capability((*key_value.INTERFACES, *sqlite.INTERFACES), _configure)
