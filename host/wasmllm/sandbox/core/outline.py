"""What a core module imports and exports.

Wasmtime's C API can tell too, but aborts the process on a type that it has no words for.
"""

from collections.abc import Iterable, Set
from functools import cached_property
from typing import NamedTuple

from wasmllm.sandbox import binary
from wasmllm.sandbox.binary import Reader, Unsupported, encode_block, encode_number
from wasmllm.sandbox.core.plan import FUNCTION, GLOBAL, MEMORY, TABLE, TAG, CoreType

_CUSTOM, _TYPES, _IMPORTS, _FUNCTIONS, _MEMORIES, _EXPORTS, _ELEMENTS = 0, 1, 2, 3, 5, 7, 9
_DECLARATION = b"\x03\x00"
_SPARE_EXPORTS = 100
"""Up to so many stay, so that a module is the same in more apps, which share its native code."""
_NUMBERS = {0x7F: "i", 0x7E: "I", 0x7D: "f", 0x7C: "F"}
_REFERENCES = (0x63, 0x64)
_GROUP, _SUBTYPES, _FUNCTION_TYPE, _STRUCT, _ARRAY = 0x4E, (0x4F, 0x50), 0x60, 0x5F, 0x5E
_HAS_MAXIMUM = 1
_HAS_PAGE_SIZE = 8


class Wanted(NamedTuple):
    module: str
    name: str
    sort: int
    detail: int
    """The index of a function's type, or a memory's flags."""
    description: bytes


class Outline:
    """Of a module that wasmtime has validated."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._sections = [part for part in binary.sections(content) if part[0] != _CUSTOM]
        reader = self._reader(_IMPORTS)
        self.imports = reader.vector(lambda: _import(reader))

    @cached_property
    def exports(self) -> dict[str, tuple[int, int]]:
        """The sort and the index of each."""
        reader = self._reader(_EXPORTS)
        return dict(reader.vector(lambda: (reader.name(), (reader.byte(), reader.number()))))

    @cached_property
    def types(self) -> list[CoreType]:
        reader = self._reader(_TYPES)
        return [kind for group in reader.vector(lambda: _group(reader)) for kind in group]

    def function(self, name: str) -> CoreType | None:
        sort, index = self.exports.get(name, (None, 0))
        return self.types[self._functions[index]] if sort == FUNCTION else None

    def has_memory(self, name: str) -> bool:
        """Only a plain one counts: not shared, with addresses of 32 bits."""
        sort, index = self.exports.get(name, (None, 0))
        return sort == MEMORY and self._memory_flags[index] <= _HAS_MAXIMUM

    def rewritten(self, names: Iterable[tuple[str, str]], used: Set[str]) -> bytes:
        """The module with these names for its imports, and without its custom sections.

        Each export costs every instance a microsecond, and a shared library has thousands. So if
        many are not `used`, they go.
        """
        imports = [
            encode_block(module.encode()) + encode_block(name.encode()) + wanted.description
            for (module, name), wanted in zip(names, self.imports, strict=True)
        ]
        sections: dict[int, bytes | memoryview] = dict(self._sections)
        if imports:
            sections[_IMPORTS] = _vector(imports)
        if len(self.exports) - len(used) > _SPARE_EXPORTS and _ELEMENTS in sections:
            sections |= self._exporting(used)
        parts: list[bytes | memoryview] = [binary.CORE_MODULE]
        for kind, content in sections.items():
            parts += bytes([kind]), encode_number(len(content)), content
        return b"".join(parts)

    def _exporting(self, used: Set[str]) -> dict[int, bytes]:
        """Code may take a reference to a function only because it is exported, or is declared."""
        kept, declared = [], []
        for name, (sort, index) in self.exports.items():
            if name in used:
                kept.append(encode_block(name.encode()) + bytes([sort]) + encode_number(index))
            elif sort == FUNCTION:
                declared.append(encode_number(index))
        reader = self._reader(_ELEMENTS)
        segments = encode_number(reader.number() + 1) + reader.data[reader.position :]
        return {_EXPORTS: _vector(kept), _ELEMENTS: segments + _DECLARATION + _vector(declared)}

    @cached_property
    def _functions(self) -> list[int]:
        reader = self._reader(_FUNCTIONS)
        return self._imported(FUNCTION) + reader.vector(reader.number)

    @cached_property
    def _memory_flags(self) -> list[int]:
        reader = self._reader(_MEMORIES)
        return self._imported(MEMORY) + reader.vector(lambda: _limits(reader))

    def _imported(self, sort: int) -> list[int]:
        return [wanted.detail for wanted in self.imports if wanted.sort == sort]

    def _reader(self, section: int) -> Reader:
        return Reader(next((part for kind, part in self._sections if kind == section), b"\0"))


def _vector(items: list[bytes]) -> bytes:
    return encode_number(len(items)) + b"".join(items)


def _import(reader: Reader) -> Wanted:
    module, name, start = reader.name(), reader.name(), reader.position
    sort, detail = reader.byte(), 0
    if sort == FUNCTION:
        detail = reader.number()
    elif sort == TABLE:
        _value(reader)
        _limits(reader)
    elif sort == MEMORY:
        detail = _limits(reader)
    elif sort == GLOBAL:
        _field(reader)
    elif sort == TAG:
        reader.byte()
        reader.number()
    else:
        raise Unsupported("it has a kind of import that this host does not know")
    return Wanted(module, name, sort, detail, bytes(reader.data[start : reader.position]))


def _limits(reader: Reader) -> int:
    flags = reader.byte()
    for _ in range(1 + bool(flags & _HAS_MAXIMUM) + bool(flags & _HAS_PAGE_SIZE)):
        reader.number()
    return flags


def _value(reader: Reader) -> str:
    if (code := reader.byte()) in _REFERENCES:
        reader.number()
    return _NUMBERS.get(code, "?")


def _field(reader: Reader) -> None:
    _value(reader)
    reader.byte()


def _group(reader: Reader) -> list[CoreType]:
    if reader.peek() != _GROUP:
        return [_type(reader)]
    reader.byte()
    return reader.vector(lambda: _type(reader))


def _type(reader: Reader) -> CoreType:
    if (form := reader.byte()) in _SUBTYPES:
        reader.vector(reader.number)
        form = reader.byte()
    if form == _FUNCTION_TYPE:
        return CoreType(*("".join(reader.vector(lambda: _value(reader))) for _ in range(2)))
    if form not in (_STRUCT, _ARRAY):
        raise Unsupported("it has a kind of core type that this host does not know")
    for _ in range(reader.number() if form == _STRUCT else 1):
        _field(reader)
    return CoreType("?", "?")
