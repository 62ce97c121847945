"""The types that a component defines, read into the form that those of wit/ have."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from wasmllm.sandbox import types
from wasmllm.sandbox.binary import Reader, Unsupported
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.types import HandleType, Signature, Type

CORE, FUNC, VALUE, TYPE, COMPONENT, INSTANCE = range(6)
CORE_MODULE, CORE_INSTANCE = 0x111, 0x112
"""A core sort is its code, plus 0x100."""

MAX_WORK = 2_000_000

_PRIMITIVES = dict(
    zip(
        range(0x7F, 0x72, -1),
        "bool s8 u8 s16 u16 s32 u32 s64 u64 f32 f64 char string".split(),  # noqa: SIM905
        strict=True,
    )
)


@dataclass(frozen=True)
class Imported:
    """A function that the host is to answer."""

    interface: str
    name: str
    signature: Signature


@dataclass(frozen=True)
class _InstanceType:
    """Read again for each import, since it is the import that gives its resources their names."""

    declarations: memoryview
    outer: "Scope"


class Work:
    """Types can refer to types, so a small file could otherwise keep the host busy for ever."""

    def __init__(self) -> None:
        self.done = 0
        self.sizes: dict[int, tuple[object, int]] = {}
        """By identity: each type, and its size once its references are written out."""

    def add(self, amount: int) -> None:
        self.done += amount
        if self.done > MAX_WORK:
            raise Unsupported(f"its definitions come to over {MAX_WORK:,} parts")


class Scope:
    """The index spaces of a component, or of an instance's type."""

    def __init__(self, offer: Offer, work: Work, outer: "Scope | None" = None) -> None:
        self.spaces: defaultdict[int, list[Any]] = defaultdict(list)
        self.offer, self.work, self.outer = offer, work, outer

    def item(self, sort: int, reader: Reader) -> Any:
        return self.spaces[sort][reader.number()]

    def outer_item(self, sort: int, reader: Reader) -> Any:
        scope = self
        for _ in range(reader.number()):
            assert scope.outer is not None
            scope = scope.outer
        return scope.item(sort, reader)

    def define_type(self, reader: Reader) -> None:
        before = self.work.done
        kind = self._definition(reader)
        if not isinstance(kind, _InstanceType | str):
            if (size := self.work.done - before + 1) > types.MAX_PARTS:
                raise Unsupported(f"it has a type of over {types.MAX_PARTS:,} parts")
            self.work.sizes[id(kind)] = kind, size
        self.spaces[TYPE].append(kind)

    def declare(self, reader: Reader, interface: str, name: str) -> tuple[int, Any]:
        """The sort of an import, and what the host puts in its place."""
        sort = read_sort(reader)
        if sort == TYPE:
            is_fresh = reader.byte()
            return sort, self.offer.resource(interface, name) if is_fresh else self.item(
                TYPE, reader
            )
        if sort == FUNC:
            return sort, Imported(interface, name, self.item(TYPE, reader))
        if sort == INSTANCE and not interface:
            kind = self.item(TYPE, reader)
            return sort, kind.outer._instance(Reader(kind.declarations), name)
        raise Unsupported("it imports a module, a component or a nested instance")

    def result(self, reader: Reader) -> Type | None:
        if not reader.byte():
            return self._value(reader)
        reader.byte()
        return None

    def _instance(self, reader: Reader, interface: str) -> dict[str, Any]:
        scope, exports = Scope(self.offer, self.work, self), {}
        for _ in range(reader.number()):
            self.work.add(1)
            match reader.byte():
                case 1:
                    scope.define_type(reader)
                case 2 if (sort := read_sort(reader)) == TYPE and reader.byte() == 2:
                    scope.spaces[sort].append(scope.outer_item(sort, reader))
                case 4:
                    name = read_name(reader)
                    sort, exports[name] = scope.declare(reader, interface, name)
                    scope.spaces[sort].append(exports[name])
                case _:
                    raise Unsupported("it imports an instance that holds modules or instances")
        return exports

    def _value(self, reader: Reader) -> Type:
        """A byte that is negative as a signed number is a primitive, and any other an index."""
        is_primitive = 0x40 <= reader.peek() < 0x80
        kind: Type = self._definition(reader) if is_primitive else self.item(TYPE, reader)
        self.work.add(self.work.sizes.get(id(kind), (kind, 1))[1])
        return kind

    def _definition(self, reader: Reader) -> Any:
        def value() -> Type:
            return self._value(reader)

        def label() -> str:
            self.work.add(types.parts_of(name := reader.name()))
            return name

        def case() -> tuple[str, Type | None]:
            found = label(), reader.optional(value)
            reader.byte()
            return found

        match code := reader.byte():
            case 0x72:
                return types.RecordType(tuple(reader.vector(lambda: (label(), value()))))
            case 0x71:
                return types.VariantType(tuple(reader.vector(case)))
            case 0x70:
                return types.ListType(value())
            case 0x6F:
                return types.TupleType(tuple(reader.vector(value)))
            case 0x6E:
                return types.FlagsType(tuple(reader.vector(label)))
            case 0x6D:
                return types.EnumType(tuple(reader.vector(label)))
            case 0x6B:
                return types.OptionType(value())
            case 0x6A:
                return types.ResultType(reader.optional(value), reader.optional(value))
            case 0x69 | 0x68:
                handle: HandleType = self.item(TYPE, reader)
                return replace(handle, owned=code == 0x69)
            case 0x66 | 0x65:
                return types.StreamType(reader.optional(value), is_future=code == 0x65)
            case 0x40 | 0x43:
                parameters = reader.vector(lambda: (label(), value())[1])
                return Signature(tuple(parameters), self.result(reader))
            case 0x42:
                start = reader.position
                self._instance(reader, "?")
                return _InstanceType(reader.data[start : reader.position], self)
        if code not in _PRIMITIVES:
            raise Unsupported("it has a map, a list of fixed length or another type beyond WASI's")
        return _PRIMITIVES[code]


def read_sort(reader: Reader) -> int:
    return reader.byte() or 0x100 + reader.byte()


def read_name(reader: Reader) -> str:
    """Of an import or an export."""
    if reader.byte() > 1:
        raise Unsupported("its names have attributes")
    return reader.name()
