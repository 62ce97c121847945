"""The framing that core modules and components share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from wasmllm.errors import ComponentError

T = TypeVar("T")

MAGIC = b"\0asm"
CORE_MODULE = MAGIC + b"\x01\0\0\0"
HEADER_SIZE = 8
MODULE_SECTION, COMPONENT_SECTION = 1, 4
_TYPE_SECTION, _TABLE_SECTION, _MEMORY_SECTION, _TAG_SECTION = 1, 4, 5, 13
_FUNCTION_TYPE = 0x60
_PLAIN_VALUES = frozenset(range(0x7B, 0x80)) | {0x70}
"""Numbers, vectors and `funcref`."""


class Malformed(ComponentError):
    """The file breaks the rules of WebAssembly."""


class Unsupported(ComponentError):
    """The file may be valid, but uses what this host cannot take apart."""


class Reader:
    __slots__ = ("data", "position")

    def __init__(self, data: bytes | memoryview, position: int = 0) -> None:
        self.data = memoryview(data)
        self.position = position

    def peek(self) -> int:
        try:
            return self.data[self.position]
        except IndexError:
            raise Malformed("it ends too early") from None

    def byte(self) -> int:
        byte = self.peek()
        self.position += 1
        return byte

    def number(self) -> int:
        """In unsigned LEB128."""
        number = 0
        for shift in range(0, 70, 7):
            number |= ((byte := self.byte()) & 0x7F) << shift
            if byte < 0x80:
                return number
        raise Malformed("a number is too long")

    def block(self) -> memoryview:
        size = self.number()
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise Malformed("it ends too early")
        return self.data[start : self.position]

    def name(self) -> str:
        try:
            return str(self.block(), "utf-8")
        except UnicodeDecodeError:
            raise Malformed("a name is not UTF-8") from None

    def vector(self, item: Callable[[], T]) -> list[T]:
        """Each item takes at least a byte, so a false count soon meets the end."""
        return [item() for _ in range(self.number())]

    def optional(self, item: Callable[[], T]) -> T | None:
        return item() if self.byte() else None


def sections(binary: bytes | memoryview) -> Iterator[tuple[int, memoryview]]:
    reader = Reader(binary, HEADER_SIZE)
    while reader.position < len(binary):
        yield reader.byte(), reader.block()


def encode_number(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(encoded) + bytes([number])


def encode_block(content: bytes) -> bytes:
    return encode_number(len(content)) + content


class Census(NamedTuple):
    """What a binary defines that can grow."""

    memories: int
    tables: int = 0
    has_heap: bool = False
    """Whether it may have exceptions or garbage-collected values, which take another memory."""


def census(binary: bytes | memoryview) -> Census:
    """Of a valid module or component."""
    memories, tables, has_heap, unread = 0, 0, False, [binary]
    while unread:
        parts = sections(each := unread.pop())
        if each[:HEADER_SIZE] != CORE_MODULE:
            unread += (part for kind, part in parts if kind in (MODULE_SECTION, COMPONENT_SECTION))
            continue
        for kind, part in parts:
            if kind == _MEMORY_SECTION:
                memories += Reader(part).number()
            elif kind == _TABLE_SECTION:
                tables += Reader(part).number()
            elif kind == _TAG_SECTION or (kind == _TYPE_SECTION and not _are_plain(Reader(part))):
                has_heap = True
    return Census(memories, tables, has_heap)


def _are_plain(types: Reader) -> bool:
    return all(
        types.byte() == _FUNCTION_TYPE
        and _PLAIN_VALUES.issuperset(types.block())
        and _PLAIN_VALUES.issuperset(types.block())
        for _ in range(types.number())
    )
