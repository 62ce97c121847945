"""An app's state, with the host's side of each call and no guest."""

from contextlib import closing

import psutil

from wasmllm.capabilities import AppContext, Grants, state
from wasmllm.capabilities.state.key_value import KeyValue
from wasmllm.capabilities.state.sqlite import Sqlite
from wasmllm.config.limits import Limits
from wasmllm.config.tenants import TenantSettings
from wasmllm.ledger import Ledger
from wasmllm.sandbox import Guest, Variant

GRANTS = Grants(key_value_stores=["default"], sqlite_databases=["default"])


class App:
    """The capability as the host sets it up, called without WebAssembly in between."""

    def __init__(self, folder, stack, store_name="entries.db", **limits):
        self.file, self.store_file = folder / "rows.db", folder / store_name
        self.limits = Limits(**limits)
        self.ledger = Ledger(folder.name, TenantSettings(), memory_mib=self.limits.app_memory_mib)
        files = {
            ("sqlite_database", "default"): self.file,
            ("key_value_store", "default"): self.store_file,
        }
        self.stack = stack
        self._prepare = state.CAPABILITY.configure(AppContext(self.limits, None, stack, files))

    def guest(self, timeout=None):
        guest = Guest(self.ledger.tenant, self.limits, timeout, self.ledger)
        self._prepare(self.stack.enter_context(closing(guest)), GRANTS)
        return guest

    def connect(self, guest=None):
        return Sql(guest or self.guest())

    def store(self, guest=None):
        return (guest or self.guest()).host(KeyValue).open("default")


class Sql:
    def __init__(self, guest):
        self.guest = guest
        self.connection = guest.host(Sqlite).connection_open("default")
        guest.add(self.connection)

    def __call__(self, statement, *parameters):
        result = self.connection.execute(statement, [Variant("any", x) for x in parameters])
        return [tuple(value.value for value in row["values"]) for row in result["rows"]]

    def process(self):
        self("SELECT 1")
        return psutil.Process(self.guest.host(Sqlite)._loan._worker.pid)
