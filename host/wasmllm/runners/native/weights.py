"""The forms that tensors take for the kernels, made a slab of rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels.interface import BLOCK, PANEL, PLANES, NumberFormat
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native.kept import Kept, can_keep
from wasmllm.store.files import REFETCH
from wasmllm.store.weights import StoredTensor

SLAB_VALUES = 1 << 20
"""Weights read at once. Packing needs a few times this many floats, whatever the model's size."""

Slabs = Iterator[tuple[NDArray[Any], ...]]
"""The next piece of each of a weight's sections."""

Measured = Mapping[tuple[StoredTensor, ...], NDArray[np.float64]]
"""The mean square of each input of a matrix, by the matrix's parts."""

_BYTE = np.arange(BLOCK)
_PARITY = np.bitwise_count((_BYTE % 4 * 8 + _BYTE // 4)[:, None] & _BYTE) % 2
_UNROTATE = np.where(_PARITY, -1 / BLOCK, 1 / BLOCK).astype(np.float32)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def from_blocks(values: NDArray[Any]) -> NDArray[Any]:
    """Undoes what quantize.h does to each block: the rotation, and the order of its bytes.

    Packing must repeat to the bit, so give it a type in which these sums are exact.
    """
    return np.asarray(values.reshape(-1, BLOCK) @ _UNROTATE).reshape(values.shape)


def for_blocks(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Weights that give, from blocks as quantize.h leaves them, what these give from plain ones."""
    return np.asarray(weights.reshape(-1, BLOCK) @ _UNROTATE.T).reshape(weights.shape)


@dataclass(frozen=True, slots=True)
class Table:
    """Embeddings. They keep their own number format, since a lookup reads so little."""

    tensor: StoredTensor

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.tensor,)

    @property
    def format(self) -> NumberFormat:
        return NumberFormat[self.tensor.number_format]

    @property
    def section_bytes(self) -> tuple[int, ...]:
        rows, columns = self.tensor.shape
        return (rows * padded(columns) * self.tensor.number_type.itemsize,)

    def slabs(self, kernels: Kernels, measured: Measured) -> Slabs:
        rows, columns = self.tensor.shape
        step = max(SLAB_VALUES // columns, 1)
        for start in range(0, rows, step):
            slab = self.tensor.read_raw(start, start + step)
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
    """Norms and biases, as floats: (what is stored + addend) * factor."""

    addend: float = 0
    factor: float = 1

    @property
    def section_bytes(self) -> tuple[int, ...]:
        return (4 * self.rows,)

    def slabs(self, kernels: Kernels, measured: Measured) -> Slabs:
        yield (self.read(),)

    def read(self) -> NDArray[np.float32]:
        values = self._read(0, self.rows, 1)[:, 0]
        values[: self.parts[0].shape[0]] += self.addend
        return values * np.float32(self.factor)


@dataclass(frozen=True, slots=True)
class Matrix(Stack):
    """Quantised, as the planes, steps and scales of kernels.h, and then its input's balance."""

    bits: int
    norm: Vector | None = None
    """The weight of the norm that its input comes from, if it comes from one."""
    terms: ClassVar[int] = 1

    @property
    def kept(self) -> tuple[Kept, ...]:
        """Its parts, if they arrived quantised to no more bits. They are stored in its place."""
        whole = self.gated or not any(part.shape[0] % BLOCK for part in self.parts[:-1])
        if whole and all(can_keep(part, self.bits) for part in self.parts):
            return tuple(map(Kept, self.parts))
        return ()

    @property
    def blocks(self) -> int:
        return padded(self.parts[0].shape[1]) // BLOCK

    @property
    def section_bytes(self) -> tuple[int, ...]:
        blocks = self.rows * self.blocks
        planes = [blocks * BLOCK * self.bits // 8 // PLANES] * PLANES
        return *[*planes, blocks, 4 * self.rows] * self.terms, 4 * self.blocks * BLOCK

    def slabs(self, kernels: Kernels, measured: Measured) -> Slabs:
        balance = self._balance(measured.get(self.parts))
        step = 2 * padded(SLAB_VALUES // len(balance) // 2 + 1)
        for start in range(0, self.rows, step):
            slab = self._read(start, min(start + step, self.rows), len(balance))
            slab /= balance
            try:
                sections = self._pack(slab, kernels)
            except ValueError as error:
                raise ModelError(f"{self.parts[0].file} holds {error}; {REFETCH}") from None
            yield *sections, balance[:0] if start else balance

    def _pack(self, slab: NDArray[np.float32], kernels: Kernels) -> tuple[NDArray[Any], ...]:
        planes, steps, scales = kernels.pack(slab, self.bits)
        return *planes, steps, scales

    def _balance(self, measured: NDArray[np.float64] | None) -> NDArray[np.float32]:
        """For each column, a factor that moves size from the weights to the inputs.

        A block's error grows with the length of its weights times that of its inputs, which is
        least where the two are in proportion. Models pair their largest inputs with their smallest
        weights, so this gains much. Where inputs were not measured, the norm stands in for them.
        """
        width = self.blocks * BLOCK
        with np.errstate(all="ignore"):  # What is not finite is refused later.
            inputs = np.ones(width)
            if measured is not None:
                inputs[:] = measured + np.median(measured) / 2  # Quiet there, maybe not elsewhere.
            elif self.norm:
                inputs[:] = self.norm.read() ** 2
            # Of several parts, the last (values, or what a gate lets through) matters most.
            weights = _column_squares(self.parts[-1], width)
            return ((_relative(weights) / _relative(inputs)) ** 0.25).astype(np.float32)


@dataclass(frozen=True, slots=True)
class FineMatrix(Matrix):
    """Of 8 bits, and then 8 more of what those lost, which only short sequences read."""

    terms = 2

    def _pack(self, slab: NDArray[np.float32], kernels: Kernels) -> tuple[NDArray[Any], ...]:
        planes, steps, scales = kernels.pack(slab, 8)
        panels = len(slab) // PANEL
        lines = planes.reshape(PLANES, panels, self.blocks, -1, PANEL, 4) - np.float32(128)
        lines *= steps.reshape(panels, self.blocks, 1, PANEL, 1)
        values = lines.transpose(1, 4, 2, 0, 3, 5).reshape(len(slab), -1)
        lost = slab - from_blocks(values) * (scales[:, None] * BLOCK)
        more_planes, more_steps, more_scales = kernels.pack(lost, 8)
        return *planes, steps, scales, *more_planes, more_steps, more_scales / scales


Weight = Table | Vector | Matrix | Kept


def _column_squares(tensor: StoredTensor, width: int) -> NDArray[np.float64]:
    total = np.zeros(width)
    for start in range(0, tensor.shape[0], 4 * BLOCK):
        rows = _read_stacked((tensor,), start, start + 4 * BLOCK, width)
        total += np.einsum("ij,ij->j", rows, rows)
    return total


def _relative(squares: NDArray[np.float64]) -> NDArray[np.float64]:
    """As multiples of their median, kept from zero: a dead column must not unbalance its block."""
    return np.asarray(np.maximum(squares / (np.median(squares) or squares.mean() or 1), 1e-3))


def _read_stacked(
    parts: tuple[StoredTensor, ...], start: int, stop: int, width: int
) -> NDArray[np.float32]:
    """Rows of the parts one below the other, with zeros beyond their edges."""
    result = np.zeros((stop - start, width), np.float32)
    top = 0
    for part in parts:
        first, last = max(start, top), min(stop, top + part.shape[0])
        if first < last:
            columns = math.prod(part.shape[1:])
            part.read_into(result[first - start : last - start, :columns], first - top)
        top += part.shape[0]
    return result
