"""Keeping the build's caches from growing for ever."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

_KEPT_SECONDS = 7 * 24 * 3600


def evict_unused(cache: Path) -> None:
    """Whoever uses an entry touches it."""
    for entry in cache.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime > time.time() - _KEPT_SECONDS:
                continue
            if entry.is_dir():  # Half a folder must not be left under its name.
                shutil.rmtree(entry.rename(entry.with_suffix(".evicted")))
            else:
                entry.unlink()
