"""Strategies for WIT types and for their values."""

import math

import numpy as np
from hypothesis import strategies as st

from wasmllm.sandbox import Err, Ok, Record, Variant, types
from wasmllm.sandbox.values import python_name

NAMES = st.lists(
    st.sampled_from(["a", "two-words", "HTTP", "from", "x1"]), min_size=1, max_size=4, unique=True
).map(tuple)
MANY_NAMES = st.sampled_from([8, 9, 16, 17, 32, 256, 257]).map(
    lambda count: tuple(f"n{index}" for index in range(count))
)
"""On each side of the counts at which flags and enums grow wider."""


def named(kinds):
    return NAMES.flatmap(lambda names: st.tuples(*(st.tuples(st.just(n), kinds) for n in names)))


KINDS = st.recursive(
    st.sampled_from(sorted(types.PRIMITIVES))
    | (NAMES | MANY_NAMES).map(types.EnumType)
    | (NAMES | MANY_NAMES).map(lambda names: types.FlagsType(names[:32])),
    lambda kinds: st.one_of(
        kinds.map(types.ListType),
        kinds.filter(lambda kind: not isinstance(kind, types.OptionType)).map(types.OptionType),
        st.builds(types.ResultType, st.none() | kinds, st.none() | kinds),
        st.lists(kinds, min_size=1, max_size=3).map(tuple).map(types.TupleType),
        named(kinds).map(types.RecordType),
        named(st.none() | kinds).map(types.VariantType),
    ),
    max_leaves=8,
)


def values_of(kind):
    match kind:
        case None:
            return st.none()
        case "bool":
            return st.booleans()
        case "string":
            return st.text()
        case "char":
            return st.characters(codec="utf-8")
        case "f32" | "f64":
            return st.floats(width=int(kind[1:]))
        case str():
            limits = np.iinfo(f"{'uint' if kind[0] == 'u' else 'int'}{kind[1:]}")
            edges = st.sampled_from([int(limits.min), int(limits.max)])
            return edges | st.integers(int(limits.min), int(limits.max))
        case types.ListType("u8"):
            return st.binary()
        case types.ListType():
            return st.lists(values_of(kind.element), max_size=4)
        case types.OptionType():
            return st.none() | values_of(kind.payload)
        case types.ResultType():
            return values_of(kind.ok).map(Ok) | values_of(kind.err).map(Err)
        case types.TupleType():
            return st.tuples(*map(values_of, kind.elements))
        case types.RecordType():
            return st.builds(Record, **{python_name(n): values_of(t) for n, t in kind.fields})
        case types.VariantType():
            return st.one_of(st.builds(Variant, st.just(n), values_of(t)) for n, t in kind.cases)
        case types.EnumType():
            return st.sampled_from(kind.names)
    return st.frozensets(st.sampled_from(kind.names))


def plain(value):
    """A form in which NaN equals NaN, and nothing equals a value of another type."""
    match value:
        case Err():
            return "err", plain(value.value)
        case Record():
            return {name: plain(field) for name, field in vars(value).items()}
        case list() | tuple():
            return type(value), [plain(item) for item in value]
        case float():
            return "nan" if math.isnan(value) else value.hex()
    return type(value), value
