"""Readers and writers of wasmtime's C values, built once for each type.

A writer sets a value's kind only when its payload is valid, so wasmtime can free a value whose
writing failed half way. A reader follows no pointer without checking the kind: an embedder can
instantiate a component that was never linked, and so never had its types checked.
"""

import functools
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, types
from wasmllm.sandbox.abi import KINDS, MEMORY, NAME_SIZE, PAYLOAD, VALUE_SIZE, Context
from wasmllm.sandbox.types import HandleType, Type
from wasmllm.sandbox.values import Err, Ok, Record, Variant, python_name

Reader = Callable[[Context, int], Any]
Writer = Callable[[Context, Any, int], None]

_ENTRY_SIZE = NAME_SIZE + VALUE_SIZE
_BYTE = bytes([KINDS["u8"]]).ljust(VALUE_SIZE, b"\0")
_FEW_BYTES = 1024
"""Up to this many, as in a header's value, numpy costs more than it saves."""
_SCALARS = {
    "bool": "?",
    "s8": "b",
    "u8": "B",
    "s16": "h",
    "u16": "H",
    "s32": "i",
    "u32": "I",
    "s64": "q",
    "u64": "Q",
    "f32": "f",
    "f64": "d",
}
_WORD = struct.Struct("=Q")
_read_pair = struct.Struct("=QQ").unpack_from
_RESULT = struct.Struct("=B7x?7xQ")
_OPTION = struct.Struct("=B7xQ")
_CHAR = struct.Struct("=B7xI")


class WrongType(ComponentError):
    def __init__(self) -> None:
        super().__init__(
            "it called the host with the wrong types; add it to the linker to learn which"
        )


def type_number(handle: HandleType) -> int:
    """Tells wasmtime's resource types apart, and from the small numbers an embedder would pick."""
    return zlib.crc32(f"{handle.interface}.{handle.name}".encode()) | 1 << 31


@functools.cache
def reader(kind: Type) -> Reader:
    name = kind if isinstance(kind, str) else type(kind).__name__.removesuffix("Type").lower()
    tag, read_payload = KINDS["resource" if name == "handle" else name], _payload_reader(kind)

    def read(context: Context, address: int) -> Any:
        if MEMORY[address] != tag:
            raise WrongType
        return read_payload(context, address)

    return read


def _payload_reader(kind: Type) -> Reader:
    match kind:
        case "string" | types.EnumType():
            return lambda _, address: _read_text(address + PAYLOAD)
        case "char":
            return lambda _, address: chr(_CHAR.unpack_from(MEMORY, address)[1])
        case str():
            unpack = struct.Struct(f"=8x{_SCALARS[kind]}").unpack_from
            return lambda _, address: unpack(MEMORY, address)[0]
        case types.ListType():
            return _list_reader(kind.element)
        case types.TupleType():
            read, size = sequence_reader(kind.elements), len(kind.elements)
            return lambda context, address: tuple(read(context, _members(address, size)))
        case types.RecordType():
            return _record_reader(kind)
        case types.VariantType():
            return _variant_reader(kind)
        case types.OptionType():
            return _box_reader(_unambiguous(kind), PAYLOAD)
        case types.ResultType():
            ok, err = (_box_reader(side, PAYLOAD + 8) for side in (kind.ok, kind.err))
            return lambda context, address: (
                Ok(ok(context, address))
                if MEMORY[address + PAYLOAD]
                else Err(err(context, address))
            )
        case types.FlagsType():
            return lambda _, address: frozenset(map(_read_text, _addresses(address, NAME_SIZE)))
        case HandleType():
            return _handle_reader(kind)


@functools.cache
def writer(kind: Type) -> Writer:
    match kind:
        case "string":
            return _write_string
        case "char":
            return _write_char
        case str():
            return _scalar_writer(kind)
        case types.EnumType():
            return _enum_writer(kind)
        case types.ListType():
            return _list_writer(kind.element)
        case types.TupleType():
            return _tuple_writer(kind)
        case types.RecordType():
            return _record_writer(kind)
        case types.VariantType():
            return _variant_writer(kind)
        case types.OptionType():
            return _option_writer(_unambiguous(kind))
        case types.ResultType():
            return _result_writer(kind)
        case types.FlagsType():
            return _flags_writer(kind)
        case HandleType():
            return _handle_writer(kind)


def sequence_reader(kinds: tuple[Type, ...]) -> Callable[[Context, int], list[Any]]:
    """Reads values that lie one after another, as a call's arguments do."""
    readers = [(reader(kind), index * VALUE_SIZE) for index, kind in enumerate(kinds)]
    return lambda context, start: [read(context, start + offset) for read, offset in readers]


def sequence_writer(kinds: tuple[Type, ...]) -> Writer:
    writers = [(writer(kind), index * VALUE_SIZE) for index, kind in enumerate(kinds)]

    def write(context: Context, values: Any, start: int) -> None:
        for (write_one, offset), value in zip(writers, values, strict=True):
            write_one(context, value, start + offset)

    return write


def _unambiguous(kind: types.OptionType) -> Type:
    if isinstance(kind.payload, types.OptionType):
        raise TypeError(f"None would mean two things in {kind}; use a variant")
    return kind.payload


def _read_vector(address: int) -> tuple[int, int]:
    return _read_pair(MEMORY, address + PAYLOAD)


def _members(address: int, expected: int) -> int:
    """Where the members of a tuple or a record start."""
    size, start = _read_vector(address)
    if size != expected:
        raise WrongType
    return start


def _addresses(address: int, stride: int) -> range:
    size, start = _read_vector(address)
    return range(start, start + size * stride, stride)


def _read_text(address: int) -> str:
    size, start = _read_pair(MEMORY, address)
    return str(MEMORY[start : start + size], "utf-8")


def _numbers(address: int, element: str) -> Any:
    """A list of scalars, in place, as an array with the fields `kind` and `value`."""
    size, start = _read_vector(address)
    return np.frombuffer(MEMORY[start : start + size * VALUE_SIZE], _layout(element))


@functools.cache
def _layout(element: str) -> np.dtype[Any]:
    return np.dtype(
        {
            "names": ["kind", "value"],
            "formats": ["B", _SCALARS[element]],
            "offsets": [0, PAYLOAD],
            "itemsize": VALUE_SIZE,
        }
    )


def _list_reader(element: Type) -> Reader:
    read = reader(element)
    if not isinstance(element, str) or element not in _SCALARS:
        return lambda context, address: [
            read(context, at) for at in _addresses(address, VALUE_SIZE)
        ]

    def read_in_bulk(_: Context, address: int) -> Any:
        size, start = _read_vector(address)
        if size and MEMORY[start] != KINDS[element]:
            raise WrongType
        if element == "u8" and size <= _FEW_BYTES:
            return MEMORY[start + PAYLOAD : start + size * VALUE_SIZE : VALUE_SIZE].tobytes()
        numbers = _numbers(address, element)["value"]
        return numbers.tobytes() if element == "u8" else numbers.tolist()

    return read_in_bulk


def _record_reader(kind: types.RecordType) -> Reader:
    fields = [
        (python_name(name), reader(field), index * _ENTRY_SIZE + NAME_SIZE)
        for index, (name, field) in enumerate(kind.fields)
    ]

    def read(context: Context, address: int) -> Record:
        start = _members(address, len(fields))
        return Record(**{name: read(context, start + offset) for name, read, offset in fields})

    return read


def _box_reader(kind: Type | None, offset: int) -> Reader:
    """Reads the value that a pointer at `offset` leads to, or None."""
    if kind is None:
        return lambda *_: None
    read_payload = reader(kind)

    def read(context: Context, address: int) -> Any:
        (box,) = _WORD.unpack_from(MEMORY, address + offset)
        return read_payload(context, box) if box else None

    return read


def _variant_reader(kind: types.VariantType) -> Reader:
    cases = {name: _box_reader(payload, PAYLOAD + NAME_SIZE) for name, payload in kind.cases}

    def read(context: Context, address: int) -> Variant:
        case = _read_text(address + PAYLOAD)
        return Variant(case, cases[case](context, address))

    return read


def _handle_reader(kind: HandleType) -> Reader:
    owned = kind.owned

    def read(context: Context, address: int) -> Any:
        handle = context.read_handle(_OPTION.unpack_from(MEMORY, address)[1])
        return context.guest.handles.pop(handle) if owned else context.guest.handles[handle]

    return read


def _scalar_writer(kind: str) -> Writer:
    pack, tag = struct.Struct(f"=B7x{_SCALARS[kind]}").pack_into, KINDS[kind]

    def write(_: Context, value: Any, address: int) -> None:
        try:
            pack(MEMORY, address, tag, value)
        except (struct.error, OverflowError):
            raise ValueError(f"{value!r} is no {kind}") from None

    return write


def _write_char(_: Context, value: str, address: int) -> None:
    value.encode()  # Refuses a surrogate, on which wasmtime would abort.
    _CHAR.pack_into(MEMORY, address, KINDS["char"], ord(value))


def _write_string(_: Context, value: str, address: int) -> None:
    encoded = value.encode(errors="replace")
    abi.new_bytes(address + PAYLOAD, len(encoded), encoded)
    MEMORY[address] = KINDS["string"]


def _enum_writer(kind: types.EnumType) -> Writer:
    names = {name: name.encode() for name in kind.names}

    def write(_: Context, value: str, address: int) -> None:
        name = names[value]
        abi.new_bytes(address + PAYLOAD, len(name), name)
        MEMORY[address] = KINDS["enum"]

    return write


def _flags_writer(kind: types.FlagsType) -> Writer:
    names = {name: name.encode() for name in kind.names}

    def write(_: Context, value: Any, address: int) -> None:
        chosen = [names[name] for name in value]
        abi.new_flags(address + PAYLOAD, len(chosen))
        MEMORY[address] = KINDS["flags"]
        for name, at in zip(chosen, _addresses(address, NAME_SIZE), strict=True):
            abi.new_bytes(at, len(name), name)

    return write


def _list_writer(element: Type) -> Writer:
    write_element = writer(element)

    def write(context: Context, values: Any, address: int) -> None:
        abi.new_list(address + PAYLOAD, len(values))
        MEMORY[address] = KINDS["list"]
        for value, at in zip(values, _addresses(address, VALUE_SIZE), strict=True):
            write_element(context, value, at)

    if not isinstance(element, str) or element not in _SCALARS:
        return write
    dtype, tag = np.dtype(_SCALARS[element]), KINDS[element]

    def write_in_bulk(_: Context, values: Any, address: int) -> None:
        numbers = _as_array(values, dtype)
        abi.new_list(address + PAYLOAD, len(numbers))
        MEMORY[address] = KINDS["list"]
        target = _numbers(address, element)
        target["value"] = numbers
        target["kind"] = tag

    def write_bytes(context: Context, values: Any, address: int) -> None:
        if not isinstance(values, bytes) or len(values) > _FEW_BYTES:
            return write_in_bulk(context, values, address)
        image = bytearray(_BYTE * len(values))
        image[PAYLOAD::VALUE_SIZE] = values
        abi.new_list(address + PAYLOAD, len(values))
        MEMORY[address] = KINDS["list"]
        start = _read_vector(address)[1]
        MEMORY[start : start + len(image)] = image

    return write_bytes if element == "u8" else write_in_bulk


def _as_array(values: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(values, bytes | bytearray | memoryview):
        values = np.frombuffer(values, np.uint8)
    if isinstance(values, np.ndarray) and values.dtype != dtype and dtype.kind != "f":
        values = values.tolist()  # numpy checks the range of Python's integers, but not its own.
    return np.asarray(values, dtype)


def _tuple_writer(kind: types.TupleType) -> Writer:
    write_elements, size = sequence_writer(kind.elements), len(kind.elements)

    def write(context: Context, values: Any, address: int) -> None:
        abi.new_tuple(address + PAYLOAD, size)
        MEMORY[address] = KINDS["tuple"]
        write_elements(context, values, _read_vector(address)[1])

    return write


def _record_writer(kind: types.RecordType) -> Writer:
    fields = [(name.encode(), python_name(name), writer(field)) for name, field in kind.fields]

    def write(context: Context, value: Any, address: int) -> None:
        abi.new_record(address + PAYLOAD, len(fields))
        MEMORY[address] = KINDS["record"]
        entry = _read_vector(address)[1]
        for name, key, write_field in fields:
            abi.new_bytes(entry, len(name), name)
            field = value[key] if isinstance(value, dict) else getattr(value, key)
            write_field(context, field, entry + NAME_SIZE)
            entry += _ENTRY_SIZE

    return write


def _variant_writer(kind: types.VariantType) -> Writer:
    cases = {
        name: (name.encode(), writer(payload) if payload else None) for name, payload in kind.cases
    }

    def write(context: Context, value: Any, address: int) -> None:
        case, payload = (value, None) if isinstance(value, str) else value
        name, write_payload = cases[case]
        box = abi.new_value() if write_payload else 0
        abi.new_bytes(address + PAYLOAD, len(name), name)
        _WORD.pack_into(MEMORY, address + PAYLOAD + NAME_SIZE, box)
        MEMORY[address] = KINDS["variant"]
        if write_payload:
            write_payload(context, payload, box)

    return write


def _option_writer(payload: Type) -> Writer:
    write_payload, tag = writer(payload), KINDS["option"]

    def write(context: Context, value: Any, address: int) -> None:
        box = 0 if value is None else abi.new_value()
        _OPTION.pack_into(MEMORY, address, tag, box)
        if box:
            write_payload(context, value, box)

    return write


def _result_writer(kind: types.ResultType) -> Writer:
    write_ok, write_err = (writer(side) if side else None for side in (kind.ok, kind.err))
    tag = KINDS["result"]

    def write(context: Context, value: Any, address: int) -> None:
        is_ok = not isinstance(value, Err)
        write_side = write_ok if is_ok else write_err
        box = abi.new_value() if write_side else 0
        _RESULT.pack_into(MEMORY, address, tag, is_ok, box)
        if write_side:
            write_side(context, value.value if isinstance(value, Ok | Err) else value, box)

    return write


def _handle_writer(kind: HandleType) -> Writer:
    number, tag = type_number(kind), KINDS["resource"]

    def write(context: Context, value: Any, address: int) -> None:
        context.write_handle(context.guest.add(value), number, address + PAYLOAD)
        MEMORY[address] = tag

    return write
