"""What a component says that it imports and exports."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wasmtime import Engine
from wasmtime import component as stock

from wasmllm.errors import ComponentError
from wasmllm.sandbox import abi, types
from wasmllm.sandbox.types import HandleType, Signature, Type
from wasmllm.sandbox.wit import Declaration

_EXCERPT = 120


def family(name: str) -> str:
    """What the names of all compatible versions of an interface share, by semantic versioning."""
    interface, _, version = name.partition("@")
    parts = version.partition("+")[0].split(".")
    if len(parts) != 3 or "-" in parts[2] or parts[:2] == ["0", "0"]:
        return name
    return f"{interface}@0.{parts[1]}" if parts[0] == "0" else f"{interface}@{parts[0]}"


class Reflection:
    def __init__(
        self, engine: Engine, component: stock.Component, known: Mapping[str, Declaration]
    ) -> None:
        """`known` holds the host's declarations by family; they give resources their names."""
        self._engine = engine
        self._component = component.type
        self._resources: list[tuple[stock.ResourceType, HandleType]] = []
        self.functions: dict[str, dict[str, stock.FuncType]] = {}
        """By imported interface, where "" stands for the component's top level."""
        self.resources: dict[str, dict[str, HandleType]] = {}
        """Each resource appears once, under the import that introduces it."""
        for name, imported in self._component.imports(engine).items():
            if isinstance(item := self._item(imported), stock.ComponentInstanceType):
                for member, exported in item.exports(engine).items():
                    self._note(name, member, self._item(exported), known.get(family(name)))
            else:
                self._note("", name, item, None)

    @property
    def exports(self) -> list[str]:
        return list(self._component.exports(self._engine))

    def check_export(self, interface: str, function: str, expected: Signature) -> None:
        item = self._item(self._component.exports(self._engine)[interface])
        members = (
            item.exports(self._engine) if isinstance(item, stock.ComponentInstanceType) else {}
        )
        found = self._item(members[function]) if function in members else None
        if not isinstance(found, stock.FuncType):
            raise ComponentError(f"its export {interface} lacks the function `{function}`")
        self.check(f"exports `{function}` of {interface}", found, expected)

    def check(self, what: str, function: stock.FuncType, expected: Signature | None) -> None:
        """Wasmtime lets a guest declare any type for a host function, so the host must compare."""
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
        if expected and found != expected:
            theirs, ours = _where_they_differ(str(found), str(expected))
            raise ComponentError(
                f"it {what} with the wrong type: it has `{theirs}` where the host has `{ours}`; "
                "rebuild it against the published WIT of that interface"
            )

    def _note(self, interface: str, name: str, item: object, declared: Declaration | None) -> None:
        functions = self.functions.setdefault(interface, {})
        resources = self.resources.setdefault(interface, {})
        if isinstance(item, stock.FuncType):
            functions[name] = item
        elif isinstance(item, stock.ResourceType) and self._handle(item) is None:
            ours = declared.types[name]() if declared and name in declared.types else None
            handle = ours if isinstance(ours, HandleType) else HandleType(interface, name)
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

    def _type(self, kind: stock.ValType) -> Type:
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
                return types.RecordType(tuple((n, self._type(t)) for n, t in kind.fields))
            case stock.VariantType():
                return types.VariantType(tuple((n, self._optional(t)) for n, t in kind.cases))
            case stock.EnumType():
                return types.EnumType(tuple(kind.names))
            case stock.FlagsType():
                return types.FlagsType(tuple(kind.names))
            case stock.OwnType() | stock.BorrowType():
                handle = self._handle(kind.ty) or HandleType("the guest", "resource")
                return replace(handle, owned=isinstance(kind, stock.OwnType))
        if (name := type(kind).__name__.lower()) not in types.PRIMITIVES:
            raise TypeError(name)
        return name


def _where_they_differ(first: str, second: str) -> tuple[str, str]:
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    position = min(len(first), len(second)) if same is None else same
    start = max(0, position - _EXCERPT // 2)

    def excerpt(text: str) -> str:
        end = start + _EXCERPT
        return f"{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}"

    return excerpt(first), excerpt(second)
