"""WIT types as comparable values, whether read from wit/ or from a guest's binary."""

from __future__ import annotations

from dataclasses import dataclass

PRIMITIVES = frozenset(
    ("bool", "s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64", "f32", "f64", "char", "string")
)


@dataclass(frozen=True)
class ListType:
    element: Type

    def __str__(self) -> str:
        return f"list<{self.element}>"


@dataclass(frozen=True)
class OptionType:
    payload: Type

    def __str__(self) -> str:
        return f"option<{self.payload}>"


@dataclass(frozen=True)
class ResultType:
    ok: Type | None
    err: Type | None

    def __str__(self) -> str:
        return f"result<{self.ok or '_'}, {self.err or '_'}>"


@dataclass(frozen=True)
class TupleType:
    elements: tuple[Type, ...]

    def __str__(self) -> str:
        return f"tuple<{', '.join(map(str, self.elements))}>"


@dataclass(frozen=True)
class RecordType:
    fields: tuple[tuple[str, Type], ...]

    def __str__(self) -> str:
        return f"record {{{', '.join(f'{name}: {kind}' for name, kind in self.fields)}}}"


@dataclass(frozen=True)
class VariantType:
    cases: tuple[tuple[str, Type | None], ...]

    def __str__(self) -> str:
        cases = (f"{name}({kind})" if kind else name for name, kind in self.cases)
        return f"variant {{{', '.join(cases)}}}"


@dataclass(frozen=True)
class EnumType:
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"enum {{{', '.join(self.names)}}}"


@dataclass(frozen=True)
class FlagsType:
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"flags {{{', '.join(self.names)}}}"


@dataclass(frozen=True)
class HandleType:
    """A handle to the resource `name`, which `interface` declares."""

    interface: str
    name: str
    owned: bool = True

    def __str__(self) -> str:
        return f"{'own' if self.owned else 'borrow'}<{self.interface}.{self.name}>"


Type = (
    str
    | ListType
    | OptionType
    | ResultType
    | TupleType
    | RecordType
    | VariantType
    | EnumType
    | FlagsType
    | HandleType
)
"""A primitive is its name in WIT."""


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Type, ...]
    result: Type | None

    def __str__(self) -> str:
        result = f" -> {self.result}" if self.result else ""
        return f"func({', '.join(map(str, self.parameters))}){result}"
