"""A guest's linear memory. Every address that a guest gives is checked here."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from wasmllm.sandbox.guest import Trap

_NOTHING = memoryview(bytearray())
_LARGE_BYTES = 1 << 20
"""More is copied without the GIL, since each new page is a fault."""


class Memory:
    """`view` is raw memory, which only grows and never moves, and lasts until `close`.

    No slice of it may outlive the call that took it: what is read is copied.
    """

    def __init__(self, look: Callable[[], memoryview]) -> None:
        self.view = _NOTHING
        self._look = look

    def check(self, pointer: int, size: int, alignment: int = 1) -> None:
        """After this, `view` holds the range."""
        if pointer % alignment:
            raise Trap(
                f"it passed the address {pointer:#x}, which is not a multiple of {alignment}"
            )
        if pointer + size > len(self.view):
            self.view = self._look()
            if pointer + size > len(self.view):
                raise Trap(f"it passed {size} bytes at {pointer:#x}, which is outside its memory")

    def read(self, pointer: int, size: int) -> bytes:
        self.check(pointer, size)
        if size <= _LARGE_BYTES:
            return self.view[pointer : pointer + size].tobytes()
        data = bytes(size)  # It may be written to, as nobody has seen it yet.
        ctypes.memmove(ctypes.c_char_p(data), self._address(pointer), size)
        return data

    def write(self, pointer: int, data: bytes | bytearray | memoryview) -> None:
        self.check(pointer, len(data))
        if len(data) > _LARGE_BYTES and isinstance(data, bytes):
            ctypes.memmove(self._address(pointer), data, len(data))
        else:
            self.view[pointer : pointer + len(data)] = data

    def unpack(self, layout: struct.Struct, pointer: int) -> tuple[Any, ...]:
        self.check(pointer, layout.size)
        return layout.unpack_from(self.view, pointer)

    def pack(self, layout: struct.Struct, pointer: int, *values: object) -> None:
        self.check(pointer, layout.size)
        layout.pack_into(self.view, pointer, *values)

    def close(self) -> None:
        self.view, self._look = _NOTHING, lambda: _NOTHING

    def _address(self, pointer: int) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.view, pointer))
