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

from wasmllm.kernels.interface import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    Activation,
    Norm,
    RowKey,
)
from wasmllm.runners.native.checkpoint import Uncovered
from wasmllm.runners.native.kept import Kept, can_keep
from wasmllm.runners.native.weights import FineMatrix, Matrix, Table, Vector
from wasmllm.store.weights import StoredTensor

Kind = Enum(
    "Kind", "LOOKUP WANTED AVERAGE NORM LINEAR ACTIVATE PRODUCT ADD ANGLES ATTENTION MIXTURE"
)
Floats = NDArray[np.float32]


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
    """A query sees the keys that are fewer positions away than this; 0 for all."""

    def __post_init__(self) -> None:
        size = self.head_size
        if self.query_heads % self.cached_heads or size % 2 or size > MAX_HEAD_SIZE:
            raise Uncovered(
                f"the native runner does not know {self.query_heads} query heads on "
                f"{self.cached_heads} key heads of size {size}"
            )


@dataclass(frozen=True)
class Expert:
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor


def vector(tensor: StoredTensor, *, factor: float = 1) -> Vector:
    return Vector((tensor,), gated=False, factor=factor)


def lookup(table: StoredTensor, key: RowKey, *, scale: float = 1, padding_token: int = 0) -> Value:
    stored = Kept(table) if can_keep(table) else Table(table)
    settings = {"table": stored, "format": stored.format, "key": key, "scale": scale}
    settings["padding_token"] = padding_token
    return Value(Kind.LOOKUP, (), table.shape[1], settings, False)


def wanted(source: Value) -> Value:
    return Value(Kind.WANTED, (source,), source.size, {}, True)


def average(source: Value) -> Value:
    """For each wanted row, the mean of its whole text."""
    return Value(Kind.AVERAGE, (source,), source.size, {}, True)


def rms_norm(source: Value, weight: Vector, epsilon: float) -> Value:
    return _each_float(Kind.NORM, source, norm=Norm.RMS, weight=weight, epsilon=epsilon)


def layer_norm(
    source: Value, weight: StoredTensor, bias: StoredTensor | None, epsilon: float
) -> Value:
    vectors = {"weight": vector(weight), "bias": bias and vector(bias)}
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
    fine: bool = False,
) -> Value:
    """Layers side by side.

    If refined, a short sequence's input has twice the bits and cost. If also fine, so have the
    weights, unless they were to have only 4.
    """
    form = FineMatrix if fine and bits == 8 else Matrix
    matrix = form(tuple(weights), False, bits, _norm_weight(source))
    bias = Vector(tuple(biases), gated=False) if biases else None
    settings = {"matrix": matrix, "bias": bias, "refined": refined}
    size = sum(weight.shape[0] for weight in weights)
    return Value(Kind.LINEAR, (source,), size, settings, source.only_wanted)


def mixture(
    source: Value,
    router: StoredTensor,
    experts: Sequence[Expert],
    chosen: int,
    activation: Activation,
    bits: int,
    *,
    among_chosen: bool = True,
) -> Value:
    """The router's best few experts, by a softmax over all of them or only `among_chosen`."""
    if not chosen <= len(experts) <= MAX_EXPERTS:
        raise Uncovered(
            f"the native runner does not know `num_experts_per_tok` = {chosen} of {len(experts)}"
        )
    norm = _norm_weight(source)
    settings = {
        "router": Table(router),
        "format": Table(router).format,
        "chosen": chosen,
        "among_chosen": among_chosen,
        "activation": activation,
        "ups": [Matrix((expert.gate, expert.up), True, bits, norm) for expert in experts],
        "downs": [Matrix((expert.down,), False, bits) for expert in experts],
    }
    return Value(Kind.MIXTURE, (source,), source.size, settings, source.only_wanted)


def angles(frequencies: Floats, scale: float) -> Value:
    settings = {"frequencies": frequencies, "count": len(frequencies), "scale": scale}
    return Value(Kind.ANGLES, (), 2 * len(frequencies), settings, False)


def attend(
    projections: Value,
    attention: Attention,
    rotation: Value | None = None,
    norms: Sequence[Vector] = (),
    epsilon: float = 0,
    *,
    scale: float | None = None,
    biases: Floats | None = None,
    only_wanted: bool = False,
) -> Value:
    """Over [queries, keys, values]. `norms` are of an RMS norm on each query and each key head.

    `biases` has a row for each head, whose middle is added to a query's score for its own key.
    It must reach a page beyond the longest text.
    """
    if rotation and rotation.size > attention.head_size:
        raise Uncovered(f"heads of size {attention.head_size} have no {rotation.size} to rotate")
    vectors = dict(zip(("query_norm", "key_norm"), norms, strict=False))
    operands = (projections, rotation) if rotation else (projections,)
    size = attention.query_heads * attention.head_size
    settings = {"cache": attention, "epsilon": epsilon, "biases": biases, **vectors}
    settings["scale"] = scale or attention.head_size**-0.5
    return Value(Kind.ATTENTION, operands, size, settings, only_wanted)


def _each_float(kind: Kind, *operands: Value, **settings: Any) -> Value:
    [(size, only_wanted)] = {(operand.size, operand.only_wanted) for operand in operands}
    return Value(kind, operands, size, settings, only_wanted)


def _norm_weight(source: Value) -> Vector | None:
    return source.settings["weight"] if source.kind is Kind.NORM else None
