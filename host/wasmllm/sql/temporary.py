"""Meters this process's temporary files: tables, sorts, statement journals and VACUUM's copy.

SQLite bounds none of them. A VFS in Python would see them, but would slow every read of every file,
so this stands in for the one system call by which SQLite writes.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p

import apsw

_STEP_BYTES = 256 << 10
_Write = ctypes.CFUNCTYPE(c_ssize_t, c_int, c_void_p, c_size_t, c_int64, use_errno=True)


class TemporaryFiles:
    """One for each process. `ask` is given the total that the files would like to reach."""

    def __init__(self, ask: Callable[[int], bool]) -> None:
        self._ask = ask
        self._sizes: dict[int, int] = {}
        self._granted = 0
        self.was_refused = False
        """Since the last `settle`."""
        system = apsw.VFS("wasmllm-temporary", "")
        name = "pwrite64" if system.xGetSystemCall("pwrite64") else "pwrite"
        self._write = _Write(system.xGetSystemCall(name) or 0)
        self._metered = _Write(self._write_if_granted)
        if not system.xSetSystemCall(name, ctypes.cast(self._metered, c_void_p).value or 0):
            raise RuntimeError("this build of SQLite does not let its temporary files be bounded")

    def settle(self) -> int:
        """Gives up what was granted and not used, and returns what is."""
        self._forget_closed()
        self._granted, self.was_refused = sum(self._sizes.values()), False
        return self._granted

    def _write_if_granted(self, file: int, data: int, size: int, offset: int) -> int:
        """SQLite takes a write of nothing for a full disk."""
        try:
            # It unlinks a temporary file as soon as it has opened it.
            if (status := os.fstat(file)).st_nlink or self._grow(file, status, offset + size):
                return int(self._write(file, data, size, offset))
        except (OSError, EOFError, MemoryError):
            pass  # From a callback, an exception would return an arbitrary number.
        return 0

    def _grow(self, file: int, status: os.stat_result, end: int) -> bool:
        self._sizes[file] = status.st_size
        growth = max(0, end - status.st_size)
        if growth and sum(self._sizes.values()) + growth > self._granted:
            self._forget_closed()
            needed = sum(self._sizes.values()) + growth
            if not self._ask(needed + _STEP_BYTES):
                self.was_refused = True
                return False
            self._granted = needed + _STEP_BYTES
        self._sizes[file] += growth
        return True

    def _forget_closed(self) -> None:
        self._sizes = {file: size for file in self._sizes if (size := _size(file)) is not None}


def _size(file: int) -> int | None:
    """None unless the descriptor is still that of a temporary file."""
    try:
        status = os.fstat(file)
    except OSError:
        return None
    return None if status.st_nlink else status.st_size
