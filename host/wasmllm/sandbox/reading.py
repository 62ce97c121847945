"""Readers of wasmtime's C values, built once for each type.

A reader follows no pointer without checking the kind: an embedder can instantiate a component that
was never linked, and so never had its types checked.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

from wasmllm.errors import ComponentError
from wasmllm.sandbox import types
from wasmllm.sandbox.abi import KINDS, MEMORY, NAME_SIZE, PAYLOAD, VALUE_SIZE, Context
from wasmllm.sandbox.layout import (
    CHAR,
    ENTRY_SIZE,
    FEW_BYTES,
    OPTION,
    SCALARS,
    WORD,
    addresses,
    cost,
    number_array,
    read_pair,
    read_vector,
    unambiguous,
)
from wasmllm.sandbox.types import HandleType, Type
from wasmllm.sandbox.values import Err, Ok, Record, Variant, python_name

Reader = Callable[[Context, int], Any]


class WrongType(ComponentError):
    def __init__(self) -> None:
        super().__init__(
            "it called the host with the wrong types; add it to the linker to learn which"
        )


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
        case "string":
            return _read_string
        case types.EnumType():
            return lambda _, address: _read_text(address + PAYLOAD)
        case "char":
            return lambda _, address: chr(CHAR.unpack_from(MEMORY, address)[1])
        case str():
            unpack = struct.Struct(f"=8x{SCALARS[kind]}").unpack_from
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
            return _box_reader(unambiguous(kind), PAYLOAD)
        case types.ResultType():
            ok, err = (_box_reader(side, PAYLOAD + 8) for side in (kind.ok, kind.err))
            return lambda context, address: (
                Ok(ok(context, address))
                if MEMORY[address + PAYLOAD]
                else Err(err(context, address))
            )
        case types.FlagsType():
            return lambda _, address: frozenset(map(_read_text, addresses(address, NAME_SIZE)))
        case HandleType():
            return _handle_reader(kind)
    raise TypeError(f"wasmtime's component API cannot carry a {kind}")


def sequence_reader(kinds: tuple[Type, ...]) -> Callable[[Context, int], list[Any]]:
    """Reads values that lie one after another, as a call's arguments do."""
    readers = [(reader(kind), index * VALUE_SIZE) for index, kind in enumerate(kinds)]
    return lambda context, start: [read(context, start + offset) for read, offset in readers]


def _members(address: int, expected: int) -> int:
    """Where the members of a tuple or a record start."""
    size, start = read_vector(address)
    if size != expected:
        raise WrongType
    return start


def _read_text(address: int) -> str:
    size, start = read_pair(MEMORY, address)
    return str(MEMORY[start : start + size], "utf-8")


def _read_string(context: Context, address: int) -> str:
    context.guest.transit.spend(3 * read_vector(address)[0])
    return _read_text(address + PAYLOAD)


def _list_reader(element: Type) -> Reader:
    read, each = reader(element), cost(element)

    def read_each(context: Context, address: int) -> Any:
        places = addresses(address, VALUE_SIZE)
        context.guest.transit.spend(len(places) * each)
        return [read(context, at) for at in places]

    if not isinstance(element, str) or element not in SCALARS:
        return read_each

    def read_in_bulk(context: Context, address: int) -> Any:
        size, start = read_vector(address)
        # Wasmtime's own copy is made already, and within its budget for a call.
        context.guest.transit.spend(size * (VALUE_SIZE + 1 if element == "u8" else each))
        if size and MEMORY[start] != KINDS[element]:
            raise WrongType
        if element == "u8" and size <= FEW_BYTES:
            return MEMORY[start + PAYLOAD : start + size * VALUE_SIZE : VALUE_SIZE].tobytes()
        numbers = number_array(address, element)["value"]
        return numbers.tobytes() if element == "u8" else numbers.tolist()

    return read_in_bulk


def _record_reader(kind: types.RecordType) -> Reader:
    fields = [
        (python_name(name), reader(field), index * ENTRY_SIZE + NAME_SIZE)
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
        (box,) = WORD.unpack_from(MEMORY, address + offset)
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
        handle = context.read_handle(OPTION.unpack_from(MEMORY, address)[1])
        return context.guest.handles.pop(handle) if owned else context.guest.handles[handle]

    return read
