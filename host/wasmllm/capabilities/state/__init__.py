"""What outlives a request: key-value stores and SQLite databases, in Spin's own files."""

from collections.abc import Mapping

from wasmllm.capabilities.state import key_value, sqlite
from wasmllm.capabilities.state.database import Database
from wasmllm.sandbox import Guest

INTERFACES = (*key_value.INTERFACES, *sqlite.INTERFACES)


def provide(
    guest: Guest, stores: Mapping[str, Database], databases: Mapping[str, Database]
) -> None:
    """Let one instance open these labels, and no others."""
    key_value.provide(guest, stores)
    sqlite.provide(guest, databases)
