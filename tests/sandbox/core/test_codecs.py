"""Our canonical ABI beside wasmtime's, on one and the same component."""

import random
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.mirror import damaged, mirrors
from tests.support.values import KINDS, plain, values_of
from wasmllm.sandbox import Err, Ok, Record, Variant, types
from wasmllm.sandbox.guest import Transit

NUMBERS = ("u8", "s8", "s16", "s32", "f32", "s64", "f64", "char", "bool")
JOINED = types.VariantType(tuple((f"a-{kind}", kind) for kind in NUMBERS))


@st.composite
def cases(draw):
    """A value by itself, which is flat unless it is too wide, and a list of them, in memory."""
    kind = draw(KINDS)
    kind = types.TupleType((*[kind] * draw(st.sampled_from([1, 1, 9])), types.ListType(kind)))
    return kind, draw(st.lists(values_of(kind), min_size=1, max_size=2))


@settings(max_examples=60)
@given(case=cases(), seed=st.integers(0, 1 << 32))
@example((JOINED, [Variant(f"a-{kind}", -3) for kind in NUMBERS[1:7]]), 0)
def test_lowering_gives_the_same_bytes_and_lifting_the_same_value_or_trap(
    sandbox, tmp_path_factory, case, seed
):
    (kind, values), source = case, random.Random(seed)
    with mirrors(sandbox, tmp_path_factory.getbasetemp() / "mirror.wasm", kind) as (ours, theirs):
        for value in values:
            image = theirs.lower(value)
            assert ours.lower(value) == image
            for each in (image, *(damaged(image, source) for _ in range(8))):
                assert plain(ours.lift(each)) == plain(theirs.lift(each))


@pytest.mark.parametrize(
    ("element", "value"),
    [
        ("u64", 1 << 63),
        ("char", "🦙"),
        ("string", ""),
        ("string", "a" * 50 + "🦙"),
        (types.ListType("u8"), b"ab"),
        (types.TupleType(("f64", "f64")), (1.5, 2.5)),
        (types.RecordType((("a", "u32"),)), Record(a=1000)),
        (types.VariantType((("a", "u32"),)), Variant("a", 1000)),
        (types.ResultType("u32", "u32"), Ok(1000)),
        (types.ResultType("u32", "u32"), Err(1000)),
        (types.FlagsType(tuple("abcdefg")), frozenset("abcdefg")),
    ],
    ids=lambda each: str(sorted(each) if isinstance(each, frozenset) else each),
)
def test_a_list_is_charged_at_least_what_python_takes_for_it(
    sandbox, tmp_path, monkeypatch, element, value
):
    spent = []
    with mirrors(sandbox, tmp_path / "mirror.wasm", types.ListType(element)) as (ours, _):
        image = ours.lower([value] * 2000)
        monkeypatch.setattr(Transit, "spend", lambda _, size: spent.append(size))
        tracemalloc.start()
        lifted = ours.lift(image)
        taken = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert len(lifted) == 2000
    assert taken - 10_000 <= sum(spent)
