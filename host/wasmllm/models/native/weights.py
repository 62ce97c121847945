"""The forms that tensors take for the kernels, made a slab of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels.interface import BLOCK
from wasmllm.kernels.library import Kernels
from wasmllm.models.files import REFETCH
from wasmllm.models.weights import StoredTensor

SLAB_VALUES = 1 << 20
"""Weights read at once. Packing needs a few times this many floats, whatever the model's size."""

Slabs = Iterator[tuple[NDArray[Any], ...]]
"""The next piece of each of a weight's sections."""


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


@dataclass(frozen=True, slots=True)
class Table:
    """Embeddings. They keep their own number format, since a lookup reads so little."""

    tensor: StoredTensor

    @property
    def section_bytes(self) -> tuple[int, ...]:
        rows, columns = self.tensor.shape
        return (rows * padded(columns) * _item_bytes(self.tensor),)

    def slabs(self, _: Kernels) -> Slabs:
        rows, columns = self.tensor.shape
        step = max(SLAB_VALUES // columns, 1)
        for start in range(0, rows, step):
            slab = _read_raw(self.tensor, start, start + step)
            yield (np.pad(slab, ((0, 0), (0, padded(columns) - columns))),)


@dataclass(frozen=True, slots=True)
class Stack:
    """Tensors one below the other. A gate's two alternate instead, in runs of BLOCK rows."""

    parts: tuple[StoredTensor, ...]
    gated: bool

    @property
    def rows(self) -> int:
        if self.gated:
            return 2 * padded(self.parts[0].shape[0])
        return padded(sum(part.shape[0] for part in self.parts))

    def _read(self, start: int, stop: int, width: int) -> NDArray[np.float32]:
        if self.gated:
            halves = [_read_stacked((part,), start // 2, stop // 2, width) for part in self.parts]
            runs = np.stack([half.reshape(-1, BLOCK, width) for half in halves], axis=1)
            return runs.reshape(-1, width)
        return _read_stacked(self.parts, start, stop, width)


@dataclass(frozen=True, slots=True)
class Vector(Stack):
    """Norms and biases, as floats."""

    @property
    def section_bytes(self) -> tuple[int, ...]:
        return (4 * self.rows,)

    def slabs(self, _: Kernels) -> Slabs:
        yield (self._read(0, self.rows, 1),)


@dataclass(frozen=True, slots=True)
class Matrix(Stack):
    """Quantised, as the values, steps and scales of kernels.h."""

    bits: int

    @property
    def blocks(self) -> int:
        return padded(self.parts[0].shape[1]) // BLOCK

    @property
    def section_bytes(self) -> tuple[int, ...]:
        blocks = self.rows * self.blocks
        return blocks * BLOCK * self.bits // 8, blocks, 4 * self.rows

    def slabs(self, kernels: Kernels) -> Slabs:
        width = self.blocks * BLOCK
        step = 2 * padded(SLAB_VALUES // width // 2 + 1)
        for start in range(0, self.rows, step):
            slab = self._read(start, min(start + step, self.rows), width)
            try:
                yield kernels.pack(slab, self.bits)
            except ValueError as error:
                raise ModelError(f"{self.parts[0].file} holds {error}; {REFETCH}") from None


Weight = Table | Vector | Matrix


def _item_bytes(tensor: StoredTensor) -> int:
    return 4 if tensor.dtype == "F32" else 2


def _read_raw(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    """Rows as bits. They are read and not mapped, so that they never count as our memory."""
    rows, columns = (*tensor.shape, 1)[:2]
    count, size = (min(stop, rows) - start) * columns, _item_bytes(tensor)
    data = np.fromfile(
        tensor.file, f"<u{size}", count, offset=tensor.offset + start * columns * size
    )
    if data.size < count:
        raise ModelError(f"{tensor.file} was cut short while it was being read; {REFETCH}")
    return data.reshape(-1, columns)


def _read_stacked(
    parts: tuple[StoredTensor, ...], start: int, stop: int, width: int
) -> NDArray[np.float32]:
    """Rows of the parts one below the other, with zeros beyond their edges."""
    result = np.zeros((stop - start, width), np.float32)
    top = 0
    for part in parts:
        first, last = max(start, top), min(stop, top + part.shape[0])
        if first < last:
            raw = _read_raw(part, first - top, last - top)
            target = result[first - start : last - start, : raw.shape[1]]
            if part.dtype == "BF16":
                np.left_shift(raw, 16, out=target.view(np.uint32), dtype=np.uint32)
            else:
                target[:] = raw.view(f"<f{raw.itemsize}")
        top += part.shape[0]
    return result
