"""The words in which an architecture is described: buffers, and operations between them.

A graph holds no memory and reads no weights. program.py gives its parts their addresses.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels import interface
from wasmllm.kernels.interface import Activation, Norm, NumberFormat, RowKey
from wasmllm.runners.native.checkpoint import Uncovered
from wasmllm.runners.native.weights import Matrix, Table, Vector, Weight, padded
from wasmllm.store.weights import StoredTensor


@dataclass(frozen=True)
class Heads:
    queries: int
    cached: int
    size: int

    def __post_init__(self) -> None:
        if self.queries % self.cached or self.size % 2 or self.size > interface.MAX_HEAD_SIZE:
            raise Uncovered(
                f"the native runner does not know {self.queries} query heads on {self.cached} "
                f"key heads of size {self.size}"
            )


@dataclass(frozen=True, eq=False)
class Floats:
    """`size` floats for each row of a batch, `width` apart."""

    size: int
    width: int


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each row of a batch, quantised to be multiplied by a matrix."""

    width: int
    remainders: "Blocks | None" = None


@dataclass
class Output:
    floats: Floats | None
    blocks: Blocks | None
    norm: StoredTensor | None = None
    """The weight of the norm that writes it, if one does."""
    reader: Matrix | None = None
    """Blocks are quantised for the one matrix that they go on to multiply."""


@dataclass(frozen=True)
class CacheLayer:
    index: int


@dataclass(frozen=True)
class Node:
    kind: type[ctypes.Structure]
    arguments: dict[str, Any]
    only_wanted: bool


class Graph:
    output: Floats
    """What the last operation writes."""

    def __init__(self, heads: Heads, bits: int) -> None:
        self.bits = bits
        """Of the matrices that are added from now on."""
        self.heads = heads
        self.nodes: list[Node] = []
        self.table_rows: dict[RowKey, int] = {}
        self.cache_layers = 0
        self._unread: dict[Blocks, Output] = {}
        self.selects = False
        """Whether the output has only the wanted rows."""

    @property
    def weights(self) -> list[Weight]:
        """In the order of their use."""
        values = (value for node in self.nodes for value in node.arguments.values())
        return list(dict.fromkeys(value for value in values if isinstance(value, Weight)))

    def floats(self, size: int) -> Floats:
        return Floats(size, padded(size))

    def blocks(self, size: int, *, refined: bool = False) -> Blocks:
        """If refined, rows of short sequences get twice the bits, at twice the cost."""
        return Blocks(padded(size), Blocks(padded(size)) if refined else None)

    def result(self, size: int) -> Floats:
        self.output = Floats(size, size)
        return self.output

    def embed(self, table: StoredTensor, key: RowKey, target: Floats) -> None:
        """The first table sets `target`, and the others add to it."""
        self._add(
            interface.Gather,
            table=Table(table),
            output=target,
            width=target.width,
            format=NumberFormat[table.dtype],
            key=key,
            accumulate=bool(self.table_rows),
        )
        self.table_rows[key] = table.shape[0]

    def keep_wanted(self, source: Floats) -> Floats:
        """From here on, work only on the rows whose results are wanted."""
        self.selects = True
        kept = self.floats(source.size)
        self._add(
            interface.Gather, table=source, output=kept, width=kept.width, key=RowKey.BATCH_INDEX
        )
        return kept

    def copy(self, source: Floats, target: Floats | Blocks) -> None:
        self._normalize(source, self._output(target))

    def rms_norm(self, source: Floats, weight: StoredTensor, epsilon: float, to: Blocks) -> None:
        output = self._output(to, norm=weight)
        self._normalize(source, output, norm=Norm.RMS, weight=_vector(weight), epsilon=epsilon)

    def layer_norm(
        self, source: Floats, weight: StoredTensor, bias: StoredTensor, epsilon: float, to: Blocks
    ) -> None:
        """Also replaces `source`."""
        vectors = {"weight": _vector(weight), "bias": _vector(bias)}
        output = self._output(to, source, weight)
        self._normalize(source, output, norm=Norm.LAYER, epsilon=epsilon, **vectors)

    def multiply(
        self,
        source: Blocks,
        weights: Sequence[StoredTensor],
        biases: Sequence[StoredTensor],
        target: Floats | Blocks,
        activation: Activation = Activation.IDENTITY,
        *,
        gated: bool = False,
    ) -> None:
        """Several layers give their results side by side; if gated, the first times the second."""
        written = self._unread.pop(source)
        written.reader = Matrix(tuple(weights), gated, self.bits, written.norm)
        self._add(
            interface.Multiply,
            input=source,
            remainders=source.remainders,
            matrix=written.reader,
            bias=Vector(tuple(biases), gated) if biases else None,
            output=self._output(target),
            activation=activation,
            gated=gated,
        )

    def multiply_add(
        self,
        source: Blocks,
        weights: Sequence[StoredTensor],
        biases: Sequence[StoredTensor],
        target: Floats,
    ) -> None:
        self.multiply(source, weights, biases, target)
        self.nodes[-1].arguments["accumulate"] = True

    def angles(self, frequencies: NDArray[np.float32], scale: float) -> Floats:
        count = len(frequencies)
        angles = Floats(2 * count, 2 * count)
        self._add(
            interface.Angles, frequencies=frequencies, output=angles, count=count, scale=scale
        )
        return angles

    def remember(
        self,
        projections: Floats,
        layer: int,
        angles: Floats | None = None,
        norms: Sequence[StoredTensor] = (),
        epsilon: float = 0,
    ) -> None:
        """`norms`, if any, are the weights of an RMS norm on each query head and each key head."""
        self.cache_layers = max(self.cache_layers, layer + 1)
        self._add(
            interface.Remember,
            projections=projections,
            angles=angles,
            cache=CacheLayer(layer),
            width=projections.width,
            query_heads=self.heads.queries,
            epsilon=epsilon,
            **dict(zip(("query_norm", "key_norm"), map(_vector, norms), strict=False)),
        )

    def attend(
        self,
        projections: Floats,
        layer: int,
        scratch: Floats,
        target: Blocks,
        *,
        causal: bool,
        window: int = 0,
    ) -> None:
        self._add(
            interface.Attend,
            projections=projections,
            output=scratch,
            cache=CacheLayer(layer),
            width=projections.width,
            output_width=scratch.width,
            query_heads=self.heads.queries,
            causal=causal,
            window=window,
        )
        self.copy(scratch, target)

    def _output(
        self,
        target: Floats | Blocks,
        also: Floats | None = None,
        norm: StoredTensor | None = None,
    ) -> Output:
        if isinstance(target, Floats):
            return Output(target, None)
        self._unread[target] = Output(also, target, norm)
        return self._unread[target]

    def _normalize(self, source: Floats, output: Output, **arguments: Any) -> None:
        self._add(interface.Normalize, input=source, output=output, size=source.size, **arguments)

    def _add(self, kind: type[ctypes.Structure], **arguments: Any) -> None:
        self.nodes.append(Node(kind, arguments, self.selects))


def _vector(tensor: StoredTensor) -> Vector:
    return Vector((tensor,), gated=False)
