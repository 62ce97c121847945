"""Weights that arrive quantised. Their numbers are put in the kernels' order, and none changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels.interface import BLOCK, PANEL, SUPER_BLOCK, KeptPanel, NumberFormat, Scaling
from wasmllm.store.files import REFETCH
from wasmllm.store.gguf import blocks
from wasmllm.store.weights import StoredTensor

_SLAB_VALUES = 1 << 20
_FORMS = {
    "Q8_0": (8, Scaling.HALF),
    "Q5_0": (5, Scaling.HALF),
    "Q4_0": (4, Scaling.HALF),
    "Q5_1": (5, Scaling.HALF_AND_MINIMUM),
    "Q4_1": (4, Scaling.HALF_AND_MINIMUM),
    "Q6_K": (6, Scaling.TWO_STEPS),
    "Q5_K": (5, Scaling.STEP_AND_MINIMUM),
    "Q4_K": (4, Scaling.STEP_AND_MINIMUM),
    "Q3_K": (3, Scaling.TWO_STEPS),
    "Q2_K": (2, Scaling.TWO_STEPS_AND_MINIMA),
}


def can_keep(tensor: StoredTensor, bits: int = 8) -> bool:
    """Whether the kernels know its type, and its values have at most this many bits."""
    return tensor.dtype in _FORMS and _FORMS[tensor.dtype][0] <= bits


@dataclass(frozen=True, slots=True)
class Kept:
    """One tensor, as the planes, steps and factors of kernels.h's kept panels."""

    tensor: StoredTensor
    format = NumberFormat.KEPT_PANELS

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.tensor,)

    @property
    def section_bytes(self) -> tuple[int, ...]:
        return tuple(self._rows // PANEL * size for size in self._panel_bytes)

    def slabs(self, kernels: object, measured: object) -> Iterator[tuple[NDArray[Any], ...]]:
        dtype, (rows, columns) = self.tensor.dtype, self.tensor.shape
        height = (_SLAB_VALUES // columns // BLOCK + 1) * BLOCK
        for start in range(0, rows, height):
            data = self.tensor.read_blocks(start, start + height)
            data = np.pad(data, ((0, -len(data) % BLOCK), (0, 0)))
            steps, factors = blocks.steps(dtype, data), blocks.factors(dtype, data)
            for floats in (factors,) if dtype.endswith("_K") else (factors, steps):
                if not np.isfinite(floats.view(np.float16)).all():
                    raise ModelError(
                        f"{self.tensor.file} holds weights that are not finite; {REFETCH}"
                    )
            quads = _interleave(blocks.values(dtype, data).view(np.uint32))
            planes = _planes(quads.reshape(-1, BLOCK // 4, PANEL), _FORMS[dtype][0])
            yield *planes, _interleave(steps), _interleave(factors)

    def panels(self, addresses: Sequence[int]) -> NDArray[Any]:
        """Given where its sections are."""
        panels = np.empty(self._rows // PANEL, KeptPanel)
        panels["plane_bytes"] = addresses[1] - addresses[0]
        panels["bits"], panels["scaling"] = _FORMS[self.tensor.dtype]
        index, sizes = np.arange(len(panels)), self._panel_bytes
        for name, section in (("values", 0), ("steps", -2), ("factors", -1)):
            panels[name] = addresses[section] + index * sizes[section]
        return panels

    @property
    def _rows(self) -> int:
        return self.tensor.shape[0] + -self.tensor.shape[0] % BLOCK

    @property
    def _panel_bytes(self) -> tuple[int, ...]:
        (bits, scaling), count = _FORMS[self.tensor.dtype], self.tensor.shape[1] // BLOCK
        factors = {Scaling.HALF: 0, Scaling.HALF_AND_MINIMUM: count}
        halves = count, factors.get(scaling, 2 * count // SUPER_BLOCK)
        return *[count * 4 * PANEL] * bits, *(2 * PANEL * each for each in halves)


def _interleave(rows: NDArray[Any]) -> NDArray[Any]:
    """From [row][column] to [panel][column][PANEL]."""
    panels = rows.reshape(len(rows) // PANEL, PANEL, rows.shape[1])
    return np.ascontiguousarray(panels.swapaxes(1, 2))


def _planes(quads: NDArray[np.uint32], bits: int) -> Iterator[NDArray[np.uint32]]:
    """From [block][quad][PANEL] words of four values, to [block][PANEL] words for each plane."""
    low = 1 << bits.bit_length() - 1
    for shift, width in ((0, low), (low, bits - low)):
        field = quads >> shift & 0x01010101 * ((1 << width) - 1)
        for line in range(width):
            first, *others = field.swapaxes(0, 1)[line * 8 // width : (line + 1) * 8 // width]
            plane = first.copy()
            for place, quad in enumerate(others, 1):
                plane |= quad << place * width
            yield plane
