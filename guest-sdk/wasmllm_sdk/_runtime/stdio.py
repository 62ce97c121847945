"""The standard streams have no buffer, and without one `print` drops what a short write left."""

import sys
from collections.abc import Callable
from typing import Any

_PIECE_BYTES = 64 << 10


def install() -> None:
    for stream in (sys.stdout, sys.stderr):
        # On the object itself, so that whatever already holds the stream gains too.
        vars(stream.buffer)["write"] = _whole(stream.buffer.write)


def _whole(write: Callable[[Any], int]) -> Callable[[Any], int]:
    def write_whole(data: Any) -> int:
        content, written = memoryview(data).cast("B"), 0
        while written < len(content):
            written += write(content[written : written + _PIECE_BYTES])
        return written

    return write_whole
