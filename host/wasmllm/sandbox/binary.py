"""What can be told from a wasm file without compiling it."""

import re
from collections.abc import Iterator

_MAGIC = b"\0asm"
_CORE_MODULE = _MAGIC + b"\x01\0\0\0"
_HEADER_SIZE = 8
_MODULE_SECTION, _COMPONENT_SECTION, _IMPORT_SECTION, _EXPORT_SECTION = 1, 4, 10, 11
_MEMORY_SECTION = 5
_WASI_0_3 = re.compile(rb"wasi:[a-z-]+/[a-z-]+@0\.3\.[0-9]+")

WHAT_WORKS = (
    "wasmllm runs WASI 0.2 components, as built by `wasmllm build`, spin-sdk 3.x for Python, "
    "Spin's JS SDK or Rust's wasm32-wasip2 target"
)


def unsupported(binary: bytes) -> str | None:
    """Why this file cannot be a guest, if that is plain to see."""
    if binary.startswith(_CORE_MODULE):
        return "is a core WebAssembly module, not a component"
    if not binary.startswith(_MAGIC):
        return "is not a WebAssembly file"
    for section, content in _sections(memoryview(binary)):
        if section in (_IMPORT_SECTION, _EXPORT_SECTION) and (name := _WASI_0_3.search(content)):
            return (
                f"is a WASI 0.3 component (it uses {name[0].decode()}), "
                "which spin-sdk 4 and later build by default"
            )
    return None


def count_memories(component: bytes | memoryview) -> int:
    """Of a valid component, whose nesting is therefore bounded."""
    count = 0
    for section, content in _sections(memoryview(component)):
        if section == _COMPONENT_SECTION:
            count += count_memories(content)
        elif section == _MODULE_SECTION:
            memories = (part for kind, part in _sections(content) if kind == _MEMORY_SECTION)
            count += sum(_number(part, 0)[0] for part in memories)
    return count


def _sections(binary: memoryview) -> Iterator[tuple[int, memoryview]]:
    position = _HEADER_SIZE
    while position < len(binary):
        size, start = _number(binary, position + 1)
        yield binary[position], binary[start : start + size]
        position = start + size


def _number(binary: memoryview, position: int) -> tuple[int, int]:
    """An unsigned LEB128 number, and the position after it."""
    number = size = 0
    for size, byte in enumerate(binary[position : position + 5], 1):
        number |= (byte & 0x7F) << 7 * (size - 1)
        if byte < 0x80:
            break
    return number, position + size
