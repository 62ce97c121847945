"""Writers of wasmtime's C values, built once for each type.

A writer sets a value's kind only when its payload is valid, so wasmtime can free a value whose
writing failed half way.
"""

import functools
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from wasmllm.sandbox import abi, types
from wasmllm.sandbox.abi import KINDS, MEMORY, NAME_SIZE, PAYLOAD, VALUE_SIZE, Context
from wasmllm.sandbox.layout import (
    CHAR,
    ENTRY_SIZE,
    FEW_BYTES,
    OPTION,
    SCALARS,
    VALUE_COST,
    WORD,
    addresses,
    as_array,
    cost,
    number_array,
    read_vector,
    unambiguous,
)
from wasmllm.sandbox.types import HandleType, Type
from wasmllm.sandbox.values import Err, Ok, python_name

Writer = Callable[[Context, Any, int], None]
_BYTE = bytes([KINDS["u8"]]).ljust(VALUE_SIZE, b"\0")
_RESULT = struct.Struct("=B7x?7xQ")


def type_number(handle: HandleType) -> int:
    """Tells wasmtime's resource types apart, and from the small numbers an embedder would pick."""
    return zlib.crc32(handle.resource.encode()) | 1 << 31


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
            return _option_writer(unambiguous(kind))
        case types.ResultType():
            return _result_writer(kind)
        case types.FlagsType():
            return _flags_writer(kind)
        case HandleType():
            return _handle_writer(kind)
    raise TypeError(f"wasmtime's component API cannot carry a {kind}")


def sequence_writer(kinds: tuple[Type, ...]) -> Writer:
    writers = [(writer(kind), index * VALUE_SIZE) for index, kind in enumerate(kinds)]

    def write(context: Context, values: Any, start: int) -> None:
        for (write_one, offset), value in zip(writers, values, strict=True):
            write_one(context, value, start + offset)

    return write


def _scalar_writer(kind: str) -> Writer:
    pack, tag = struct.Struct(f"=B7x{SCALARS[kind]}").pack_into, KINDS[kind]

    def write(_: Context, value: Any, address: int) -> None:
        try:
            pack(MEMORY, address, tag, value)
        except (struct.error, OverflowError):
            raise ValueError(f"{value!r} is no {kind}") from None

    return write


def _write_char(_: Context, value: str, address: int) -> None:
    value.encode()  # Refuses a surrogate, on which wasmtime would abort.
    CHAR.pack_into(MEMORY, address, KINDS["char"], ord(value))


def _write_string(context: Context, value: str, address: int) -> None:
    encoded = value.encode(errors="replace")
    context.guest.transit.spend(2 * len(encoded))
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
        for name, at in zip(chosen, addresses(address, NAME_SIZE), strict=True):
            abi.new_bytes(at, len(name), name)

    return write


def _list_writer(element: Type) -> Writer:
    write_element, each = writer(element), cost(element)

    def write(context: Context, values: Any, address: int) -> None:
        context.guest.transit.spend(len(values) * each)
        abi.new_list(address + PAYLOAD, len(values))
        MEMORY[address] = KINDS["list"]
        for value, at in zip(values, addresses(address, VALUE_SIZE), strict=True):
            write_element(context, value, at)

    if not isinstance(element, str) or element not in SCALARS:
        return write
    dtype, tag = np.dtype(SCALARS[element]), KINDS[element]

    def write_in_bulk(context: Context, values: Any, address: int) -> None:
        context.guest.transit.spend(len(values) * VALUE_COST)
        numbers = as_array(values, dtype)
        abi.new_list(address + PAYLOAD, len(numbers))
        MEMORY[address] = KINDS["list"]
        target = number_array(address, element)
        target["value"] = numbers
        target["kind"] = tag

    def write_bytes(context: Context, values: Any, address: int) -> None:
        if not isinstance(values, bytes) or len(values) > FEW_BYTES:
            return write_in_bulk(context, values, address)
        context.guest.transit.spend(len(values) * VALUE_COST)
        image = bytearray(_BYTE * len(values))
        image[PAYLOAD::VALUE_SIZE] = values
        abi.new_list(address + PAYLOAD, len(values))
        MEMORY[address] = KINDS["list"]
        start = read_vector(address)[1]
        MEMORY[start : start + len(image)] = image

    return write_bytes if element == "u8" else write_in_bulk


def _tuple_writer(kind: types.TupleType) -> Writer:
    write_elements, size = sequence_writer(kind.elements), len(kind.elements)

    def write(context: Context, values: Any, address: int) -> None:
        abi.new_tuple(address + PAYLOAD, size)
        MEMORY[address] = KINDS["tuple"]
        write_elements(context, values, read_vector(address)[1])

    return write


def _record_writer(kind: types.RecordType) -> Writer:
    fields = [(name.encode(), python_name(name), writer(field)) for name, field in kind.fields]

    def write(context: Context, value: Any, address: int) -> None:
        abi.new_record(address + PAYLOAD, len(fields))
        MEMORY[address] = KINDS["record"]
        entry = read_vector(address)[1]
        for name, key, write_field in fields:
            abi.new_bytes(entry, len(name), name)
            field = value[key] if isinstance(value, dict) else getattr(value, key)
            write_field(context, field, entry + NAME_SIZE)
            entry += ENTRY_SIZE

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
        WORD.pack_into(MEMORY, address + PAYLOAD + NAME_SIZE, box)
        MEMORY[address] = KINDS["variant"]
        if write_payload:
            write_payload(context, payload, box)

    return write


def _option_writer(payload: Type) -> Writer:
    write_payload, tag = writer(payload), KINDS["option"]

    def write(context: Context, value: Any, address: int) -> None:
        box = 0 if value is None else abi.new_value()
        OPTION.pack_into(MEMORY, address, tag, box)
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
