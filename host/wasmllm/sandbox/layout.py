"""Where the parts of wasmtime's C values lie."""

import functools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from wasmllm.sandbox import types
from wasmllm.sandbox.abi import MEMORY, NAME_SIZE, PAYLOAD, VALUE_SIZE
from wasmllm.sandbox.types import Type

ENTRY_SIZE = NAME_SIZE + VALUE_SIZE
VALUE_COST = 80
"""The bytes that a value takes as it crosses: ours, and the copy that wasmtime makes of it."""
FEW_BYTES = 1024
"""Up to this many, as in a header's value, numpy costs more than it saves."""
SCALARS = {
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
WORD = struct.Struct("=Q")
read_pair = struct.Struct("=QQ").unpack_from
OPTION = struct.Struct("=B7xQ")
CHAR = struct.Struct("=B7xI")


def unambiguous(kind: types.OptionType) -> Type:
    if isinstance(kind.payload, types.OptionType):
        raise TypeError(f"None would mean two things in {kind}; use a variant")
    return kind.payload


def cost(kind: Type | None) -> int:
    """What a value takes at most, without the contents of its lists and strings."""
    parts: Iterable[int] = ()
    match kind:
        case types.TupleType():
            parts = map(cost, kind.elements)
        case types.RecordType():
            parts = (VALUE_COST + cost(field) for _, field in kind.fields)
        case types.VariantType():
            parts = [VALUE_COST, max(cost(payload) for _, payload in kind.cases)]
        case types.OptionType():
            parts = [cost(kind.payload)]
        case types.ResultType():
            parts = [max(cost(kind.ok), cost(kind.err))]
        case types.FlagsType():
            parts = [VALUE_COST * len(kind.names)]
    return VALUE_COST + sum(parts)


def as_array(values: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(values, bytes | bytearray | memoryview):
        values = np.frombuffer(values, np.uint8)
    if isinstance(values, np.ndarray) and values.dtype != dtype and dtype.kind != "f":
        values = values.tolist()  # numpy checks the range of Python's integers, but not its own.
    return np.asarray(values, dtype)


def read_vector(address: int) -> tuple[int, int]:
    return read_pair(MEMORY, address + PAYLOAD)


def addresses(address: int, stride: int) -> range:
    size, start = read_vector(address)
    return range(start, start + size * stride, stride)


def number_array(address: int, element: str) -> Any:
    """A list of scalars, in place, as an array with the fields `kind` and `value`."""
    size, start = read_vector(address)
    return np.frombuffer(MEMORY[start : start + size * VALUE_SIZE], _layout(element))


@functools.cache
def _layout(element: str) -> np.dtype[Any]:
    return np.dtype(
        {
            "names": ["kind", "value"],
            "formats": ["B", SCALARS[element]],
            "offsets": [0, PAYLOAD],
            "itemsize": VALUE_SIZE,
        }
    )
