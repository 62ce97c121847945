"""Where the parts of wasmtime's C values lie."""

import functools
import struct
from typing import Any

import numpy as np

from wasmllm.sandbox import types
from wasmllm.sandbox.abi import MEMORY, NAME_SIZE, PAYLOAD, VALUE_SIZE
from wasmllm.sandbox.types import Type

ENTRY_SIZE = NAME_SIZE + VALUE_SIZE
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
