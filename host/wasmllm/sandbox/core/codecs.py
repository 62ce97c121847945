"""The canonical ABI: how a value of each type lies in memory, and in a function's core values.

`load` and `store` trust their caller to have checked the `size` bytes at the pointer. All that
they reach from there they check themselves, and what they lift they charge for first.
"""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from wasmllm.sandbox import types
from wasmllm.sandbox.core.ends import WAITABLE, ReadableEnd
from wasmllm.sandbox.core.machine import Boundary
from wasmllm.sandbox.core.streams import GuestSource, Stream
from wasmllm.sandbox.guest import Trap
from wasmllm.sandbox.layout import SCALARS, as_array
from wasmllm.sandbox.types import Type
from wasmllm.sandbox.values import Err, Ok, Record, Variant, python_name

_LOW = 0xFFFF_FFFF
_PAIR = struct.Struct("<II")
_UNSIGNED = {
    size: struct.Struct(f"<{code}") for size, code in zip((1, 2, 4, 8), "BHIQ", strict=True)
}
_SHORT_TEXT = 4096
_WIDE_TEXT_COST = 6
"""For each byte of UTF-8: Python takes up to four, and more while it widens a string."""
_REFERENCE_COST = 9


class Codec(ABC):
    size = alignment = 4
    flat = "i"
    """Its core values, as `CoreType` writes them."""
    cost = 32
    """The most that Python takes for one, without the contents of its lists and strings."""

    @abstractmethod
    def load(self, boundary: Boundary, pointer: int) -> Any: ...

    @abstractmethod
    def store(self, boundary: Boundary, value: Any, pointer: int) -> None: ...

    @abstractmethod
    def lift(self, boundary: Boundary, flat: Iterator[int]) -> Any: ...

    @abstractmethod
    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]: ...

    def load_many(self, boundary: Boundary, pointer: int, count: int) -> Sequence[Any]:
        boundary.spend(count * (self.cost + _REFERENCE_COST))
        return [self.load(boundary, pointer + x * self.size) for x in _paced(boundary, count)]

    def store_many(self, boundary: Boundary, values: Sequence[Any], pointer: int) -> None:
        for index, value in zip(_paced(boundary, len(values)), values, strict=True):
            self.store(boundary, value, pointer + index * self.size)


def _paced(boundary: Boundary, count: int) -> Iterator[int]:
    """Counts, and lets the guest be paused or stopped in the middle of a long list."""
    for index in range(count):
        if index % 64 == 63:
            boundary.machine.guest.pace()
        yield index


class _Nothing(Codec):
    """Stands for a payload, a result or an item that has no type."""

    size, alignment, flat, cost = 0, 1, "", 0

    def load(self, boundary: Boundary, pointer: int) -> None:
        return None

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        return None

    def lift(self, boundary: Boundary, flat: Iterator[int]) -> None:
        return None

    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]:
        return ()


class _Word(Codec):
    """A value that is the same bits in memory as in its one core value."""

    def __init__(self, size: int = 4) -> None:
        self.size = self.alignment = size
        self._bits = _UNSIGNED[size]
        self._mask = (1 << 8 * size) - 1

    @abstractmethod
    def decode(self, boundary: Boundary, bits: int) -> Any: ...

    @abstractmethod
    def encode(self, boundary: Boundary, value: Any) -> int: ...

    def load(self, boundary: Boundary, pointer: int) -> Any:
        return self.decode(boundary, self._bits.unpack_from(boundary.view, pointer)[0])

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        bits = self.encode(boundary, value)
        self._bits.pack_into(boundary.view, pointer, bits & self._mask)

    def lift(self, boundary: Boundary, flat: Iterator[int]) -> Any:
        return self.decode(boundary, next(flat) & (_LOW | self._mask))

    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]:
        return (self.encode(boundary, value),)


class _Number(_Word):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._number = struct.Struct(f"<{SCALARS[kind]}")
        self._dtype = np.dtype(f"<{SCALARS[kind]}")
        super().__init__(self._number.size)
        letter = "f" if kind[0] == "f" else "i"
        self.flat = letter.upper() if self.size == 8 else letter
        self.cost = 40

    def decode(self, boundary: Boundary, bits: int) -> Any:
        if self._kind[0] == "u":
            return bits & self._mask
        if self._kind == "bool":
            return bits != 0
        return self._number.unpack(self._bits.pack(bits & self._mask))[0]

    def encode(self, boundary: Boundary, value: Any) -> int:
        try:
            bits: int = self._bits.unpack(self._number.pack(value))[0]
        except (struct.error, OverflowError):
            raise ValueError(f"{value!r} is no {self._kind}") from None
        return int(value) & _LOW if self._kind in ("s8", "s16") else bits

    def load_many(self, boundary: Boundary, pointer: int, count: int) -> Sequence[Any]:
        if self._kind == "u8":
            boundary.spend(count)
            return boundary.read(pointer, count)
        boundary.spend(count * (self.size + self.cost + _REFERENCE_COST))
        data = boundary.read(pointer, count * self.size)
        if self._kind == "bool":
            return list(map(bool, data))
        numbers: list[Any] = np.frombuffer(data, self._dtype).tolist()
        return numbers

    def store_many(self, boundary: Boundary, values: Any, pointer: int) -> None:
        if self._kind != "u8" or not isinstance(values, bytes | bytearray):
            boundary.spend(2 * len(values) * self.size)
            values = as_array(values, self._dtype).reshape(len(values)).tobytes()
        boundary.write(pointer, values)


class _Char(_Word):
    cost = 80

    def decode(self, boundary: Boundary, bits: int) -> str:
        if bits >= 0x110000 or 0xD800 <= bits < 0xE000:
            raise Trap(f"it passed {bits:#x} as a char, which is no Unicode scalar value")
        return chr(bits)

    def encode(self, boundary: Boundary, value: str) -> int:
        value.encode()  # Refuses a surrogate.
        return ord(value)


class _Flags(_Word):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(1 if len(names) <= 8 else 2 if len(names) <= 16 else 4)
        self._masks = {name: 1 << index for index, name in enumerate(names)}
        self.cost = 224 + 104 * len(names)

    def decode(self, boundary: Boundary, bits: int) -> frozenset[str]:
        return frozenset(name for name, mask in self._masks.items() if bits & mask)

    def encode(self, boundary: Boundary, value: Any) -> int:
        return sum({self._masks[name] for name in value})


class _Handle(_Word):
    def __init__(self, kind: types.HandleType) -> None:
        super().__init__()
        self._name, self._owned = kind.resource, kind.owned

    def decode(self, boundary: Boundary, bits: int) -> Any:
        machine = boundary.machine
        return machine.move(self._name, bits) if self._owned else machine.get(self._name, bits)

    def encode(self, boundary: Boundary, value: Any) -> int:
        return boundary.machine.add(self._name, value)


class _Stream(_Word):
    """What crosses is always the readable end."""

    def __init__(self, kind: types.StreamType) -> None:
        super().__init__()
        self._kind, self._elements = kind, codec(kind.element)

    def decode(self, boundary: Boundary, bits: int) -> Stream:
        machine = boundary.machine
        end = machine.get(WAITABLE, bits)
        if not isinstance(end, ReadableEnd) or end.kind != self._kind:
            raise Trap(f"it passed {bits}, which is not the readable end of a {self._kind}")
        if end.boundary or end.is_done or end.joined:
            raise Trap(f"it gave away a {self._kind} that it is using, or that has ended")
        if isinstance(end.source, GuestSource):
            end.source.reader = None
        return Stream(machine.move(WAITABLE, bits).source, machine.scheduler)

    def encode(self, boundary: Boundary, value: Any) -> int:
        end = ReadableEnd(boundary.machine, self._kind, self._elements, value)
        end.handle = boundary.machine.add(WAITABLE, end)
        return end.handle


class _Span(Codec):
    """A value that is a pointer and a length."""

    size, flat, cost = 8, "ii", 88

    @abstractmethod
    def read(self, boundary: Boundary, pointer: int, length: int) -> Any: ...

    def load(self, boundary: Boundary, pointer: int) -> Any:
        return self.read(boundary, *_PAIR.unpack_from(boundary.view, pointer))

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        span = self.lower(boundary, value)
        _PAIR.pack_into(boundary.view, pointer, *span)

    def lift(self, boundary: Boundary, flat: Iterator[int]) -> Any:
        return self.read(boundary, next(flat) & _LOW, next(flat) & _LOW)


class _String(_Span):
    def read(self, boundary: Boundary, pointer: int, length: int) -> str:
        boundary.check(pointer, length)
        with boundary.view[pointer : pointer + length] as encoded:
            is_ascii = length > _SHORT_TEXT and np.frombuffer(encoded, np.uint8).max() < 0x80
            boundary.spend(length if is_ascii else length * _WIDE_TEXT_COST)
            try:
                return str(encoded, "utf-8")
            except UnicodeDecodeError:
                raise Trap("it passed a string that is not UTF-8") from None

    def lower(self, boundary: Boundary, value: str) -> Sequence[int]:
        encoded = value.encode(errors="replace")
        boundary.spend(len(encoded))
        boundary.write(pointer := boundary.allocate(len(encoded), 1), encoded)
        return pointer, len(encoded)


class _List(_Span):
    def __init__(self, element: Codec) -> None:
        self._element = element

    def read(self, boundary: Boundary, pointer: int, length: int) -> Any:
        boundary.check(pointer, length * self._element.size, self._element.alignment)
        return self._element.load_many(boundary, pointer, length)

    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]:
        element = self._element
        pointer = boundary.allocate(len(value) * element.size, element.alignment)
        element.store_many(boundary, value, pointer)
        return pointer, len(value)


class Members(Codec):
    """Values one after another: a tuple, a record, or a function's parameters."""

    def __init__(self, kinds: Sequence[Type], names: Sequence[str] = ()) -> None:
        self._codecs = codecs = [codec(kind) for kind in kinds]
        self._names = [python_name(name) for name in names]
        self._placed, end = [], 0
        for member in codecs:
            self._placed.append((member, offset := _aligned(end, member.alignment)))
            end = offset + member.size
        self.alignment = max((member.alignment for member in codecs), default=1)
        self.size = _aligned(end, self.alignment)
        self.flat = "".join(member.flat for member in codecs)
        own = 240 + 48 * len(names) if names else 48 + 8 * len(codecs)
        self.cost = own + sum(member.cost for member in codecs)

    def load(self, boundary: Boundary, pointer: int) -> Any:
        return self._join([member.load(boundary, pointer + at) for member, at in self._placed])

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        for (member, at), part in zip(self._placed, self._split(value), strict=True):
            member.store(boundary, part, pointer + at)

    def lift(self, boundary: Boundary, flat: Iterator[int]) -> Any:
        return self._join([member.lift(boundary, flat) for member in self._codecs])

    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]:
        parts = zip(self._codecs, self._split(value), strict=True)
        return [bits for member, part in parts for bits in member.lower(boundary, part)]

    def _join(self, parts: list[Any]) -> Any:
        return Record(**dict(zip(self._names, parts, strict=True))) if self._names else tuple(parts)

    def _split(self, value: Any) -> Any:
        if not self._names:
            return value
        if isinstance(value, dict):
            return [value[name] for name in self._names]
        return [getattr(value, name) for name in self._names]


class _Cases(Codec):
    """One of several: a variant, an enum, an option or a result."""

    def __init__(
        self,
        payloads: Sequence[Type | None],
        join: Callable[[int, Any], Any],
        split: Callable[[Any], tuple[int, Any]],
    ) -> None:
        self._codecs = codecs = [codec(payload) for payload in payloads]
        self._join, self._split = join, split
        self._tag = _UNSIGNED[1 if len(codecs) <= 1 << 8 else 2 if len(codecs) <= 1 << 16 else 4]
        alignment = max(case.alignment for case in codecs)
        self._offset = _aligned(self._tag.size, alignment)
        self.alignment = max(alignment, self._tag.size)
        self.size = _aligned(self._offset + max(case.size for case in codecs), self.alignment)
        self._width = max(len(case.flat) for case in codecs)
        self.flat = "i" + "".join(
            _shared({case.flat[index] for case in codecs if index < len(case.flat)})
            for index in range(self._width)
        )
        self.cost = 64 + max(case.cost for case in codecs)

    def load(self, boundary: Boundary, pointer: int) -> Any:
        (index,) = self._tag.unpack_from(boundary.view, pointer)
        return self._join(index, self._case(index).load(boundary, pointer + self._offset))

    def store(self, boundary: Boundary, value: Any, pointer: int) -> None:
        index, payload = self._split(value)
        self._tag.pack_into(boundary.view, pointer, index)
        self._codecs[index].store(boundary, payload, pointer + self._offset)

    def lift(self, boundary: Boundary, flat: Iterator[int]) -> Any:
        index, shared = next(flat) & _LOW, list(islice(flat, self._width))
        return self._join(index, self._case(index).lift(boundary, iter(shared)))

    def lower(self, boundary: Boundary, value: Any) -> Sequence[int]:
        index, payload = self._split(value)
        flat = self._codecs[index].lower(boundary, payload)
        return index, *flat, *[0] * (self._width - len(flat))

    def _case(self, index: int) -> Codec:
        if index >= len(self._codecs):
            raise Trap(f"it passed the case {index} of a type that has {len(self._codecs)}")
        return self._codecs[index]


@functools.lru_cache(4096)
def codec(kind: Type | None) -> Codec:
    match kind:
        case None:
            return _Nothing()
        case "string":
            return _String()
        case "char":
            return _Char()
        case str():
            return _Number(kind)
        case types.ListType():
            return _List(codec(kind.element))
        case types.TupleType():
            return Members(kind.elements)
        case types.RecordType():
            return Members([field for _, field in kind.fields], [name for name, _ in kind.fields])
        case types.VariantType():
            return _named_cases(dict(kind.cases), Variant)
        case types.EnumType():
            return _named_cases(dict.fromkeys(kind.names), lambda name, _: name)
        case types.OptionType():
            return _Cases(
                (None, kind.payload), lambda _, value: value, lambda x: (int(x is not None), x)
            )
        case types.ResultType():
            result = _Cases((kind.ok, kind.err), lambda i, x: Err(x) if i else Ok(x), _split_result)
            result.cost += 272  # An exception is a large object.
            return result
        case types.FlagsType():
            return _Flags(kind.names)
        case types.HandleType():
            return _Handle(kind)
        case types.StreamType():
            return _Stream(kind)


def _named_cases(cases: dict[str, Type | None], make: Callable[[str, Any], Any]) -> Codec:
    names = list(cases)
    indices = {name: index for index, name in enumerate(names)}

    def split(value: Any) -> tuple[int, Any]:
        name, payload = (value, None) if isinstance(value, str) else value
        return indices[name], payload

    return _Cases(list(cases.values()), lambda index, value: make(names[index], value), split)


def _split_result(value: Any) -> tuple[int, Any]:
    if isinstance(value, Err):
        return 1, value.value
    return 0, value.value if isinstance(value, Ok) else value


def _shared(letters: set[str]) -> str:
    """The core type that can carry each of these."""
    return next(iter(letters)) if len(letters) == 1 else "i" if letters == {"i", "f"} else "I"


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
