"""Small inputs that cost a library far too much."""

import json
import struct
import zlib
from contextlib import suppress

import psutil


def reference_chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "boolean"}}})


def dictation():
    """After one choice, 100 MB that are all laid down."""
    rest = {"type": "array", "items": {"const": "x" * 10_000}, "minItems": 10_000}
    return json.dumps({"type": "array", "prefixItems": [{"enum": [1, 2]}, rest], "minItems": 2})


def blank_png(width, height, transparent=False):
    """Written by hand, since Pillow would need the memory that the file is meant to take."""

    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    depth, colour, row = (8, 6, 4 * width) if transparent else (1, 0, -(-width // 8))
    packer, size = zlib.compressobj(1), (1 + row) * height
    pieces = [packer.compress(bytes(min(1 << 20, size - at))) for at in range(0, size, 1 << 20)]
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", b"".join(pieces) + packer.flush())
    return b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b"")


def forked(ancestor=None, module="wasmllm.engine.isolated"):
    """The processes that `module` has forked for requests' input; by default, under this test."""
    found = []
    for process in psutil.Process(ancestor).children(recursive=True):
        with suppress(psutil.Error):
            if all(module in p.cmdline() for p in (process, process.parent())):
                found.append(process)
    return found
