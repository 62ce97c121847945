"""Telling that a file in a cache is still as it was written, without reading it at every start.

A seal beside the file has its checksum, and its status when that was last found to hold. A write
changes the status. A disk's own fault does not, so a restart of the machine counts as a change too.
"""

import functools
import logging
import mmap
import os
import secrets
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

logger = logging.getLogger(__name__)

_WINDOW_BYTES = 16 << 20


def seal_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.seal")


def seal(file: Path) -> None:
    """Vouch for the file as it is now. Raises `OSError`."""
    _write(file, _status(file), _checksum(file))


def is_intact(file: Path) -> bool:
    """False also for a file that is missing or has no seal. A damaged one loses its seal."""
    try:
        checksum, _, checked = seal_of(file).read_text("latin-1").partition(" ")
        if (status := _status(file)) == checked:
            return True
        matches = _checksum(file) == checksum
    except OSError:
        return False
    with suppress(OSError):  # A cache may be read-only.
        if matches:
            _write(file, status, checksum)
        else:
            logger.warning("%s is damaged; making it again", file)
            seal_of(file).unlink()
    return matches


def remove(file: Path) -> None:
    seal_of(file).unlink(missing_ok=True)
    file.unlink(missing_ok=True)


def _status(file: Path) -> str:
    status = file.stat()
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns} {_boot()}"


@functools.cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        if not os.fstat(opened.fileno()).st_size:
            return "empty"
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            # Whoever maps the file next gets the pages that are read here.
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            checksum = 0
            for start in range(0, len(memory), _WINDOW_BYTES):
                with memoryview(memory) as whole:
                    checksum = zlib.crc32(whole[start : start + _WINDOW_BYTES], checksum)
                memory.madvise(mmap.MADV_DONTNEED)  # Or the whole file would count as resident.
            return f"{checksum:08x}"


def _write(file: Path, status: str, checksum: str) -> None:
    partial = file.with_name(f".{secrets.token_hex(8)}.seal")
    try:
        partial.write_text(f"{checksum} {status}")
        partial.replace(seal_of(file))
    finally:
        partial.unlink(missing_ok=True)
