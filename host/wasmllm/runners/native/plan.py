"""From a graph to the kernels' operations: first fuse, and then give each result a buffer."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from wasmllm.kernels import interface
from wasmllm.kernels.interface import BLOCK, BLOCK_BYTES, CHOICE_BYTES, GROUP_BYTES, RowKey
from wasmllm.runners.native.checkpoint import Uncovered
from wasmllm.runners.native.graph import Attention, Kind, Value
from wasmllm.runners.native.weights import FineMatrix, Matrix, Vector, Weight, padded

SHORT_LENGTH = 8
"""Too few tokens for their errors to average out in an embedding."""
FINE_SHORT_LENGTH = 16
"""The same, in a model that magnifies errors so much that it has fine matrices."""

_ACCUMULATING = (Kind.LINEAR, Kind.LOOKUP, Kind.NORM, Kind.MIXTURE)


@dataclass(frozen=True, eq=False)
class Buffer:
    row_bytes: int
    writer: Kind | None = None
    """Memory passes only between buffers of one writer, since not all of them write padding."""


@dataclass(frozen=True)
class Target:
    """Where an operation leaves its rows: as floats, quantised for one matrix, or both."""

    width: int
    floats: Buffer | None = None
    blocks: Buffer | None = None
    remainders: Buffer | None = None
    reader: Matrix | None = None


@dataclass(frozen=True)
class Node:
    kind: type[ctypes.Structure]
    arguments: dict[str, Any]
    """A list among them, of nodes or targets, is an array with an entry for each expert."""
    only_wanted: bool

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(part for part in _parts(self) if isinstance(part, Buffer)))


def _parts(whole: object) -> Iterator[object]:
    match whole:
        case Node():
            yield from _parts(list(whole.arguments.values()))
        case Target():
            yield from (whole.floats, whole.blocks, whole.remainders)
        case list():
            for part in whole:
                yield from _parts(part)
        case _:
            yield whole


class Plan:
    """The last of its nodes has no buffer: it writes `result` to wherever a run says."""

    def __init__(self, result: Value) -> None:
        self.result = _fuse(result)
        self.nodes: list[Node] = []
        self.attentions: list[Attention] = []
        self.table_rows: dict[RowKey, int] = {}
        self._floats: dict[Value, Buffer] = {}
        self._inputs: dict[Value, Target] = {}
        self._readers: dict[Value, list[Value]] = defaultdict(list)
        values = _in_order(self.result)
        for value in values:
            for operand in value.operands:
                self._readers[operand].append(value)
        for value in values:
            self._lower(value)
        if self.result in self._floats:
            self._copy(self.result, Target(self.result.size))
        is_fine = any(isinstance(value.settings.get("matrix"), FineMatrix) for value in values)
        self.short_length = FINE_SHORT_LENGTH if is_fine else SHORT_LENGTH

    @property
    def weights(self) -> list[Weight]:
        """In the order of their use."""
        return list(dict.fromkeys(part for part in _parts(self.nodes) if isinstance(part, Weight)))

    def wanted(self, length: int) -> range:
        """The rows of a whole text that have results: all, or the one that is classified."""
        if not self.result.only_wanted:
            return range(length)
        return range(length - 1, length) if self.attentions[0].causal else range(1)

    def _lower(self, value: Value) -> None:
        settings, width, floats = dict(value.settings), padded(value.size), self._floats

        def emit(kind: type[ctypes.Structure], **arguments: Any) -> None:
            self.nodes.append(Node(kind, settings | arguments, value.only_wanted))

        if settings.get("accumulate"):
            floats[value] = self._to_overwrite(value)
        match value.kind, value.operands:
            case Kind.LOOKUP, _:
                key, rows = settings["key"], settings["table"].tensor.shape[0]
                if key is RowKey.ORDINAL:
                    key, rows = RowKey.POSITION, rows - 1
                self.table_rows[key] = rows
                emit(interface.Gather, output=self._buffer(value), width=width)
            case Kind.WANTED, [source]:
                settings = {"table": floats[source], "key": RowKey.BATCH_INDEX, "scale": 1}
                emit(interface.Gather, output=self._buffer(value), width=width)
            case Kind.AVERAGE, [source]:
                output = self._buffer(value)
                emit(interface.Average, input=floats[source], output=output, width=width)
            case Kind.ANGLES, _:
                emit(interface.Angles, output=self._buffer(value))
            case Kind.NORM, [*_, source]:
                spare = floats[source] if self._readers[source][-1] is value else None
                target = self._target(value, spare)
                emit(interface.Normalize, input=floats[source], output=target, size=value.size)
            case Kind.LINEAR, [*_, source]:
                if value not in self._inputs:
                    self._copy(source, self._input(value))
                del settings["refined"]
                blocks, remainders = self._inputs[value].blocks, self._inputs[value].remainders
                settings |= {"input": blocks, "remainders": remainders}
                emit(interface.Multiply, output=self._target(value))
            case Kind.ATTENTION, [source, *rotation]:
                self.attentions.append(attention := settings["cache"])
                shared = {"projections": self._to_overwrite(value), "width": padded(source.size)}
                shared |= {"query_heads": attention.query_heads, "cache": attention}
                scale, biases = settings.pop("scale"), settings.pop("biases")
                if rotation:
                    settings |= {"angles": floats[rotation[0]], "rotated": rotation[0].size}
                self.nodes.append(Node(interface.Remember, settings | shared, only_wanted=False))
                settings = shared | {"causal": attention.causal, "window": attention.window}
                if biases is not None:
                    settings |= {"biases": biases, "reach": biases.shape[1] // 2}
                emit(interface.Attend, output=self._buffer(value), output_width=width, scale=scale)
            case Kind.MIXTURE, [*_, source]:
                self._lower_mixture(value, floats[source])
            case _:
                raise Uncovered(f"the kernels have no `{value.kind.name.lower()}` of its own")

    def _lower_mixture(self, value: Value, source: Buffer) -> None:
        """Between the choosing and the summing, a row has a row for each of its experts."""
        settings, width = value.settings, padded(value.size)
        chosen, ups, downs = settings["chosen"], settings["ups"], settings["downs"]
        choices = Buffer(chosen * CHOICE_BYTES, Kind.MIXTURE)
        groups = Buffer((chosen + 1) * GROUP_BYTES, Kind.MIXTURE)
        inputs, inner = (Buffer(chosen * each[0].blocks * BLOCK_BYTES) for each in (ups, downs))
        answers = Target(width, Buffer(chosen * 4 * width, Kind.MIXTURE))

        def node(kind: type[ctypes.Structure], **arguments: Any) -> Node:
            return Node(kind, arguments, value.only_wanted)

        def into(blocks: Buffer, reader: Matrix) -> Target:
            return Target(reader.blocks * BLOCK, None, blocks, None, reader)

        gate = {"activation": settings["activation"], "gated": True}
        first = [
            node(interface.Multiply, input=inputs, matrix=up, output=into(inner, down), **gate)
            for up, down in zip(ups, downs, strict=True)
        ]
        second = [node(interface.Multiply, input=inner, matrix=m, output=answers) for m in downs]
        shared = {"choices": choices, "chosen": chosen}
        routing = {key: settings[key] for key in ("router", "format", "among_chosen")} | shared
        summing = {"output": self._target(value), "accumulate": "accumulate" in settings} | shared
        self.nodes += [
            node(
                interface.Route,
                input=source,
                groups=groups,
                width=width,
                experts=len(ups),
                **routing,
            ),
            node(
                interface.Dispatch, input=source, outputs=[into(inputs, m) for m in ups], **shared
            ),
            node(interface.Consult, groups=groups, experts=first, **shared),
            node(interface.Consult, groups=groups, experts=second, **shared),
            node(interface.Combine, input=answers.floats, width=width, **summing),
        ]

    def _target(self, value: Value, spare: Buffer | None = None) -> Target:
        """The first matrix to read a value has it quantised in passing. Others need its floats."""
        readers = self._readers[value]
        layers = (reader for reader in readers if reader.kind is Kind.LINEAR)
        first = next((layer for layer in layers if layer.operands[-1] is value), None)
        target = self._input(first) if first else Target(padded(value.size))
        if value in self._floats or len(readers) > bool(first):
            return replace(target, floats=self._buffer(value, spare))
        return target if first else Target(value.size)

    def _input(self, layer: Value) -> Target:
        """Each matrix has its own, since blocks are balanced against its columns."""
        matrix = layer.settings["matrix"]
        blocks = Buffer(matrix.blocks * BLOCK_BYTES)
        remainders = replace(blocks) if layer.settings["refined"] else None
        self._inputs[layer] = Target(matrix.blocks * BLOCK, None, blocks, remainders, matrix)
        return self._inputs[layer]

    def _buffer(self, value: Value, spare: Buffer | None = None) -> Buffer:
        return self._floats.setdefault(value, spare or Buffer(4 * padded(value.size), value.kind))

    def _to_overwrite(self, reader: Value) -> Buffer:
        """The floats of its first operand, or a copy if they are still to be read."""
        source = reader.operands[0]
        if self._readers[source][-1] is reader:
            return self._floats[source]
        copy = replace(self._floats[source])
        self._copy(source, Target(padded(source.size), copy))
        return copy

    def _copy(self, source: Value, target: Target) -> None:
        arguments = {"input": self._floats[source], "output": target, "size": source.size}
        self.nodes.append(Node(interface.Normalize, arguments, source.only_wanted))


def _in_order(result: Value) -> list[Value]:
    """Each value after its operands. A model is too deep for recursion."""
    done: dict[Value, None] = {}
    path = [result]
    while path:
        if operand := next((value for value in path[-1].operands if value not in done), None):
            path.append(operand)
        else:
            done[path.pop()] = None
    return list(done)


def _fuse(result: Value) -> Value:
    fused: dict[Value, Value] = {}
    for value in _in_order(result):
        fused[value] = _absorb(
            replace(value, operands=tuple(map(fused.__getitem__, value.operands)))
        )
    return fused[result]


def _absorb(value: Value) -> Value:
    """A multiplication can go on to activate, gate and accumulate, in that order."""
    match value.kind, value.operands:
        case Kind.ACTIVATE, [Value(Kind.LINEAR) as layer] if _before(layer, "activation"):
            return replace(layer, settings={**layer.settings, **value.settings})
        case Kind.PRODUCT, [Value(Kind.LINEAR) as gate, Value(Kind.LINEAR) as up] if (
            _before(gate, "gated") and _before(up, "activation") and _form(gate) == _form(up)
        ):
            matrix, bias = gate.settings["matrix"], gate.settings["bias"]
            matrix = replace(matrix, parts=matrix.parts + up.settings["matrix"].parts, gated=True)
            bias = bias and Vector(bias.parts + up.settings["bias"].parts, gated=True)
            return replace(gate, settings=dict(gate.settings, matrix=matrix, bias=bias, gated=True))
        case Kind.ADD, [onto, term] if term.kind in _ACCUMULATING and _before(term, "accumulate"):
            settings = dict(term.settings, accumulate=True)
            return replace(term, operands=(onto, *term.operands), settings=settings)
    return value


def _before(value: Value, stage: str) -> bool:
    stages = ("activation", "gated", "accumulate")
    return value.settings.keys().isdisjoint(stages[stages.index(stage) :])


def _form(layer: Value) -> object:
    """What the halves of a gate must share. Each is one tensor, or it equals no other."""
    matrix, bias, refined = (layer.settings[key] for key in ("matrix", "bias", "refined"))
    return (layer.operands, matrix.bits, not bias, refined) if len(matrix.parts) == 1 else object()
