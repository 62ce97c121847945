"""`--key-value` and `--sqlite`: state that the operator puts in before an app starts."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import apsw

from wasmllm.apps.host import App
from wasmllm.capabilities import StateKind
from wasmllm.capabilities.state.database import LOCK_PATIENCE_SECONDS, Database, Session, bounds_of
from wasmllm.capabilities.state.key_value import Store
from wasmllm.capabilities.state.local import Connections, LocalConnection
from wasmllm.config.schema import read_text
from wasmllm.errors import ConfigError
from wasmllm.sandbox import Guest
from wasmllm.sql.connection import StateError, connect
from wasmllm.sql.limited import run_script
from wasmllm.sql.untrusted import extend


def set_keys(apps: Sequence[App], entries: Mapping[str, str]) -> None:
    for key, value in entries.items():
        path = _file(apps, "--key-value", "key_value_store", "default")
        guest = Guest("--key-value", apps[0].context.limits)
        try:
            with (
                closing(Database(path)) as database,
                closing(Connections(path, bounds_of(guest.limits))) as connections,
                closing(Session(database, guest, LocalConnection(connections, guest))) as session,
            ):
                Store(session, "default").set(key, os.fsencode(value))
        except StateError as error:
            raise ConfigError(f"cannot set the key {key!r}: {error}") from None


def run_scripts(apps: Sequence[App], scripts: Sequence[str]) -> None:
    """The operator's statements, to which no limit applies."""
    for script in scripts:
        label, place = "default", "--sqlite"
        if script.startswith("@"):
            place, _, named = script[1:].partition(":")
            label, script = named or label, read_text(Path(place))
        path = _file(apps, "--sqlite", "sqlite_database", label)
        try:
            with closing(connect(path)) as connection:
                connection.set_busy_timeout(LOCK_PATIENCE_SECONDS * 1000)
                extend(connection)
                run_script(connection, script)
                if connection.in_transaction:
                    connection.execute("COMMIT")
        except (apsw.Error, ValueError) as error:
            raise ConfigError(f"the SQL of {place} failed: {error}") from None


def _file(apps: Sequence[App], flag: str, kind: StateKind, label: str) -> Path:
    if len(apps) > 1:
        raise ConfigError(f"{flag} cannot tell which app is meant; give it to that app alone, once")
    if path := apps[0].context.state_files.get((kind, label)):
        return path
    raise ConfigError(f"{flag} is for `{label}`, which no component lists in its `{kind}s`; add it")
