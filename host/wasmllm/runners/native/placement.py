"""Which of a plan's operations each of an adapter's layers belongs to, and which rows of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels import interface
from wasmllm.kernels.interface import BLOCK, RowKey
from wasmllm.runners.native.plan import Node, Plan
from wasmllm.runners.native.weights import Matrix
from wasmllm.store.adapter import Adapter, LowRank, layer_name
from wasmllm.store.directory import ModelDirectory
from wasmllm.store.weights import StoredTensor

_UNREAD = ("vision_tower.", "multi_modal_projector.")
"""The native runner reads only the text of a model that also takes images."""

_Source = tuple[str, int, int]
"""A layer's name, the index of an expert within it, and a first row."""


@dataclass(frozen=True)
class Part:
    """Outputs of an adapted layer from `first` on, and where they are among an operation's."""

    layer: LowRank
    index: int
    first: int
    rows: NDArray[np.intp]


@dataclass(frozen=True)
class Place:
    """All that an adapter adds to one operation, or to one of its experts."""

    operation: int
    expert: int | None
    node: Node
    parts: list[Part]


class Placement:
    def __init__(self, directory: ModelDirectory, plan: Plan) -> None:
        self._plan = plan
        self._tensors = directory.tensors

    def __call__(self, adapter: Adapter) -> list[Place]:
        """Raises `ModelError` if a layer has no place."""
        places, unplaced = [], {name for name in adapter.layers if not name.startswith(_UNREAD)}
        for operation, expert, node, sources in self._sites(adapter):
            parts = []
            for part, (name, index, first) in enumerate(sources):
                if layer := adapter.layers.get(name):
                    parts.append(Part(layer, index, first, _rows(node, part, layer)))
                    unplaced.discard(name)
            if parts:
                places.append(Place(operation, expert, node, parts))
        if unplaced:
            raise adapter.misfit(min(unplaced), "which the native runner does not read")
        return places

    def _sites(self, adapter: Adapter) -> Iterator[tuple[int, int | None, Node, list[_Source]]]:
        names = {tensor: name for name, tensor in self._tensors.items()}
        has_experts = any(".experts." in name for name in adapter.layers)
        embeddings, experts = None, ""

        def source(part: StoredTensor) -> _Source:
            if part in names:
                return layer_name(names[part]), 0, 0
            whole = next(tensor for tensor in names if tensor.holds(part))
            row_bytes = whole.rows(1, 1).offset - whole.offset
            return layer_name(names[whole]), 0, (part.offset - whole.offset) // row_bytes

        for operation, node in enumerate(self._plan.nodes):
            arguments = node.arguments
            if node.kind is interface.Gather and arguments["key"] is RowKey.TOKEN:
                embeddings = arguments["table"].tensor
                yield operation, None, node, [source(embeddings)]
            elif node.kind is interface.Multiply:
                parts = arguments["matrix"].parts
                tied = parts == (embeddings,)
                yield operation, None, node, [("lm_head", 0, 0)] if tied else [*map(source, parts)]
            elif node.kind is interface.Route:
                router = source(arguments["router"].tensor)
                experts = f"{router[0].removesuffix('router')}experts"
                yield operation, None, node, [router]
            elif node.kind is interface.Consult and has_experts:
                for number, expert in enumerate(arguments["experts"]):
                    halves = ("gate", "up") if expert.arguments["matrix"].gated else ("down",)
                    sources = [adapter.of_expert(experts, number, half) for half in halves]
                    yield operation, number, expert, sources


def _rows(node: Node, part: int, layer: LowRank) -> NDArray[np.intp]:
    """Where the outputs of one part are, as `Stack` lays them out."""
    matrix: Matrix | None = node.arguments.get("matrix")
    if matrix is None:
        return np.arange(layer.shape[0])
    rows = np.arange(matrix.parts[part].shape[0])
    if matrix.gated:
        return rows + (rows // BLOCK + part) * BLOCK
    return rows + sum(earlier.shape[0] for earlier in matrix.parts[:part])
