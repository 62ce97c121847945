"""Values cross a real component four times: into its export, out to the host, back in, and out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wasmtime import Engine, Store, WasmtimeError, wat2wasm
from wasmtime.component import Component, Linker

from tests.support import wat
from tests.support.values import KINDS, plain, values_of
from wasmllm.config.limits import Limits
from wasmllm.sandbox import (
    Err,
    Guest,
    Interface,
    LimitExceeded,
    Ok,
    Record,
    Variant,
    attach,
    link,
    types,
    wit,
)

CALL = ("test:echo/guest@1.0.0", "call")


class Host:
    def __init__(self, answer):
        self.answer = answer

    def echo(self, values):
        self.received = values
        return self.answer


def echo_interface(kind):
    signature = types.Signature((types.ListType(kind),), types.ListType(kind))
    declaration = wit.Declaration(functions={"echo": lambda: signature})
    return Interface("test:echo/host@1.0.0", Host, declaration=declaration), signature


@pytest.fixture(scope="module")
def exchange(sandbox, whole, tmp_path_factory):
    path = tmp_path_factory.mktemp("echo") / "echo.wasm"

    def exchange(kind, question, answer):
        interface, signature = echo_interface(kind)
        program = sandbox.load(wat.write_component(path, wat.echo(kind)), [interface], whole=whole)
        program.require(*CALL, signature)
        guest = Guest("echo", Limits(host_memory_mib=192))
        host = guest.provide(Host(answer))
        with program.instantiate(guest) as instance:
            answered = instance.call(*CALL, question)
        return host.received, answered

    return exchange


@settings(max_examples=120)
@given(kind=KINDS, data=st.data())
def test_any_value_of_any_type_arrives_unchanged(exchange, kind, data):
    question, answer = (data.draw(values_of(types.ListType(kind))) for _ in range(2))
    assert plain(exchange(kind, question, answer)) == plain((question, answer))


def test_values_agree_with_the_stock_marshalling_on_a_stock_linker(sandbox):
    kind = types.TupleType(("s16", "string", types.ListType("f32"), types.ListType("u8"), "char"))
    question, answer = [(-2, "歪🦙", [0.5, -3.0], b"\0\xff", "é")], [(7, "", [], b"abc", "🦙")]
    component = Component(sandbox.engine, wat2wasm(wat.echo(kind)))
    linker, store, guest = Linker(sandbox.engine), Store(sandbox.engine), Guest("stock")
    store.set_epoch_deadline(1 << 32)
    link(linker, component, [echo_interface(kind)[0]])
    host = guest.provide(Host(answer))
    with attach(store, guest):
        instance = linker.instantiate(store, component)
        index = component.get_export_index("call", component.get_export_index(CALL[0]))
        assert instance.get_func(store, index)(store, question) == answer
    assert host.received == question


def test_the_error_of_a_result_of_an_option_is_not_mistaken_for_its_value(exchange):
    kind = types.ResultType(types.OptionType("string"), "string")
    _, answered = exchange(kind, [], [None, "found", Err("failed")])
    assert plain(answered) == plain([Ok(None), Ok("found"), Err("failed")])


def test_arrays_dicts_and_bare_cases_are_accepted(exchange):
    matrix = np.arange(24, dtype=np.float64).reshape(4, 6)[:, ::2]
    assert exchange(types.ListType("f32"), [], matrix)[1] == matrix.tolist()
    kind = types.RecordType((("two-words", types.VariantType((("a", None),))),))
    assert exchange(kind, [], [{"two_words": "a"}])[1] == [Record(two_words=Variant("a"))]


def test_a_megabyte_of_bytes_crosses_whole(exchange):
    data = np.random.default_rng(0).bytes(1 << 20)
    assert exchange("u8", data, data[::-1]) == (data, data[::-1])


def test_bytes_cost_the_host_their_size_unless_wasmtime_copies_them(exchange, whole):
    data = bytes(16_000_000)
    if whole:
        with pytest.raises(LimitExceeded, match="host_memory_mib"):
            exchange("u8", b"", data)
    else:
        assert exchange("u8", data, data) == (data, data)


@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        ("u32", [1 << 32]),
        ("u32", np.array([-1])),
        ("u8", [256]),
        (types.TupleType(("string", "u32")), [("allocated first", -1)]),
        (types.TupleType(("u8", "u8")), [(1,)]),
        ("char", ["\ud800"]),
        (types.EnumType(("a",)), ["b"]),
        (types.OptionType(types.RecordType((("a", "string"), ("x1", "u8")))), [{"a": "no x1"}]),
    ],
)
def test_a_value_outside_its_type_fails_the_call_instead_of_wrapping(exchange, kind, answer):
    with pytest.raises((ValueError, OverflowError, KeyError)):
        exchange(kind, [], answer)


@pytest.mark.parametrize(
    ("expected", "declared", "values"),
    [
        ("string", "u64", [8]),
        ("u8", "string", ["text"]),
        (types.TupleType(("u8", "string")), types.TupleType(("u8",)), [(1,)]),
    ],
)
def test_a_component_that_was_never_checked_cannot_pass_a_number_for_a_pointer(
    expected, declared, values
):
    engine = Engine()
    linker, store, guest = Linker(engine), Store(engine), Guest("unchecked")
    link(linker, Component(engine, wat2wasm(wat.echo(expected))), [echo_interface(expected)[0]])
    unchecked = Component(engine, wat2wasm(wat.echo(declared)))
    index = unchecked.get_export_index("call", unchecked.get_export_index(CALL[0]))
    guest.provide(Host([]))
    with attach(store, guest), pytest.raises(WasmtimeError, match="wrong types"):
        linker.instantiate(store, unchecked).get_func(store, index)(store, values)
