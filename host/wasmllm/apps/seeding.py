"""`--key-value` and `--sqlite`: state that the operator puts in before an app starts."""

import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from wasmllm.apps.host import App
from wasmllm.capabilities import StateKind
from wasmllm.capabilities.state.database import LOCK_PATIENCE_SECONDS, Database, Session, StateError
from wasmllm.capabilities.state.key_value import Store
from wasmllm.config.schema import read_text
from wasmllm.errors import ConfigError
from wasmllm.sandbox import Guest


def set_keys(apps: Sequence[App], entries: Mapping[str, str]) -> None:
    for key, value in entries.items():
        path = _file(apps, "--key-value", "key_value_store", "default")
        limits = apps[0].context.limits
        try:
            with (
                closing(Database(path, limits)) as database,
                closing(Session(database, Guest("--key-value", limits))) as session,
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
            with closing(sqlite3.connect(path, LOCK_PATIENCE_SECONDS)) as connection:
                connection.execute("PRAGMA foreign_keys = ON")
                connection.executescript(script)
                connection.commit()
        except (sqlite3.Error, ValueError) as error:
            raise ConfigError(f"the SQL of {place} failed: {error}") from None


def _file(apps: Sequence[App], flag: str, kind: StateKind, label: str) -> Path:
    if len(apps) > 1:
        raise ConfigError(f"{flag} cannot tell which app is meant; give it to that app alone, once")
    if path := apps[0].context.state_files.get((kind, label)):
        return path
    raise ConfigError(f"{flag} is for `{label}`, which no component lists in its `{kind}s`; add it")
