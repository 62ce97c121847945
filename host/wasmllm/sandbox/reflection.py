"""What a component says that it imports and exports."""

from dataclasses import replace
from typing import Any

from wasmtime import Engine
from wasmtime import component as stock

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, types
from wasmllm.sandbox.interface import Offer
from wasmllm.sandbox.types import HandleType, Signature, Type


class Reflection:
    def __init__(self, engine: Engine, component: stock.Component, offer: Offer) -> None:
        self._offer = offer
        self._engine = engine
        self._component = component.type
        self._resources: list[tuple[stock.ResourceType, HandleType]] = []
        self._parts = 0
        """Of the function that is being checked."""
        self.functions: dict[str, dict[str, stock.FuncType]] = {}
        """By imported interface, where "" stands for the component's top level."""
        self.resources: dict[str, dict[str, HandleType]] = {}
        """Each resource appears once, under the import that introduces it."""
        for name, imported in self._component.imports(engine).items():
            if isinstance(item := self._item(imported), stock.ComponentInstanceType):
                for member, exported in item.exports(engine).items():
                    self._note(name, member, self._item(exported))
            else:
                self._note("", name, item)

    @property
    def exports(self) -> list[str]:
        return list(self._component.exports(self._engine))

    def check_export(self, interface: str, function: str, expected: Signature) -> None:
        item = self._item(self._component.exports(self._engine)[interface])
        found = item if interface == function else None
        if isinstance(item, stock.ComponentInstanceType):
            member = item.exports(self._engine).get(function)
            found = member and self._item(member)
        if not isinstance(found, stock.FuncType):
            raise ComponentError(f"its export {interface} lacks the function `{function}`")
        self.check(f"exports `{function}` of {interface}", found, expected)

    def check(self, what: str, function: stock.FuncType, expected: Signature | None) -> None:
        self._parts = 0
        try:
            if abi.is_async(function):
                raise TypeError
            parameters = tuple(self._type(kind) for _, kind in function.params)
            found = Signature(parameters, self._optional(function.result))
        except TypeError:
            raise ComponentError(
                f"it {what} with an async function, a stream, a future or a map, none of which "
                "WASI 0.2 has; rebuild it for WASI 0.2"
            ) from None
        if expected:
            types.compare(what, found, expected)

    def _note(self, interface: str, name: str, item: object) -> None:
        functions = self.functions.setdefault(interface, {})
        resources = self.resources.setdefault(interface, {})
        if isinstance(item, stock.FuncType):
            functions[name] = item
        elif isinstance(item, stock.ResourceType) and self._handle(item) is None:
            handle = self._offer.resource(interface, name)
            self._resources.append((item, handle))
            resources[name] = handle

    def _handle(self, resource: stock.ResourceType) -> HandleType | None:
        return next((handle for seen, handle in self._resources if seen == resource), None)

    @staticmethod
    def _item(extern: Any) -> object:
        try:
            return extern.ty
        except TypeError:  # A kind of type that the bindings do not know; no function can use it.
            return None

    def _optional(self, kind: stock.ValType | None) -> Type | None:
        return None if kind is None else self._type(kind)

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > types.MAX_PARTS:
            raise ComponentError(f"it has a function of over {types.MAX_PARTS:,} parts")

    def _label(self, name: str) -> str:
        self._count(types.parts_of(name))
        return name

    def _type(self, kind: stock.ValType) -> Type:
        self._count(1)
        match kind:
            case stock.ListType():
                return types.ListType(self._type(kind.element))
            case stock.OptionType():
                return types.OptionType(self._type(kind.payload))
            case stock.ResultType():
                return types.ResultType(self._optional(kind.ok), self._optional(kind.err))
            case stock.TupleType():
                return types.TupleType(tuple(map(self._type, kind.elements)))
            case stock.RecordType():
                fields = ((self._label(name), self._type(each)) for name, each in kind.fields)
                return types.RecordType(tuple(fields))
            case stock.VariantType():
                cases = ((self._label(name), self._optional(each)) for name, each in kind.cases)
                return types.VariantType(tuple(cases))
            case stock.EnumType():
                return types.EnumType(tuple(map(self._label, kind.names)))
            case stock.FlagsType():
                return types.FlagsType(tuple(map(self._label, kind.names)))
            case stock.OwnType() | stock.BorrowType():
                handle = self._handle(kind.ty) or HandleType("the guest", "resource")
                return replace(handle, owned=isinstance(kind, stock.OwnType))
        if (name := type(kind).__name__.lower()) not in types.PRIMITIVES:
            raise TypeError(name)
        return name
