# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Rows times a matrix of weights, with the bias, the gate and the residual in the same kernel.

Each output is one running sum over the depth, from first to last, whatever the tile. cuBLAS splits
that sum to suit the number of rows, which is why its last bits depend on the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

_ROW_TILES_TOGETHER = tl.constexpr(8)
"""So many tiles of rows take each tile of weights while it is in the cache."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_WIDE = 8192
_TILES = {
    16: (Tile(16, 32, 256, 4, 5), Tile(16, 64, 128, 4, 4)),
    32: (Tile(32, 32, 256, 4, 5), Tile(32, 64, 128, 4, 4)),
    128: (Tile(64, 64, 128, 4, 5), Tile(64, 128, 64, 4, 4)),
    1 << 31: (Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 3)),
}
"""For up to so many rows: the tile for a narrow matrix, and that for a wide one."""

ROWS_FOR_EVERY_TILE = (1, *(most + 1 for most in list(_TILES)[:-1]))


@dataclass(frozen=True, slots=True)
class Matrix:
    weights: torch.Tensor
    """[outputs, inputs]. If gated, the gate's rows and then as many that they multiply."""
    bias: torch.Tensor | None
    shared_memory: int
    """The bytes that one block of threads may have."""
    gated: bool = False

    def apply(
        self,
        inputs: torch.Tensor,
        out: torch.Tensor,
        *,
        add: bool = False,
        before_gate: torch.Tensor | None = None,
    ) -> None:
        """`add` keeps what is in `out`. `before_gate` is added to a gated matrix's products."""
        rows, (columns, depth) = len(inputs), self.weights.shape
        tile = next(tiles for most, tiles in _TILES.items() if rows <= most)[columns > _WIDE]
        stage_bytes = (tile.rows + tile.columns) * tile.depth * inputs.itemsize
        _multiply[(-(-rows // tile.rows) * -(-columns // tile.columns),)](
            inputs,
            self.weights,
            self.bias,
            before_gate,
            out,
            rows,
            columns,
            depth,
            self.gated,
            add,
            tile.rows,
            tile.columns,
            tile.depth,
            num_warps=tile.warps,
            num_stages=min(tile.stages, self.shared_memory // stage_bytes),
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    inputs,
    weights,
    bias,
    before_gate,
    out,
    rows,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    band_tiles = _ROW_TILES_TOGETHER * tl.cdiv(COLUMNS, TILE_COLUMNS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - band * _ROW_TILES_TOGETHER, _ROW_TILES_TOGETHER)
    row = (band * _ROW_TILES_TOGETHER + place % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    first_column = place // height * TILE_COLUMNS
    column = tl.minimum(first_column + tl.arange(0, TILE_COLUMNS), COLUMNS - 1)
    if GATED:  # Each gate is read beside the column that it multiplies.
        column = column // 2 + column % 2 * (COLUMNS // 2)
    depth = tl.arange(0, TILE_DEPTH)
    left = inputs + row.to(tl.int64)[:, None] * DEPTH + depth[None, :]
    right = weights + column.to(tl.int64)[None, :] * DEPTH + depth[:, None]
    real = row[:, None] < rows
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for done in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            total = tl.dot(tl.load(left, real, 0.0), tl.load(right), total)
        else:
            within = depth < DEPTH - done
            part = tl.load(left, real & within[None, :], 0.0)
            total = tl.dot(part, tl.load(right, within[:, None], 0.0), total)
        left += TILE_DEPTH
        right += TILE_DEPTH
    if bias is not None:
        total = _plus(total, tl.load(bias + column).to(tl.float32)[None, :])
    if GATED:
        gate, value = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        if before_gate is not None:
            pair = first_column // 2 + tl.arange(0, TILE_COLUMNS // 2)[None, :]
            terms = before_gate + row.to(tl.int64)[:, None] * COLUMNS + pair
            gate += tl.load(terms, real & (pair < COLUMNS // 2), 0.0)
            value += tl.load(terms + COLUMNS // 2, real & (pair < COLUMNS // 2), 0.0)
        result = gate * tl.sigmoid(gate) * value
        _write(out, result, row, real, first_column // 2, COLUMNS // 2, ADD)
    else:
        _write(out, total, row, real, first_column, COLUMNS, ADD)


@triton.jit
def _write(out, result, row, real, first_column, WIDTH: tl.constexpr, ADD: tl.constexpr):
    column = first_column + tl.arange(0, result.shape[1])
    target = out + row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    wanted = real & (column[None, :] < WIDTH)
    if ADD:
        result = _plus(result, tl.load(target, wanted))
    tl.store(target, result, wanted)


@triton.jit
def _plus(product, addend):
    """Where one tile spans the depth, Triton would make a plain `+` the start of the sum."""
    return tl.fma(product, 1.0, addend)
