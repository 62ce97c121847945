"""A plan with memory: its buffers, its KV cache, and the operations that the kernels run."""

import contextlib
import ctypes
import math
import mmap
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels import interface
from wasmllm.kernels.interface import BLOCK_BYTES, PAGE, PLANES, Operation, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native.graph import Attention
from wasmllm.runners.native.kept import Kept
from wasmllm.runners.native.packed import PackedWeights
from wasmllm.runners.native.plan import Buffer, Node, Plan, Target
from wasmllm.runners.native.weights import Matrix, Table, Vector

SCALE_BYTES = 4 * PAGE
KEPT_RESULT_BYTES = 32 << 20
"""Results up to this size reuse one buffer, which saves a page fault for every 1,024 logits."""


def cache_shape(plan: Plan, bits: int, pages: int) -> tuple[int, ...]:
    """[layer][keys, values][head][page][byte]: a head's consecutive pages read as one stream."""
    [(heads, size)] = {(layer.cached_heads, layer.head_size) for layer in plan.attentions}
    values = -(-size // PAGE) * PAGE * PAGE
    page_bytes = values * bits // 8 + SCALE_BYTES
    return 1 + max(layer.cache for layer in plan.attentions), 2, heads, pages, page_bytes


def _allocate(*shape: int) -> NDArray[np.uint8]:
    """Aligned zeros, which take memory only as they are written."""
    memory = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(shape)


class Batch:
    """The rows of one pass. Negative numbers do not fit its arrays."""

    def __init__(self) -> None:
        self.spans, self.tokens = array("I"), array("I")
        self.token_types, self.pages = array("I"), array("I")
        self.adapters = array("Q")
        self.span_count = self.wanted = 0

    def add(
        self,
        tokens: Sequence[int],
        start: int,
        pages: Sequence[int],
        wanted: range,
        adapter: int = 0,
    ) -> None:
        """`adapter` is the address of an adapter's terms."""
        needed = -(-(start + len(tokens)) // PAGE)
        if len(pages) < needed or wanted.stop > len(tokens):
            raise ValueError("a sequence has too few pages, or too few tokens for its results")
        self.spans.extend((start, len(tokens), wanted.start, len(wanted), len(self.pages)))
        self.tokens.extend(tokens)
        self.pages.extend(pages[:needed])
        self.adapters.append(adapter)
        self.span_count += 1
        self.wanted += len(wanted)

    def structure(self, short_length: int) -> interface.Batch:
        arrays = self.spans, self.tokens, self.token_types, self.pages
        addresses = (values.buffer_info()[0] if values else None for values in arrays)
        adapters = self.adapters.buffer_info()[0]
        return interface.Batch(*addresses, self.span_count, adapters, short_length)


class Executable:
    def __init__(
        self,
        plan: Plan,
        weights: PackedWeights,
        kernels: Kernels,
        *,
        rows: int,
        pages: int,
        cache_bits: int,
    ) -> None:
        self.cache = _allocate(*cache_shape(plan, cache_bits, pages))
        self._plan = plan
        self._weights = weights
        self._kernels = kernels
        self._rows = rows
        self._cache_bits = cache_bits
        self._buffers = _share_memory(plan, rows)
        width = plan.result.size
        self._results = np.empty((KEPT_RESULT_BYTES // (4 * width), width), np.float32)
        self._arrays: list[ctypes.Array[Any]] = []
        self._arguments = [self._link(node) for node in plan.nodes]
        self._operations = (Operation * len(plan.nodes))()
        for index, (node, linked) in enumerate(zip(plan.nodes, self._arguments, strict=True)):
            kind = interface.OPERATION_KINDS.index(node.kind)
            self._operations[index] = Operation(ctypes.addressof(linked), kind, node.only_wanted)

    def run(self, batches: Iterable[Batch], wanted: int) -> NDArray[np.float32]:
        """The batches' wanted rows, which are valid until the next run."""
        results, done, limits = self._results[:wanted], 0, self._plan.table_rows
        if len(results) < wanted:
            results = np.empty((wanted, results.shape[1]), np.float32)
        for batch in batches:
            if len(batch.tokens) > self._rows or done + batch.wanted > wanted:
                raise ValueError("a batch is larger than its buffers")
            for name, indices, limit in (
                ("token", batch.tokens, limits[RowKey.TOKEN]),
                ("token type", batch.token_types, limits.get(RowKey.TOKEN_TYPE, 0)),
                ("page", batch.pages, self.cache.shape[3]),
            ):
                if indices and max(indices) >= limit:
                    raise ValueError(f"{name} {max(indices)} is not below the model's {limit}")
            self._arguments[-1].output.floats = results[done:].ctypes.data
            self._kernels.run(self._operations, batch.structure(self._plan.short_length))
            done += batch.wanted
        return results

    def trace(self, batch: Batch) -> Iterator[tuple[Matrix, NDArray[np.uint8]]]:
        """Run an operation at a time, and show each matrix's input: [row][block][byte]."""
        for index, node in enumerate(self._plan.nodes):
            if matrix := node.arguments.get("matrix"):
                rows = batch.wanted if node.only_wanted else len(batch.tokens)
                blocks = self._buffers[node.arguments["input"]][:rows]
                yield matrix, blocks.reshape(rows, -1, BLOCK_BYTES)
            if index < len(self._plan.nodes) - 1:
                alone = (Operation * 1)(self._operations[index])
                self._kernels.run(alone, batch.structure(self._plan.short_length))

    def _link(self, value: Any) -> Any:
        match value:
            case Node(kind, arguments):
                return kind(**{name: self._link(part) for name, part in arguments.items()})
            case list():
                parts = list(map(self._link, value))
                self._arrays.append((type(parts[0]) * len(parts))(*parts))
                return ctypes.addressof(self._arrays[-1])
            case Table() | Vector():
                return self._weights.addresses(value)[0]
            case Kept():
                return self._weights.panels(value)
            case Matrix() if value.kept:
                panels = self._weights.panels(value)
                return interface.Matrix(rows=value.rows, blocks=value.blocks, kept=panels)
            case Matrix():
                return self._matrix(value, self._weights.addresses(value)[:-1])
            case Buffer():
                return self._buffers[value].ctypes.data
            case Target(width, floats, blocks, remainders, reader):
                balance = (
                    self._weights.addresses(reader)[-1] if reader and not reader.kept else None
                )
                buffers = map(self._link, (floats, blocks, remainders))
                return interface.Output(*buffers, balance, width, reader.bits if reader else 0)
            case Attention(cache=index, head_size=size):
                keys, values = (half.ctypes.data for half in self.cache[index])
                heads, pages, page_bytes = self.cache.shape[2:]
                return interface.Cache(
                    keys, values, pages, page_bytes, heads, size, self._cache_bits
                )
            case np.ndarray():
                return value.ctypes.data
        return value

    def _matrix(self, matrix: Matrix, sections: list[int]) -> interface.Matrix:
        steps, scales, *rest = sections[PLANES:]
        remainder = self._link([self._matrix(matrix, rest)]) if rest else None
        shape = matrix.rows, matrix.blocks, matrix.bits
        return interface.Matrix(sections[0], steps, scales, *shape, remainder=remainder)


def _share_memory(plan: Plan, rows: int) -> dict[Buffer, NDArray[np.uint8]]:
    """A buffer takes over the memory of a like one that is done with, while that is in cache."""
    last_use = {buffer: node for node in plan.nodes for buffer in node.buffers}
    memory: dict[Buffer, NDArray[np.uint8]] = {}
    free: dict[object, list[NDArray[np.uint8]]] = defaultdict(list)
    for node in plan.nodes:
        for buffer in node.buffers:
            if buffer not in memory:
                spare = free[buffer.row_bytes, buffer.writer]
                memory[buffer] = spare.pop() if spare else _allocate(rows, buffer.row_bytes)
        for buffer in node.buffers:
            if last_use[buffer] is node:
                free[buffer.row_bytes, buffer.writer].append(memory[buffer])
    return memory
