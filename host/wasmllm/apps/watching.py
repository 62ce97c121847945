"""`up --watch`: notices edits, and builds what they touch.

It compares the files with how they were, and does not subscribe to events. So an edit during a
build is not lost, a manifest can name new folders, and a container's shared folder works too.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import wcmatch.glob

from wasmllm.apps.build_commands import build_component
from wasmllm.apps.mounts import Mounts
from wasmllm.apps.variables import DOTENV
from wasmllm.building.drafts import app_files, draft, python_source
from wasmllm.config.manifest import Manifest
from wasmllm.config.manifest_tables import Component
from wasmllm.config.runtime import DEFAULT_STATE_DIR
from wasmllm.errors import ConfigError

logger = logging.getLogger(__name__)

_GLOB_RULES = wcmatch.glob.GLOBSTAR | wcmatch.glob.BRACE | wcmatch.glob.NEGATE | wcmatch.glob.NODIR
_SETTLE_SECONDS = 0.05
_REST_FACTOR = 10
"""Looking takes at most about a tenth of a core, however many files there are."""

_Stamps = dict[object, object]


class Watch:
    """For one thread at a time. `settings` lists the manifests, and other files to reload for."""

    def __init__(self, settings: Callable[[], Iterable[Path]]) -> None:
        self._settings = settings
        self._manifests: Sequence[Manifest] = ()
        self._seen: _Stamps = {}
        self._built: dict[tuple[Path, str], tuple[Component, bytes, Component]] = {}
        """Each component as it was written, a digest of its inputs, and what serves for it."""
        self._next_look = 0.0

    def build(self, read: Callable[[], Sequence[Manifest]]) -> list[Manifest]:
        """The manifests to serve. Raises what reading or building them does."""
        self._seen = self._look()
        settings = _stamps(self._settings())
        self._manifests = read()
        self._seen = self._look() | settings
        return [
            replace(app, components={name: self._component(app, name) for name in app.components})
            for app in self._manifests
        ]

    def has_changed(self) -> bool:
        """Since the last `build` began."""
        if (began := time.monotonic()) < self._next_look:
            return False
        if (found := self._look()) == self._seen:
            self._next_look = began + _REST_FACTOR * (time.monotonic() - began)
            return False
        time.sleep(_SETTLE_SECONDS)  # An editor may empty a file before it writes it.
        return found == self._look()

    def _component(self, app: Manifest, name: str) -> Component:
        component, key = app.components[name], (app.path, name)
        if component.build is None:
            return component
        inputs = sorted(_inputs(app, component))
        digest = _digest(inputs)
        if (last := self._built.get(key)) and last[:2] == (component, digest):
            return last[2]
        if not inputs:
            logger.warning(
                "no edit rebuilds %s/%s; list its files in `build.watch`", app.name, name
            )
        self._built.pop(key, None)  # A build that fails may have spoilt its output.
        if python_source(component, app.directory):
            logger.info("Drafting %s/%s", app.name, name)
        if (served := draft(component, app.directory)) is None:
            try:
                build_component(app, name)
            finally:
                self._seen |= _stamps(_source(app, component))
        self._built[key] = component, digest, served or component
        return served or component

    def _look(self) -> _Stamps:
        found = _stamps(self._settings())
        for app in self._manifests:
            found |= _stamps([app.directory / DOTENV])
            for name, component in app.components.items():
                found |= _stamps([*_source(app, component), *_inputs(app, component)])
                found[app.path, name] = _mounted(app, component)
        return found


def _source(app: Manifest, component: Component) -> list[Path]:
    return [app.directory / component.source] if isinstance(component.source, str) else []


def _inputs(app: Manifest, component: Component) -> set[Path]:
    if component.build is None:
        return set()
    folder = app.directory / component.build.workdir
    names = wcmatch.glob.glob(component.build.watch, root_dir=folder, flags=_GLOB_RULES, limit=0)
    inputs = {folder / name for name in names}
    if main := python_source(component, app.directory):
        inputs.update(_python_files(main.parent))
    return inputs.difference(_source(app, component))


def _python_files(folder: Path) -> Iterator[Path]:
    return (x for x in app_files(folder) if x.suffix == ".py" or x.name == "requirements.txt")


def _mounted(app: Manifest, component: Component) -> set[str] | None:
    """Only the names, since a guest reads each file as it is now."""
    with suppress(ConfigError):
        mounts = Mounts(app.directory, component, lambda x: x.name == DEFAULT_STATE_DIR.name)
        return set(mounts.files)
    return None


def _stamps(files: Iterable[Path]) -> _Stamps:
    stamps: _Stamps = {}
    for file in files:
        stamps[file] = None
        with suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def _digest(files: Iterable[Path]) -> bytes:
    """Of the contents, or a build that writes one of its own inputs again would never rest."""
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with suppress(OSError), file.open("rb") as opened:
            digest.update(bytes(file) + hashlib.file_digest(opened, "sha256").digest())
    return digest.digest()
