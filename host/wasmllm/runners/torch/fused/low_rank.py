# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Adapters: each run of tokens adds its own low-rank term, with the same bits in any batch.

A run holds the address of its adapter's table, so one graph serves every mixture of adapters.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from wasmllm.runners.torch.decoder import Decoder
from wasmllm.runners.torch.fused import batch
from wasmllm.store.adapter import Adapter

_RANKS = tl.constexpr(batch.RANK_BLOCK)
_RUN_FIELDS = tl.constexpr(batch.RUN_FIELDS)
_WANTED_FIELD = 4
_ADAPTER_FIELD = tl.constexpr(6)
_TILE_INPUTS = tl.constexpr(4096)
"""Rows times depth. Three stages of it fit the shared memory of the smallest devices."""
_COLUMNS = 128


@dataclass(frozen=True, slots=True)
class Loaded:
    table: torch.Tensor
    """For each layer: the addresses of down [rank, inputs] and up [rank, outputs], and the rank."""
    factors: Sequence[torch.Tensor]
    rank: int
    """The highest."""


class FusedAdapters:
    def __init__(self, decoder: Decoder, layers: Sequence[str]) -> None:
        self.size = decoder.adapters.size
        self.loaded: dict[str, Loaded] = {}
        self._decoder = decoder
        self._indexes = {name: index for index, name in enumerate(layers)}

    def load(self, adapter: Adapter) -> None:
        device, dtype = self._decoder.device, self._decoder.dtype
        table, factors = np.zeros((len(self._indexes), 3), np.int64), []
        for name, layer in adapter.layers.items():
            [down], [up] = layer.read()
            pair = [torch.from_numpy(half.copy()).to(device, dtype) for half in (down, up.T)]
            table[self._indexes[name]] = pair[0].data_ptr(), pair[1].data_ptr(), layer.rank
            factors += pair
        rank = int(table[:, 2].max())
        self.loaded[adapter.version] = Loaded(torch.tensor(table, device=device), factors, rank)

    def drop(self, version: str) -> None:
        self.loaded.pop(version, None)


@dataclass(frozen=True, slots=True)
class Site:
    """Layers that read the same inputs, and whose outputs lie side by side."""

    first: int
    """The index of the first in an adapter's table. The others follow it."""
    widths: tuple[int, ...]
    """All after the first are equal."""
    run_length: int

    def add(
        self, inputs: torch.Tensor, out: torch.Tensor, tables: batch.Batch, *, wanted: bool = False
    ) -> None:
        """`wanted` says that the rows are only those whose logits are wanted."""
        self._add(inputs, inputs.shape[1], inputs.dtype, out, tables, _WANTED_FIELD * wanted)

    def embed(self, like: torch.Tensor, out: torch.Tensor, tables: batch.Batch) -> None:
        """For the tokens' embeddings, whose table is `like`."""
        self._add(tables.tokens, len(like), like.dtype, out, tables, 0)

    def _add(
        self,
        inputs: torch.Tensor,
        depth: int,
        dtype: torch.dtype,
        out: torch.Tensor,
        tables: batch.Batch,
        field: int,
    ) -> None:
        runs, blocks, parts = tables.shape.runs, tables.shape.rank_blocks, len(self.widths)
        if not blocks:
            return
        low = out.new_empty((len(out), parts, blocks * batch.RANK_BLOCK), dtype=dtype)
        rows = max(16, 1 << (self.run_length - 1).bit_length())
        shared = low, tables.runs, self.first, blocks, field, rows
        _shrink[(runs, parts, blocks)](inputs, *shared, depth, inputs.ndim == 1, num_stages=3)
        _expand[(runs, parts, -(-max(self.widths) // _COLUMNS))](
            out, *shared, self.widths[0], self.widths[-1], out.shape[1], _COLUMNS
        )


@triton.jit(do_not_specialize=["first", "blocks"])
def _shrink(
    inputs,
    low,
    runs,
    first,
    blocks,
    FIELD: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EMBEDS: tl.constexpr,
):
    row, real, down, rank = _work(runs, first, low, 0, FIELD, ROWS)
    if tl.program_id(2) * _RANKS >= rank:
        return
    index = tl.program_id(2) * _RANKS + tl.arange(0, _RANKS)[None, :]
    down += index.to(tl.int64) * DEPTH
    if EMBEDS:
        total = tl.load(down + tl.load(inputs + row, real, 0), index < rank, 0.0)
    else:
        total = tl.zeros((ROWS, _RANKS), tl.float32)
        for done in range(0, DEPTH, _TILE_INPUTS // ROWS):
            depth = done + tl.arange(0, _TILE_INPUTS // ROWS)
            left = tl.load(inputs + row * DEPTH + depth[None, :], real & (depth < DEPTH), 0.0)
            right = tl.load(down + depth[:, None], (index < rank) & (depth[:, None] < DEPTH), 0.0)
            total = tl.dot(left, right, total)
    tl.store(low + _place(row, blocks) + index, total, real)


@triton.jit(do_not_specialize=["first", "blocks"])
def _expand(
    out,
    low,
    runs,
    first,
    blocks,
    FIELD: tl.constexpr,
    ROWS: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    LATER_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, real, up, rank = _work(runs, first, low, 1, FIELD, ROWS)
    part = tl.program_id(1)
    width = tl.where(part == 0, FIRST_WIDTH, LATER_WIDTH)
    if (rank == 0) | (tl.program_id(2) * COLUMNS >= width):
        return
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, rank, _RANKS):
        index = done + tl.arange(0, _RANKS)
        left = tl.load(low + _place(row, blocks) + index[None, :], real, 0.0)
        within = (index[:, None] < rank) & (column < width)
        right = tl.load(up + index[:, None].to(tl.int64) * width + column, within, 0.0)
        total = tl.dot(left, right, total)
    start = tl.where(part == 0, 0, FIRST_WIDTH + (part - 1) * LATER_WIDTH)
    target, written = out + row * WIDTH + start + column, real & (column < width)
    tl.store(target, total + tl.load(target, written), written)


@triton.jit
def _work(runs, first, like, HALF: tl.constexpr, FIELD: tl.constexpr, ROWS: tl.constexpr):
    """This run's rows, which of them are real, and this part's factor and its rank, or 0."""
    run = runs + tl.program_id(0) * _RUN_FIELDS
    length, offset = tl.load(run + FIELD + 1), tl.arange(0, ROWS)[:, None]
    table = tl.load((run + _ADAPTER_FIELD).to(tl.pointer_type(tl.int64)))
    adapted = (table != 0) & (length > 0)
    entry = table.to(tl.pointer_type(tl.int64)) + 3 * (first + tl.program_id(1))
    factor = tl.multiple_of(tl.load(entry + HALF, adapted, 0).to(like.dtype), 16)
    row = tl.load(run + FIELD).to(tl.int64) + offset
    return row, offset < length, factor, tl.load(entry + 2, adapted, 0).to(tl.int32)


@triton.jit
def _place(row, blocks):
    return (row * tl.num_programs(1) + tl.program_id(1)) * blocks * _RANKS
