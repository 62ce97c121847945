"""The words in which an architecture is described: values, each made from others.

A value has `size` floats for each row of a batch, and any number of readers. It holds no memory
and reads no weights: plan.py turns values into the kernels' operations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wasmllm.kernels.interface import MAX_HEAD_SIZE, Activation, Norm, NumberFormat, RowKey
from wasmllm.runners.native.checkpoint import Uncovered
from wasmllm.runners.native.weights import Matrix, Table, Vector
from wasmllm.store.weights import StoredTensor

Kind = Enum("Kind", "LOOKUP WANTED NORM LINEAR ACTIVATE PRODUCT ADD ANGLES ATTENTION")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    kind: Kind
    operands: tuple["Value", ...]
    size: int
    settings: Mapping[str, Any]
    only_wanted: bool
    """Whether it has only the rows whose results are wanted."""


@dataclass(frozen=True)
class Attention:
    """One layer's heads, and the index of the cache that holds its keys and values."""

    query_heads: int
    cached_heads: int
    head_size: int
    cache: int
    causal: bool
    window: int = 0

    def __post_init__(self) -> None:
        size = self.head_size
        if self.query_heads % self.cached_heads or size % 2 or size > MAX_HEAD_SIZE:
            raise Uncovered(
                f"the native runner does not know {self.query_heads} query heads on "
                f"{self.cached_heads} key heads of size {size}"
            )


def lookup(table: StoredTensor, key: RowKey) -> Value:
    settings = {"table": Table(table), "format": NumberFormat[table.dtype], "key": key}
    return Value(Kind.LOOKUP, (), table.shape[1], settings, False)


def wanted(source: Value) -> Value:
    return Value(Kind.WANTED, (source,), source.size, {}, True)


def rms_norm(source: Value, weight: StoredTensor, epsilon: float) -> Value:
    return _each_float(Kind.NORM, source, norm=Norm.RMS, weight=_vector(weight), epsilon=epsilon)


def layer_norm(source: Value, weight: StoredTensor, bias: StoredTensor, epsilon: float) -> Value:
    vectors = {"weight": _vector(weight), "bias": _vector(bias)}
    return _each_float(Kind.NORM, source, norm=Norm.LAYER, epsilon=epsilon, **vectors)


def activate(source: Value, activation: Activation) -> Value:
    return _each_float(Kind.ACTIVATE, source, activation=activation)


def product(first: Value, second: Value) -> Value:
    return _each_float(Kind.PRODUCT, first, second)


def add(first: Value, second: Value) -> Value:
    return _each_float(Kind.ADD, first, second)


def linear(
    source: Value,
    weights: Sequence[StoredTensor],
    biases: Sequence[StoredTensor],
    bits: int,
    *,
    refined: bool = False,
) -> Value:
    """Layers side by side. If refined, a short sequence's input has twice the bits and cost."""
    norm = source.settings["weight"].parts[0] if source.kind is Kind.NORM else None
    matrix = Matrix(tuple(weights), False, bits, norm)
    settings = {"matrix": matrix, "bias": _vector(*biases), "refined": refined}
    size = sum(weight.shape[0] for weight in weights)
    return Value(Kind.LINEAR, (source,), size, settings, source.only_wanted)


def angles(frequencies: NDArray[np.float32], scale: float) -> Value:
    settings = {"frequencies": frequencies, "count": len(frequencies), "scale": scale}
    return Value(Kind.ANGLES, (), 2 * len(frequencies), settings, False)


def attend(
    projections: Value,
    attention: Attention,
    rotation: Value | None = None,
    norms: Sequence[StoredTensor] = (),
    epsilon: float = 0,
    *,
    only_wanted: bool = False,
) -> Value:
    """Over [queries, keys, values]. `norms` are of an RMS norm on each query and each key head."""
    vectors = dict(zip(("query_norm", "key_norm"), map(_vector, norms), strict=False))
    operands = (projections, rotation) if rotation else (projections,)
    size = attention.query_heads * attention.head_size
    settings = {"cache": attention, "epsilon": epsilon, **vectors}
    return Value(Kind.ATTENTION, operands, size, settings, only_wanted)


def _each_float(kind: Kind, *operands: Value, **settings: Any) -> Value:
    [(size, only_wanted)] = {(operand.size, operand.only_wanted) for operand in operands}
    return Value(kind, operands, size, settings, only_wanted)


def _vector(*tensors: StoredTensor) -> Vector | None:
    return Vector(tensors, gated=False) if tensors else None
