"""Compiles a module or a component once, and maps the native code from a cache ever after."""

import functools
import hashlib
import logging
import os
import platform
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock
from wasmtime import Config, Engine, Module, WasmtimeError
from wasmtime.component import Component

from wasmllm import allocator, seals
from wasmllm.errors import ComponentError
from wasmllm.machine import cache_directory
from wasmllm.sandbox import abi, binary

logger = logging.getLogger(__name__)

MAX_COMPONENT_BYTES = 1 << 30
CACHE_BYTES = 2 << 30
_ENGINE_SETTINGS_VERSION = 2
_IMPORT_SECTION, _A_RESOURCE = b"\x0a", b"\x03\x01"

Code = TypeVar("Code", Module, Component)


@dataclass(frozen=True)
class Compiled(Generic[Code]):
    code: Code
    census: binary.Census
    entry: Path | None
    """Its place in the cache."""

    def on(self, engine: Engine) -> "Compiled[Code] | None":
        """The same native code on another engine, if that can be had without compiling."""
        code = _load(engine, type(self.code), self.entry) if self.entry else None
        return replace(self, code=code) if code else None


def new_engine(**pool: int) -> Engine:
    """Raise `_ENGINE_SETTINGS_VERSION` with any change here that affects the native code."""
    config = Config()
    config.epoch_interruption = True
    config.memory_may_move = False  # The views of core/memory.py depend on it.
    abi.allow_async(config, False)  # A stream that reached a host function would abort the process.
    if pool:
        abi.use_pool(config, **pool)
    return Engine(config)


def read(path: Path, name: str) -> bytes:
    try:
        if path.stat().st_size > MAX_COMPONENT_BYTES:
            raise ComponentError(f"{name} is over 1 GiB; is it the right file?")
        if not path.is_file():
            raise ComponentError(f"{name} is not a file; name a component's .wasm file")
        return path.read_bytes()
    except OSError as error:
        raise ComponentError(
            f"cannot read {name}: {error.strerror}; check the path, or build it (`wasmllm build`)"
        ) from None


def validate(component: bytes) -> None:
    """Raise `Malformed` unless all but the bodies of its functions is valid.

    Wasmtime validates a component only on its way to compiling it. So it gets one with a false
    import at the end: if that is the first thing that it objects to, all before it is sound. The
    import's name is random, since a component can put any text that it knows into an error.
    """
    for _ in binary.sections(component):
        pass  # The last must end where the file does.
    name = f"?{secrets.token_hex(16)}"
    imports = b"\x01\0" + binary.encode_block(name.encode()) + _A_RESOURCE
    config = Config()
    abi.allow_async(config, True)
    try:
        Component(Engine(config), component + _IMPORT_SECTION + binary.encode_block(imports))
    except WasmtimeError as error:
        if name not in str(error):
            raise binary.Malformed(abi.cause_of(error)) from None


def compile_all(
    engine: Engine, kind: type[Code], contents: Iterable[bytes], name: str
) -> list[Compiled[Code]]:
    """Each has its own entry in the cache, so apps share what they have in common."""
    announce = functools.cache(lambda: logger.info("Compiling %s (only once for each build)", name))
    directory = _directory()

    def build(content: bytes) -> Code:
        announce()
        try:
            return kind(engine, content)
        except WasmtimeError as error:
            raise binary.Malformed(abi.cause_of(error)) from None

    compiled = []
    for content in contents:
        entry = _entry(directory, content) if directory else None
        code = _through_cache(engine, kind, entry, functools.partial(build, content))
        compiled.append(Compiled(code, binary.census(content), entry))
    if announce.cache_info().currsize:
        allocator.return_free_memory()  # The compiler frees hundreds of megabytes.
    return compiled


def _directory() -> Path | None:
    try:
        directory = cache_directory("components")
        status = directory.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {directory}, which holds native code")
    except OSError as error:
        logger.warning("cannot use the compile cache (%s); set WASMLLM_CACHE_DIR", error)
        return None
    return directory


def _entry(directory: Path, content: bytes) -> Path:
    settings = f"{version('wasmtime')}-{_ENGINE_SETTINGS_VERSION}-{platform.machine()}"
    return directory / f"{hashlib.sha256(content).hexdigest()}-{settings}.cwasm"


def _through_cache(
    engine: Engine, kind: type[Code], entry: Path | None, build: Callable[[], Code]
) -> Code:
    if entry is None:
        return build()
    if code := _load(engine, kind, entry):
        return code
    try:
        with FileLock(entry.with_suffix(".lock")):
            if code := _load(engine, kind, entry):
                return code
            code = build()
            _store(code.serialize(), entry)
    except OSError as error:
        logger.warning("cannot write to the compile cache (%s); set WASMLLM_CACHE_DIR", error)
    # Mapped from a file, a guest's initial memory is shared and its code can be paged out.
    return _load(engine, kind, entry) or code or build()


def _load(engine: Engine, kind: type[Code], entry: Path) -> Code | None:
    """None also for an entry that is damaged, or that was made for another processor."""
    if not seals.is_intact(entry):
        return None
    try:
        code = kind.deserialize_file(engine, str(entry))
    except WasmtimeError:
        return None
    with suppress(OSError):
        os.utime(seals.seal_of(entry))
    return code


def _store(serialized: bytearray, entry: Path) -> None:
    partial = entry.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(serialized)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(entry)
    seals.seal(entry)
    _evict(entry.parent)


def _evict(directory: Path) -> None:
    """Every rebuild of an app leaves an entry, so the least recently used ones go."""
    with suppress(FileNotFoundError):  # Another host is evicting too.
        entries = [(path.stat(), path) for path in directory.glob("*.cwasm")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -_last_use(entry[1])):
            if total > CACHE_BYTES:
                seals.remove(path)
                path.with_suffix(".lock").unlink(missing_ok=True)
            total += status.st_size


def _last_use(entry: Path) -> int:
    """It is kept on the seal, since a change to the entry's own times would break that."""
    seal = seals.seal_of(entry)
    return (seal if seal.exists() else entry).stat().st_mtime_ns
