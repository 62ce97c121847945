"""The whole numbers and the scales inside GGUF's quantised blocks.

`gguf.dequantize` gives only their products, and the kernels multiply by the numbers themselves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_FIELDS: dict[str, list[Any]] = {
    "Q8_0": [("step", "<u2"), ("low", "u1", 32)],
    "Q4_0": [("step", "<u2"), ("low", "u1", 16)],
    "Q4_1": [("step", "<u2"), ("factors", "<u2", (1,)), ("low", "u1", 16)],
    "Q5_0": [("step", "<u2"), ("high", "u1", 4), ("low", "u1", 16)],
    "Q5_1": [("step", "<u2"), ("factors", "<u2", (1,)), ("high", "u1", 4), ("low", "u1", 16)],
    "Q2_K": [("steps", "<u2", 8), ("low", "u1", 64), ("factors", "<u2", 2)],
    "Q3_K": [("high", "u1", 32), ("low", "u1", 64), ("steps", "u1", 12), ("factor", "<u2")],
    "Q4_K": [("factors", "<u2", 2), ("steps", "u1", 12), ("low", "u1", 128)],
    "Q5_K": [("factors", "<u2", 2), ("steps", "u1", 12), ("high", "u1", 32), ("low", "u1", 128)],
    "Q6_K": [("low", "u1", 128), ("high", "u1", 64), ("steps", "<u2", 8), ("factor", "<u2")],
}


def values(dtype: str, data: Bytes) -> Bytes:
    """[row][column], counted from zero."""
    blocks = data.reshape(-1).view(_FIELDS[dtype])
    low = blocks["low"]
    match dtype:
        case "Q8_0":
            result = low ^ 128
        case "Q4_0" | "Q4_1":
            result = _fields(low, 4, 16)
        case "Q5_0" | "Q5_1":
            result = _fields(low, 4, 16) | np.unpackbits(blocks["high"], 1, bitorder="little") * 16
        case "Q2_K":
            result = _fields(low, 2, 32)
        case "Q3_K":
            result = _fields(low, 2, 32) | _fields(blocks["high"], 1, 32) * 4
        case "Q4_K":
            result = _fields(low, 4, 32)
        case "Q5_K":
            result = _fields(low, 4, 32) | _fields(blocks["high"], 1, 32) * 16
        case _:
            result = _fields(low, 4, 64) | _fields(blocks["high"], 2, 32) * 16
    return np.asarray(result).reshape(len(data), -1)


def steps(dtype: str, data: Bytes) -> NDArray[np.uint16]:
    """[row][32 columns]: a 16-bit float, or in the K types two small numbers."""
    blocks = data.reshape(-1).view(_FIELDS[dtype])
    stored = blocks["steps" if dtype.endswith("_K") else "step"]
    match dtype:
        case "Q3_K":
            signed = (_fields(stored[:, :8], 4, 8) | _fields(stored[:, 8:], 2, 4) * 16) - 32
            stored = signed.view("<u2")
        case "Q4_K" | "Q5_K":
            # Four steps and four minima of 6 bits; their bytes' top bits go to the other eight.
            first, last = stored[:, :8] & 63, _fields(stored[:, 8:], 4, 4) | stored[:, :8] >> 6 << 4
            step, minimum = (
                np.hstack([first[:, at : at + 4], last[:, at : at + 4]]) for at in (0, 4)
            )
            stored = step | minimum.astype(np.uint16) << 8
    return np.asarray(stored).reshape(len(data), -1)


def factors(dtype: str, data: Bytes) -> NDArray[np.uint16]:
    """[row][factor], as 16-bit floats: two for each of a K type's blocks, or a block's minimum."""
    blocks = data.reshape(-1).view(_FIELDS[dtype])
    if dtype in ("Q3_K", "Q6_K"):
        return np.repeat(blocks["factor"], 2).reshape(len(data), -1)
    if dtype.endswith("_0"):
        return np.empty((len(data), 0), np.uint16)
    return np.asarray(blocks["factors"]).reshape(len(data), -1)


def _fields(packed: NDArray[Any], bits: int, run: int) -> Bytes:
    """Each run of bytes holds a run of numbers in its lowest bits, and the next runs above."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return np.asarray(fields).reshape(len(packed), -1)
