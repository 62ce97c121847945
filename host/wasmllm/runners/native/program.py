"""A graph with memory: its buffers, its KV cache, and the operations that the kernels run."""

import contextlib
import ctypes
import math
import mmap
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels import interface
from wasmllm.kernels.interface import BLOCK, BLOCK_BYTES, PAGE, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native.graph import Blocks, CacheLayer, Floats, Graph, Output
from wasmllm.runners.native.packed import PackedWeights
from wasmllm.runners.native.weights import Matrix, Table, Vector


def cache_shape(graph: Graph, bits: int, pages: int) -> tuple[int, ...]:
    """[layer][keys, values][head][page][byte]: a head's consecutive pages read as one stream."""
    values = -(-graph.heads.size // PAGE) * PAGE * PAGE
    page_bytes = values + 4 * PAGE if bits == 8 else 2 * values
    return graph.cache_layers, 2, graph.heads.cached, pages, page_bytes


def _allocate(*shape: int) -> NDArray[np.uint8]:
    """Aligned zeros, which take memory only as they are written."""
    memory = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(shape)


def _indices() -> "array[int]":
    return array("I")


@dataclass
class Batch:
    """The rows of one pass through a program. Negative numbers do not fit its arrays."""

    spans: "array[int]" = field(default_factory=_indices)
    tokens: "array[int]" = field(default_factory=_indices)
    token_types: "array[int]" = field(default_factory=_indices)
    pages: "array[int]" = field(default_factory=_indices)
    span_count: int = 0
    wanted: int = 0

    def add(self, tokens: Sequence[int], start: int, pages: Sequence[int], wanted: range) -> None:
        needed = -(-(start + len(tokens)) // PAGE)
        if len(pages) < needed or wanted.stop > len(tokens):
            raise ValueError("a sequence has too few pages, or too few tokens for its results")
        self.spans.extend((start, len(tokens), wanted.start, len(wanted), len(self.pages)))
        self.tokens.extend(tokens)
        self.pages.extend(pages[:needed])
        self.span_count += 1
        self.wanted += len(wanted)

    def structure(self) -> interface.Batch:
        arrays = self.spans, self.tokens, self.token_types, self.pages
        addresses = (values.buffer_info()[0] if values else None for values in arrays)
        return interface.Batch(*addresses, self.span_count)


class Program:
    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        kernels: Kernels,
        *,
        rows: int,
        pages: int,
        cache_bits: int,
    ) -> None:
        self.cache = _allocate(*cache_shape(graph, cache_bits, pages))
        self._graph = graph
        self._weights = weights
        self._kernels = kernels
        self._rows = rows
        self._pages = pages
        self._cache_bits = cache_bits
        self._buffers: dict[Floats | Blocks, NDArray[np.uint8]] = {}
        self._arguments = [
            node.kind(**{name: self._link(value) for name, value in node.arguments.items()})
            for node in graph.nodes
        ]
        self._operations = (interface.Operation * len(graph.nodes))(
            *(
                interface.Operation(
                    ctypes.addressof(linked),
                    interface.OPERATION_KINDS.index(node.kind),
                    node.only_wanted,
                )
                for node, linked in zip(graph.nodes, self._arguments, strict=True)
            )
        )

    def run(self, batch: Batch, results: NDArray[np.float32]) -> None:
        """Write the wanted rows to the start of `results`."""
        limits = self._graph.table_rows
        if len(batch.tokens) > self._rows or batch.wanted > len(results):
            raise ValueError("a batch is larger than its buffers")
        for name, indices, limit in (
            ("token", batch.tokens, limits[RowKey.TOKEN]),
            ("token type", batch.token_types, limits.get(RowKey.TOKEN_TYPE, 0)),
            ("page", batch.pages, self._pages),
        ):
            if indices and max(indices) >= limit:
                raise ValueError(f"{name} {max(indices)} is not below the model's {limit}")
        self._arguments[-1].output.floats = results.ctypes.data
        self._kernels.run(self._operations, batch.structure())

    def trace(self, batch: Batch) -> Iterator[tuple[Matrix, NDArray[np.uint8]]]:
        """Run an operation at a time, and show each matrix's input: [row][block][byte]."""
        for index, node in enumerate(self._graph.nodes):
            if matrix := node.arguments.get("matrix"):
                rows = batch.wanted if node.only_wanted else len(batch.tokens)
                blocks = self._buffers[node.arguments["input"]][:rows]
                yield matrix, blocks.reshape(rows, -1, BLOCK_BYTES)
            if index < len(self._graph.nodes) - 1:
                alone = (interface.Operation * 1)(self._operations[index])
                self._kernels.run(alone, batch.structure())

    def _link(self, value: Any) -> Any:
        match value:
            case Table() | Vector():
                return self._weights.addresses(value)[0]
            case Matrix():
                values, *_, steps, scales, _ = self._weights.addresses(value)
                return interface.Matrix(values, steps, scales, value.rows, value.blocks, value.bits)
            case Floats() if value is self._graph.output:
                return None
            case Floats():
                return self._buffer(value, 4 * value.width)
            case Blocks():
                return self._buffer(value, value.width // BLOCK * BLOCK_BYTES)
            case Output(floats, Blocks() as blocks, _, Matrix() as reader):
                buffers = map(self._link, (floats, blocks, blocks.remainders))
                balance = self._weights.addresses(reader)[-1]
                return interface.Output(*buffers, balance, blocks.width, reader.bits)
            case Output(Floats() as floats):
                return interface.Output(floats=self._link(floats), width=floats.width)
            case CacheLayer(index):
                keys, values = (half.ctypes.data for half in self.cache[index])
                heads, pages, page_bytes = self.cache.shape[2:]
                size = self._graph.heads.size
                return interface.Cache(
                    keys, values, pages, page_bytes, heads, size, self._cache_bits
                )
            case np.ndarray():
                return value.ctypes.data
        return value

    def _buffer(self, buffer: Floats | Blocks, row_bytes: int) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = _allocate(self._rows, row_bytes)
        return self._buffers[buffer].ctypes.data
