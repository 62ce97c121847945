"""Meters this process's temporary files: tables, sorts, statement journals and VACUUM's copy.

SQLite bounds none of them. A VFS in Python would see them, but would slow every read of every file,
so this stands in for the system call by which SQLite opens files, and, while a temporary one is
open, for that by which it writes.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from typing import Any

import apsw

_STEP_BYTES = 256 << 10
_Open = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_int, use_errno=True)
_Write = ctypes.CFUNCTYPE(c_ssize_t, c_int, c_void_p, c_size_t, c_int64, use_errno=True)


class TemporaryFiles:
    """One for each process. `ask` is given the total that the files would like to reach."""

    def __init__(self, ask: Callable[[int], bool]) -> None:
        self._ask = ask
        self._sizes: dict[int, int] = {}
        self._granted = 0
        self._is_metering = False
        self.was_refused = False
        """Since the last `settle`."""
        self._system = system = apsw.VFS("wasmllm-temporary", "")
        self._write_call = "pwrite64" if system.xGetSystemCall("pwrite64") else "pwrite"
        self._open = _Open(system.xGetSystemCall("open") or 0)
        self._write = _Write(system.xGetSystemCall(self._write_call) or 0)
        self._watched, self._metered = _Open(self._open_and_note), _Write(self._write_if_granted)
        self._use(self._write_call, self._write)
        self._use("open", self._watched)

    def settle(self) -> int:
        """Gives up what was granted and not used, and returns what is."""
        if self._is_metering:
            self._forget_closed()
            self._granted, self.was_refused = sum(self._sizes.values()), False
            if not self._sizes:
                self._use(self._write_call, self._write)
                self._is_metering = False
        return self._granted

    def _use(self, name: str, function: Any) -> None:
        address = ctypes.cast(function, c_void_p).value
        if not address or not self._system.xSetSystemCall(name, address):
            raise RuntimeError("this build of SQLite does not let its temporary files be bounded")

    def _open_and_note(self, path: int, flags: int, mode: int) -> int:
        if not flags & os.O_EXCL:
            return int(self._open(path, flags, mode))
        try:
            self._is_metering = True
            self._use(self._write_call, self._metered)
            if (file := int(self._open(path, flags, mode))) >= 0:
                self._sizes[file] = 0
        except MemoryError:
            return -1
        return file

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
        if sum(self._sizes.values()) + growth > self._granted:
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
