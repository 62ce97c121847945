"""Adapters in the form that kernels/low_rank.h reads: 8-bit strips, beside a plan's operations."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.errors import ModelError
from wasmllm.kernels import interface
from wasmllm.kernels.interface import BLOCK, PANEL
from wasmllm.runners.native.packed import PackedWeights
from wasmllm.runners.native.placement import Place, Placement
from wasmllm.runners.native.plan import Plan
from wasmllm.runners.native.weights import Matrix, for_blocks, padded
from wasmllm.store.adapter import Adapter, LowRank
from wasmllm.store.directory import ModelDirectory

Floats = NDArray[np.float32]
Terms = ctypes.Array[interface.LowRank]
"""One for each of a plan's operations, and then those of the adapted operations' experts."""

_ALIGNMENT = 64
_SCALE_BYTES = 2 * PANEL
_TERM_BYTES = ctypes.sizeof(interface.LowRank)


class NativeAdapters:
    def __init__(self, directory: ModelDirectory, plan: Plan, weights: PackedWeights) -> None:
        self._place = Placement(directory, plan)
        self._plan = plan
        self._weights = weights
        self._loaded: dict[str, Terms] = {}

    def size(self, adapter: Adapter) -> int:
        return self._size(list(map(_Term, self._place(adapter))))

    def load(self, adapter: Adapter) -> None:
        terms = list(map(_Term, self._place(adapter)))
        count, firsts = self._table(terms)
        # One mapping, so that dropping it gives the memory back to the system.
        memory = mmap.mmap(-1, self._size(terms), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        table = (interface.LowRank * count).from_buffer(memory)
        free = np.frombuffer(memory, np.uint8)[_aligned(count * _TERM_BYTES) :]
        read = functools.lru_cache(1)(LowRank.read)  # A layer's experts follow one another.
        for term in terms:
            *sections, scale = term.pack(read, self._weights)
            addresses = []
            for section in sections:
                free[: section.nbytes] = section.reshape(-1).view(np.uint8)
                addresses.append(free.ctypes.data)
                free = free[_aligned(section.nbytes) :]
            index = term.place.operation
            if term.place.expert is not None:
                table[index].down = ctypes.addressof(table[firsts[index]])
                table[index].rank = max(table[index].rank, term.rank)
                index = firsts[index] + term.place.expert
            table[index] = interface.LowRank(*addresses, term.rank, scale)
        self._loaded[adapter.version] = table

    def drop(self, version: str) -> None:
        self._loaded.pop(version, None)

    def address(self, version: str | None) -> int:
        """Of its terms, for a batch."""
        return 0 if version is None else ctypes.addressof(self._loaded[version])

    def _table(self, terms: "list[_Term]") -> tuple[int, dict[int, int]]:
        """The length of `Terms`, and where each operation's experts begin there."""
        count, firsts = len(self._plan.nodes), {}
        for term in terms:
            if term.place.expert is not None and term.place.operation not in firsts:
                firsts[term.place.operation] = count
                count += len(self._plan.nodes[term.place.operation].arguments["experts"])
        return count, firsts

    def _size(self, terms: "list[_Term]") -> int:
        sections = [size for term in terms for size in term.section_bytes]
        if max(sections, default=0) >> 31:
            raise ModelError("one of the adapter's layers takes over 2 GiB; use a lower rank")
        return sum(map(_aligned, [self._table(terms)[0] * _TERM_BYTES, *sections]))


class _Term:
    """The layout of one `struct low_rank`. The ranks of its layers lie end to end."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._matrix: Matrix | None = place.node.arguments.get("matrix")
        self._routes = place.node.kind is interface.Route
        self._firsts: dict[LowRank, int] = {}
        rank = 0
        for layer in dict.fromkeys(part.layer for part in place.parts):
            self._firsts[layer], rank = rank, rank + _even(layer.rank)
        self.rank = -(-rank // PANEL) * PANEL
        outputs, inputs = place.parts[0].layer.shape
        self._rows = self._matrix.rows if self._matrix else padded(outputs)
        self._columns = padded(inputs)

    @property
    def section_bytes(self) -> tuple[int, int, int]:
        """Of `down`, `up` and `bands`."""
        if self._routes:
            return 4 * self._rows * self._columns, 0, 0
        strips = self.rank // PANEL * self._columns // BLOCK * (_SCALE_BYTES + BLOCK * PANEL)
        down = strips if self._matrix else 4 * self.rank * self._columns
        return down, int(_strip_bytes(self._bands[:, 2]).sum()), self._bands.nbytes

    def pack(
        self, read: Callable[[LowRank], tuple[Floats, Floats]], weights: PackedWeights
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], float]:
        """The sections, and the scale."""
        down = np.zeros((self.rank, self._columns), np.float32)
        up = np.zeros((self.rank, self._rows), np.float32)
        for part in self.place.parts:
            own_down, own_up = (half[part.index] for half in read(part.layer))
            ranks = slice(first := self._firsts[part.layer], first + part.layer.rank)
            # All ranks of a strip of `up` share its scales, so they must be of one size.
            sizes = np.abs(own_down).max(axis=1, keepdims=True)
            down[ranks, : own_down.shape[1]] = own_down / np.where(sizes, sizes, 1)
            up[ranks, part.rows] = own_up[part.first : part.first + len(part.rows)].T * sizes
        if self._routes:
            return up.T @ down, np.empty(0), np.empty(0), 1
        up, scale = _normalised(up)
        if self._matrix is None:
            scale *= self.place.node.arguments["scale"]
            return np.ascontiguousarray(down.T), _up_strips(up, self._bands), self._bands, scale
        if not self._matrix.kept:
            down = for_blocks(down / weights.balance(self._matrix))
        down, down_scale = _normalised(down)
        strips = _strips(down.reshape(-1, PANEL, self._matrix.blocks, BLOCK).transpose(0, 2, 3, 1))
        return strips, _up_strips(up, self._bands), self._bands, scale * down_scale

    @functools.cached_property
    def _bands(self) -> NDArray[np.int32]:
        """For each block of rows: its strips' offset, the first rank that it reads, how many."""
        begins, ends = np.full(self._rows // BLOCK, self.rank), np.zeros(self._rows // BLOCK, int)
        for part in self.place.parts:
            first, at = self._firsts[part.layer], part.rows // BLOCK
            begins[at] = np.minimum(begins[at], first)
            ends[at] = np.maximum(ends[at], first + _even(part.layer.rank))
        counts = np.maximum(ends - begins, 0)
        sizes = _strip_bytes(counts)
        return np.stack([np.cumsum(sizes) - sizes, begins, counts], axis=1).astype(np.int32)


def _normalised(weights: Floats) -> tuple[Floats, float]:
    """So that the scales of its strips are well within a 16-bit float's range; and the factor."""
    factor = float(np.abs(weights).max()) / (127 << 10)
    if factor < np.finfo(np.float32).tiny:
        return np.zeros_like(weights), 0.0
    return weights / np.float32(factor), factor


def _up_strips(up: Floats, bands: NDArray[np.int32]) -> NDArray[np.uint8]:
    pairs = up.reshape(len(up), -1, BLOCK // PANEL, PANEL).transpose(1, 2, 0, 3)
    packed = np.empty(_strip_bytes(bands[:, 2]).sum() // PANEL, f"V{PANEL}")
    for first, count in {(first, count) for _, first, count in bands.tolist() if count}:
        alike = (bands[:, 1] == first) & (bands[:, 2] == count)
        strips = _strips(pairs[alike, :, first : first + count])
        lines = strips.reshape(alike.sum(), -1).view(packed.dtype)
        packed[bands[alike, :1] // PANEL + np.arange(lines.shape[1])] = lines
    return packed.view(np.uint8)


def _strips(weights: Floats) -> NDArray[np.uint8]:
    """[strip][byte], from [..., input, PANEL]."""
    weights = np.ascontiguousarray(weights).reshape(-1, *weights.shape[-2:])
    scales = np.maximum(np.abs(weights).max(axis=1) / 127, 2.0**-14).astype(np.float16)
    values = np.rint(weights / scales[:, None].astype(np.float32)).astype(np.int8)
    pairs = np.stack([values[:, ::2], values[:, 1::2]], axis=-1)
    return np.hstack([scales.view(np.uint8), pairs.reshape(len(pairs), -1).view(np.uint8)])


def _strip_bytes(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.where(counts, 2 * _SCALE_BYTES + counts.astype(np.int64) * BLOCK, 0)


def _even(rank: int) -> int:
    return rank + rank % 2


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
