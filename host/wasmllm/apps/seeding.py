"""`--key-value` and `--sqlite`: state that the operator puts in before an app starts."""

import os
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from wasmllm.apps.deployment import Deployment
from wasmllm.apps.state import Kind, Use
from wasmllm.capabilities.state.database import Database, Session, StateError
from wasmllm.capabilities.state.key_value import Store
from wasmllm.config.schema import read_text
from wasmllm.errors import ConfigError
from wasmllm.sandbox import Guest


def set_keys(deployment: Deployment, entries: Mapping[str, str]) -> None:
    for key, value in entries.items():
        database = _database(deployment, "--key-value", "key_value_store", "default")
        try:
            with closing(Session(database, Guest("--key-value", deployment.limits))) as session:
                Store(session, "default").set(key, os.fsencode(value))
        except StateError as error:
            raise ConfigError(f"cannot set the key {key!r}: {error}") from None


def run_scripts(deployment: Deployment, scripts: Sequence[str]) -> None:
    for script in scripts:
        label, place = "default", "--sqlite"
        if script.startswith("@"):
            place, _, named = script[1:].partition(":")
            label, script = named or label, read_text(Path(place))
        try:
            _database(deployment, "--sqlite", "sqlite_database", label).run_script(script)
        except (sqlite3.Error, ValueError) as error:
            raise ConfigError(f"the SQL of {place} failed: {error}") from None


def _database(deployment: Deployment, flag: str, kind: Kind, label: str) -> Database:
    if len(deployment.apps) > 1:
        raise ConfigError(f"{flag} cannot tell which app is meant; give it to that app alone, once")
    if database := deployment.state.databases.get(Use(deployment.apps[0].name, kind, label)):
        return database
    raise ConfigError(f"{flag} is for `{label}`, which no component lists in its `{kind}s`; add it")
