"""Compiles a component once, and maps the native code from a cache ever after."""

import ctypes
import hashlib
import logging
import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from wasmtime import Config, Engine, WasmtimeError
from wasmtime.component import Component

from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory
from wasmllm.sandbox import abi, binary

logger = logging.getLogger(__name__)

MAX_COMPONENT_BYTES = 1 << 30
CACHE_BYTES = 2 << 30
_ENGINE_SETTINGS_VERSION = 1


@dataclass(frozen=True)
class Compiled:
    component: Component
    memories: int
    entry: Path | None
    """Its place in the cache."""

    def on(self, engine: Engine) -> "Compiled | None":
        """The same native code on another engine, if that can be had without compiling."""
        component = self.entry and _load(engine, self.entry)
        return replace(self, component=component) if component else None


def new_engine(**pool: int) -> Engine:
    """Raise `_ENGINE_SETTINGS_VERSION` with any change here that affects the native code."""
    config = Config()
    config.epoch_interruption = True
    abi.refuse_async(config)
    if pool:
        abi.use_pool(config, **pool)
    return Engine(config)


def compile_component(engine: Engine, path: Path) -> Compiled:
    content = _read(path)
    if reason := binary.unsupported(content):
        raise ComponentError(f"{path} {reason}; {binary.WHAT_WORKS}")
    try:
        entry = _entry(content)
        component = _through_cache(engine, path, content, entry)
    except OSError as error:
        logger.warning("cannot use the compile cache (%s); set WASMLLM_CACHE_DIR", error)
        entry, component = None, _compile(engine, path, content)
    return Compiled(component, binary.count_memories(content), entry)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_COMPONENT_BYTES:
            raise ComponentError(f"{path} is over 1 GiB; is it the right file?")
        if not path.is_file():
            raise ComponentError(f"{path} is not a file; name a component's .wasm file")
        return path.read_bytes()
    except OSError as error:
        raise ComponentError(
            f"cannot read {path}: {error.strerror}; check the path, or build it (`wasmllm build`)"
        ) from None


def _entry(content: bytes) -> Path:
    directory = cache_directory("components")
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {directory}, which holds native code")
    settings = f"{version('wasmtime')}-{_ENGINE_SETTINGS_VERSION}-{platform.machine()}"
    return directory / f"{hashlib.sha256(content).hexdigest()}-{settings}.cwasm"


def _through_cache(engine: Engine, path: Path, content: bytes, entry: Path) -> Component:
    if component := _load(engine, entry):
        return component
    with FileLock(entry.with_suffix(".lock")):
        if component := _load(engine, entry):
            return component
        component = _compile(engine, path, content)
        try:
            _store(component, entry)
        except OSError as error:
            logger.warning("cannot write to the compile cache (%s); set WASMLLM_CACHE_DIR", error)
    # Mapped from a file, a guest's initial memory is shared and its code can be paged out.
    component = _load(engine, entry) or component
    _return_free_memory()
    return component


def _return_free_memory() -> None:
    """The compiler frees hundreds of megabytes, which glibc would keep for the process's life."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _load(engine: Engine, entry: Path) -> Component | None:
    """None also for an entry that is cut short, or that was made for another processor."""
    try:
        component = Component.deserialize_file(engine, str(entry))
    except WasmtimeError:
        return None
    with suppress(OSError):
        os.utime(entry)
    return component


def _store(component: Component, entry: Path) -> None:
    partial = entry.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(component.serialize())
        file.flush()
        os.fsync(file.fileno())
    partial.replace(entry)
    _evict(entry.parent)


def _evict(directory: Path) -> None:
    """Every rebuild of an app leaves an entry, so the least recently used ones go."""
    with suppress(FileNotFoundError):  # Another host is evicting too.
        entries = [(path.stat(), path) for path in directory.glob("*.cwasm")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if total > CACHE_BYTES:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
            total += status.st_size


def _compile(engine: Engine, path: Path, content: bytes) -> Component:
    logger.info("Compiling %s (only once for each build)", path.name)
    started = time.monotonic()
    try:
        component = Component(engine, content)
    except WasmtimeError as error:
        cause = " ".join(str(error).split("Caused by:")[-1].split())
        raise ComponentError(
            f"{path} is not a valid component ({cause}); {binary.WHAT_WORKS}"
        ) from None
    logger.debug("Compiled %s in %.1f s", path.name, time.monotonic() - started)
    return component
