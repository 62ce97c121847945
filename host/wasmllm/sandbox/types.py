"""WIT types as comparable values, whether read from wit/ or from a guest's binary."""

from __future__ import annotations

from dataclasses import dataclass

from wasmllm.errors import ComponentError

MAX_PARTS = 10_000
"""Of a guest's type with its references written out, as they are in a message."""

_EXCERPT = 120
_CHARACTERS_A_PART = 32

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
    """A handle to the resource `name`, which the lineage `interface` declares."""

    interface: str
    name: str
    owned: bool = True

    @property
    def resource(self) -> str:
        return f"{self.interface}.{self.name}"

    def __str__(self) -> str:
        return f"{'own' if self.owned else 'borrow'}<{self.resource}>"


@dataclass(frozen=True)
class StreamType:
    """A stream, or a future: that is a stream of exactly one value."""

    element: Type | None
    is_future: bool = False

    def __str__(self) -> str:
        word = "future" if self.is_future else "stream"
        return f"{word}<{self.element}>" if self.element else word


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
    | StreamType
)
"""A primitive is its name in WIT."""


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Type, ...]
    result: Type | None

    def __str__(self) -> str:
        result = f" -> {self.result}" if self.result else ""
        return f"func({', '.join(map(str, self.parameters))}){result}"


def parts_of(label: str) -> int:
    """What the name of a field, a case or a flag counts toward `MAX_PARTS`."""
    return 1 + len(label) // _CHARACTERS_A_PART


def compare(what: str, found: object, expected: object) -> None:
    """A guest may declare any type for what it imports or exports, so the host must compare."""
    if found != expected:
        theirs, ours = _where_they_differ(str(found), str(expected))
        raise ComponentError(
            f"it {what} with the wrong type: it has `{theirs}` where the host has `{ours}`; "
            "rebuild it against the published WIT of that interface"
        )


def _where_they_differ(first: str, second: str) -> tuple[str, str]:
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    position = min(len(first), len(second)) if same is None else same
    start = max(0, position - _EXCERPT // 2)

    def excerpt(text: str) -> str:
        end = start + _EXCERPT
        return f"{'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}"

    return excerpt(first), excerpt(second)
