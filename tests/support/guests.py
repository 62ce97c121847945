"""Python guests for tests, built once for each content and kept between runs."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

from filelock import FileLock

from wasmllm.building import build_guest, sdk_directory
from wasmllm.machine import cache_directory

ROOT = Path(__file__).parents[2]
# Chosen at import, before any test points the cache somewhere else.
CACHE = cache_directory("test-guests")


def is_source(file):
    """Whether a guest may be built from it. Only the host reads wit/formats."""
    is_hosts = file.is_relative_to(ROOT / "wit/formats")
    return file.is_file() and file.suffix not in (".pyc", ".wasm") and not is_hosts


@functools.cache
def built(source, world=None):
    """The component of the app `source`, a path from the repository's root.

    It is built again when the SDK, wit/ or a file in the app's folder has changed.
    """
    source = ROOT / source
    digest = hashlib.sha256(f"{world} {importlib.metadata.version('componentize-py')}".encode())
    for folder in (source.parent, sdk_directory(), ROOT / "wit"):
        for file in sorted(folder.rglob("*")):
            if is_source(file):
                digest.update(f"{file.relative_to(folder)}\0".encode() + file.read_bytes())
    component = CACHE / f"{source.parent.name}-{source.stem}-{digest.hexdigest()[:16]}.wasm"
    with FileLock(component.with_suffix(".lock")):
        if not component.exists():
            build_guest(source, component, world)
    return component
