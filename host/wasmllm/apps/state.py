"""Which file holds each of an app's stores and databases. No two apps ever get the same one.

Spin has one app for each state folder, so its files carry no app's name. Here the first app to use
such a file is noted beside it as its owner, and any other gets its own under `apps/<name>/`.
"""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from wasmllm.capabilities import StateFiles, StateKind
from wasmllm.config.manifest import DEFAULT_NAME, Manifest
from wasmllm.config.runtime import DEFAULT_STATE_DIR, RuntimeConfig
from wasmllm.config.spin_tables import Unserved
from wasmllm.errors import ConfigError

logger = logging.getLogger(__name__)

_OTHER_APPS = "apps"
_NOTE = ".owner"
_COMPANIONS = ("", "-wal", "-shm", "-journal", _NOTE)
_DEFAULT_FILES: dict[StateKind, str] = {
    "key_value_store": "sqlite_key_value.db",
    "sqlite_database": "sqlite_db.db",
}


class State:
    """Making one checks the labels and touches no file."""

    def __init__(self, manifests: Sequence[Manifest], config: RuntimeConfig) -> None:
        self._config = config
        self._apps = [(app, {x: self._path(app, *x) for x in _uses(app)}) for app in manifests]

    def is_private(self, path: Path) -> bool:
        """Whether a resolved path is, or holds only, state."""
        return path.name == DEFAULT_STATE_DIR.name or path in self._private

    def place(self, scratch: Callable[[], Path]) -> Mapping[str, StateFiles]:
        """Each app's files, with their owners noted. `scratch` gives a folder for passing state."""
        shares = {
            file: _share_out(file, [app for app, wanted in self._apps if file in wanted.values()])
            for file in {file for _, wanted in self._apps for file in wanted.values() if file}
        }
        return {
            app.name: {
                use: shares[file][app.name] if file else scratch() / _digest(app.name, *use)
                for use, file in wanted.items()
            }
            for app, wanted in self._apps
        }

    @cached_property
    def _private(self) -> set[Path]:
        """Also those that only an app which is not being served would use."""
        tables = self._config.tables
        named = (*tables.key_value_store.values(), *tables.sqlite_database.values())
        paths = [self._config.resolve(path) for t in named if (path := getattr(t, "path", None))]
        paths += [self._config.state_dir / name for name in _DEFAULT_FILES.values()]
        files = [Path(os.path.realpath(path)) for path in paths]
        beside = {file.parent / f"{file.name}{end}" for file in files for end in _COMPANIONS}
        return beside | {file.parent / _OTHER_APPS for file in files}

    def _path(self, manifest: Manifest, kind: StateKind, label: str) -> Path | None:
        """None for state that ends with the host."""
        config = self._config
        settings = getattr(config.tables, kind).get(label)
        table = f"[{kind}.{label}]"
        if isinstance(settings, Unserved):
            raise ConfigError(
                f"{config.file}: `{table}` has the type `{settings.type}`, which is not served; "
                'use `type = "spin"` with a `path`'
            )
        if settings is not None:
            path = config.resolve(settings.path) if settings.path else None
        elif label != "default":
            raise ConfigError(
                f"{manifest.path} uses `{label}`, which the runtime config does not define; "
                f'add `{table}` to it, with `type = "spin"` and a `path`'
            )
        elif config.state_dir_is_chosen:
            path = config.state_dir / _DEFAULT_FILES[kind]
        elif config.tables.state_dir == "":
            path = None
        else:
            path = manifest.directory / DEFAULT_STATE_DIR / _DEFAULT_FILES[kind]
        return path and Path(os.path.realpath(path))


def _uses(manifest: Manifest) -> Iterator[tuple[StateKind, str]]:
    for component in manifest.served.values():
        yield from (("key_value_store", x) for x in component.key_value_stores)
        yield from (("sqlite_database", x) for x in component.sqlite_databases)


def _digest(*names: str) -> str:
    return hashlib.sha256(repr(names).encode()).hexdigest()


def _share_out(file: Path, users: Sequence[Manifest]) -> dict[str, Path]:
    """The file that each of the apps that ask for `file` gets, by its name."""
    folders = {user.name: quote(user.name, safe="").replace(".", "%2E") for user in users}
    paths = {name: file.parent / _OTHER_APPS / folders[name] / file.name for name in folders}
    note = file.parent / f"{file.name}{_NOTE}"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file.parent):
            unplaced = [user for user in users if not paths[user.name].exists()]
            noted = _read_note(note)
            if owner := _owner(file, noted, unplaced):
                paths[owner.name] = file
                if noted != (identity := _identity(file, owner)):
                    _write_note(note, identity)
    except OSError as error:
        raise ConfigError(
            f"cannot keep state in {file.parent}: {error.strerror}; pass another --state-dir"
        ) from None
    for name, path in paths.items():
        if not path.exists() and path != file and file.exists():
            logger.warning("%s is not %s's, so that app's state is kept in %s", file, name, path)
    return paths


def _owner(file: Path, noted: list[str] | None, users: Sequence[Manifest]) -> Manifest | None:
    if noted is not None:
        # An app keeps its state when either its name or its manifest's place changes.
        same = [user for user in users if user.name == noted[0]]
        same += [user for user in users if _identity(file, user)[1] == noted[1]]
        return next(iter(same), None)
    if len(users) == 1:
        return users[0]
    spins_own = file.parent.parent / DEFAULT_NAME
    return next((user for user in users if user.path.resolve() == spins_own), None)


def _identity(file: Path, manifest: Manifest) -> list[str]:
    return [manifest.name, os.path.relpath(manifest.path.resolve(), file.parent)]


def _read_note(note: Path) -> list[str] | None:
    if not note.exists():
        return None
    with suppress(ValueError, KeyError, TypeError):
        written = json.loads(note.read_bytes())
        return [written["app"], written["manifest"]]
    raise ConfigError(f"{note} is damaged; delete it, and serve the app that owns the file alone")


def _write_note(note: Path, identity: list[str]) -> None:
    unfinished = note.with_name(f"{note.name}.new")
    with unfinished.open("w") as file:
        json.dump({"app": identity[0], "manifest": identity[1]}, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(note)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against a host that starts at the same moment. It leaves no lock file behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
