"""Guests that pass what they must not, and binaries at the edge of what can be taken apart."""

import tracemalloc
from unittest.mock import Mock

import pytest
from wasmtime import wat2wasm

from tests.support import wat
from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.sandbox import RUN, Err, Guest, Interface, LimitExceeded, Ok, Trap, binary, wit
from wasmllm.sandbox.core import CoreProgram, builtins, take_apart
from wasmllm.sandbox.core.outline import Outline
from wasmllm.sandbox.interface import Offer

NAME = "test:edge/host@1.0.0"
WIT = """package test:edge@1.0.0;
interface host {
    resource thing;
    resource other;
    variant choice { none, letter(char) }
    make: func() -> thing;
    make-other: func() -> other;
    look: func(a: borrow<thing>);
    take: func(a: thing, b: thing);
    text: func(a: string);
    texts: func(a: list<string>);
    numbers: func(a: list<u64>);
    choose: func(a: choice);
    give: func() -> string;
}"""
IMPORTS = {
    "make": "(result i32)",
    "make-other": "(result i32)",
    "look": "(param i32)",
    "give": "(param i32)",
    "[resource-drop]thing": "(param i32)",
    **dict.fromkeys(["take", "text", "texts", "numbers", "choose"], "(param i32 i32)"),
}
END = 1 << 16
MEMORY = '(memory (export "memory") 1) (data (i32.const 16) "\\ff\\ed\\a0\\80\\c3\\a9")'


class Thing:
    closed = 0

    def close(self):
        self.closed += 1


class Host:
    def __init__(self):
        self.made, self.received = [], []

    def make(self):
        self.made.append(Thing())
        return self.made[-1]

    def look(self, *values):
        self.received += values

    def give(self):
        return "given"

    make_other = make
    take = text = texts = numbers = choose = look


INTERFACE = Interface(NAME, Host, declaration=wit.parse([WIT])[NAME])


def call(name, *arguments):
    values = (x if isinstance(x, str) else f"(i32.const {x})" for x in arguments)
    return f"(call ${name} {' '.join(values)})"


def module(body, realloc="(i32.const 64)", memory=MEMORY):
    imports = (
        f'(import "{NAME}" "{name}" (func ${"drop" if "[" in name else name} {kind}))'
        for name, kind in IMPORTS.items()
    )
    allocator = f'(func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) {realloc})'
    return f"""(module {" ".join(imports)} {memory} {allocator if realloc else ""}
      (func (export "_start") (local $a i32) {body}))"""


@pytest.fixture
def load(sandbox, tmp_path):
    return lambda text: sandbox.load(wat.write_component(tmp_path / "a.wasm", text), [INTERFACE])


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def run(load, host):
    def run(text):
        guest = Guest("edge", Limits(host_memory_mib=8))
        guest.provide(host)
        try:
            with load(text).instantiate(guest) as instance:
                return instance.call(*RUN)
        finally:
            assert guest.ledger.memory.held == 0

    return run


MAKE = "(local.set $a (call $make))"
A = "(local.get $a)"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (module(call("text", END - 1, 2)), "outside its memory"),
        (module(call("text", END + 1, 0)), "outside its memory"),
        (module(call("text", -1, 2)), "outside its memory"),
        (module(call("text", 8, -1)), "outside its memory"),
        (module(call("numbers", 8, 1 << 29)), "outside its memory"),
        (module(call("numbers", 4, 1)), "not a multiple of 8"),
        (module(call("texts", 16, 1)), "outside its memory"),
        (module(call("text", 16, 1)), "not UTF-8"),
        (module(call("text", 17, 3)), "not UTF-8"),
        (module(call("text", 20, 1)), "not UTF-8"),
        (module(call("choose", 2, 0)), "the case 2 of a type that has 2"),
        (module(call("choose", 1, 0xD800)), "no Unicode scalar"),
        (module(call("choose", 1, 0x110000)), "no Unicode scalar"),
        (module(call("look", 0)), "not the handle"),
        (module(MAKE + call("look", -1)), "not the handle"),
        (module(call("look", call("make-other"))), "not the handle of any .*thing"),
        (module(MAKE + call("drop", A) + call("look", A)), "not the handle"),
        (module(MAKE + call("drop", A) + call("drop", A)), "not the handle"),
        (module(MAKE + call("take", A, A)), "not the handle"),
        (module(call("give", END - 4)), "outside its memory"),
        (module(call("give", 2)), "not a multiple of 4"),
        (module(call("give", 0), realloc=f"(i32.const {END - 4})"), "outside its memory"),
        (module(call("give", 0), realloc="(i32.const -1)"), "outside its memory"),
        (module(call("give", 0), realloc="(call $make)"), "while it allocated"),
        (module(call("give", 0), realloc="unreachable"), "crashed"),
        (module(call("give", 0), realloc=None), "exports no `cabi_realloc`"),
        (module(call("text", 0, 1), memory="(memory 1)"), "exports no `memory`"),
        (module(call("text", 0, 1), memory='(memory (export "memory") 0)'), "outside its memory"),
        (module(call("text", 0, 1), memory='(memory (export "memory") i64 1)'), "of 32 bits"),
        (
            module(call("text", 0, 1), memory='(global (export "memory") i32 (i32.const 0))'),
            "exports no `memory`",
        ),
        (
            module("", memory=f"{MEMORY} (func $s {call('text', 0, 1)}) (start $s)"),
            "before it had started",
        ),
    ],
    ids=lambda value: "" if value.startswith("(") else value,
)
def test_a_bad_value_traps_before_the_host_sees_it_and_all_is_freed(run, host, text, says):
    with pytest.raises(Trap, match=says):
        run(text)
    assert host.received == []
    assert [thing.closed for thing in host.made] == [1] * len(host.made)


def test_the_last_byte_of_memory_counts_and_so_does_memory_that_an_allocator_adds(run, host):
    grown = "(i32.shl (memory.grow (i32.const 1)) (i32.const 16))"
    given = call("text", "(i32.load (i32.const 0))", "(i32.load (i32.const 4))")
    run(module(call("text", END - 1, 1) + call("text", END, 0) + call("give", 0) + given, grown))
    assert host.received == ["\0", "", "given"]


def test_many_strings_in_the_same_few_bytes_are_each_charged(run):
    fill = f"""(loop (i64.store {A} (i64.const {0x8000_0000_8000}))
      (br_if 0 (i32.lt_u (local.tee $a (i32.add {A} (i32.const 8))) (i32.const 32768))))"""
    with pytest.raises(LimitExceeded, match="host_memory_mib"):
        run(module(fill + call("texts", 0, 4096)))


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        (f'(import "{NAME}" "text" (func (param i64)))', "wrong type.*i64"),
        (f'(import "{NAME}" "look" (func (param v128)))', "wrong type"),
        ('(import "env" "f" (func (param externref)))', "does not serve"),
        ('(import "env" "memory" (memory 1))', "not a function"),
        ('(func (export "_initialize") (param i32))', "_initialize"),
        (
            f'(import "{NAME}" "give" (func (param i32))) (func (export "cabi_realloc"))',
            "cabi_realloc. with the wrong type",
        ),
    ],
)
def test_a_module_whose_types_are_wrong_is_refused(load, parts, says):
    with pytest.raises(ComponentError, match=f"cannot load .*{says}"):
        load(f"(module {parts})")


def test_destructors_cannot_use_up_the_hosts_stack(run):
    text = f"""(component
      (core module $late (table (export "table") 1 funcref)
        (func (export "free") (param i32) (call_indirect (i32.const 0))))
      (core instance $late (instantiate $late))
      (type $own (resource (rep i32) (dtor (core func $late "free"))))
      (core func $new (canon resource.new $own))
      (core func $drop (canon resource.drop $own))
      (core module $main
        (import "late" "table" (table 1 funcref))
        (import "host" "new" (func $new (param i32) (result i32)))
        (import "host" "drop" (func $drop (param i32)))
        (func $again {call("drop", call("new", 0))})
        (elem (i32.const 0) $again)
        (func (export "run") (result i32) (call $again) (i32.const 0)))
      (core instance $main (instantiate $main (with "late" (instance $late))
        (with "host" (instance (export "new" (func $new)) (export "drop" (func $drop))))))
      (func $run (result (result)) (canon lift (core func $main "run")))
      (instance $run (export "run" (func $run)))
      (export "wasi:cli/run@0.2.0" (instance $run)))"""
    with pytest.raises(Trap, match="16 deep"):
        run(text)


def test_a_guest_that_runs_whole_is_told_what_wasmtime_will_not_copy(sandbox, tmp_path):
    imports = f"""(import "{NAME}"
        (instance $host (export "numbers" (func (param "a" (list u64))))))
      (core func $numbers (canon lower (func $host "numbers") {wat.OPTIONS}))"""
    body = f"(drop (memory.grow (i32.const 512))) {call('numbers', 0, 4 << 20)} (i32.const 0)"
    core = '(import "host" "numbers" (func $numbers (param i32 i32)))'
    path = wat.write_component(tmp_path / "a.wasm", wat.command(body, imports, ["numbers"], core))
    with (
        sandbox.load(path, [INTERFACE], whole=True).instantiate(Guest("edge")) as instance,
        pytest.raises(Trap, match="send it in parts"),
    ):
        instance.call(*RUN)


def test_a_library_loses_its_unused_exports_but_not_its_references_to_them(run):
    unused = " ".join(f'(func (export "f{index}"))' for index in range(200))
    library = f"""(core module $library (table 1 funcref) (func $first) (elem (i32.const 0) $first)
        {unused} (func (export "used") (result i32) (ref.is_null (ref.func 7))))
      (core instance $library (instantiate $library))
      (alias core export $library "used" (core func $used))"""
    core = '(import "host" "used" (func $used (result i32)))'
    text = wat.command("(call $used)", library, ["used"], core)
    assert run(text) == Ok()
    modules, _ = take_apart(bytes(wat2wasm(text)), Offer([]))
    assert list(Outline(modules[1]).exports) == ["used"]


def test_each_instance_is_linked_to_its_own_library_whatever_came_before(load):
    library = """(core module $library (global $count (mut i32) (i32.const 0))
        (func (export "count") (result i32)
          (global.get $count) (global.set $count (i32.const 1))))
      (core instance $library (instantiate $library))
      (alias core export $library "count" (core func $count))"""
    core = '(import "host" "count" (func $count (result i32)))'
    program = load(wat.command("(call $count)", library, ["count"], core))
    for _ in range(2):
        with program.instantiate(Guest("a")) as first, program.instantiate(Guest("b")) as second:
            assert [first.call(*RUN), second.call(*RUN)] == [Ok(), Ok()]
            assert isinstance(first.call(*RUN), Err)


def composed(more=""):
    return f"""(component {wat.command("(i32.const 0)")} {more}
      (instance $inner (instantiate 0))
      (export "wasi:cli/run@0.2.0" (instance $inner "wasi:cli/run@0.2.0")))"""


def test_a_composed_component_runs_whole_unless_it_is_async(load, run):
    assert not isinstance(load(composed()), CoreProgram)
    assert run(composed()) == Ok()
    with pytest.raises(ComponentError, match=r"WASI 0\.3 component, and it is composed"):
        load(composed("(type (stream u8))"))


@pytest.mark.parametrize(
    ("step", "count"), [("(list {0})", 95), ("(list {0})", 2000), ("(tuple {0} {0})", 18)]
)
def test_a_type_that_is_deep_or_doubles_loads_or_is_refused(load, step, count):
    kinds = " ".join(f"(type {step.format(index)})" for index in range(count))
    text = (
        f"(component (type u8) {kinds} (type $s (stream {count})) (core func (canon stream.new $s))"
    )
    text += """(core module $m (import "" "new" (func (result i64))))
      (core instance (instantiate $m (with "" (instance (export "new" (func 0)))))))"""
    if count == 95:
        assert isinstance(load(text), CoreProgram)
    else:
        with pytest.raises(ComponentError, match=r"deep|over 10,000 parts"):
            load(text)


def test_a_builtin_is_worked_out_once_for_all_its_imports(load, monkeypatch):
    imports = " ".join(f'(import "" "f{index}" (func (param i32)))' for index in range(3))
    exports = " ".join(f'(export "f{index}" (func $return))' for index in range(3))
    monkeypatch.setattr(builtins, "define", define := Mock(wraps=builtins.define))
    load(f"""(component (core func $return (canon task.return (result u8)))
      (core module $m {imports})
      (core instance (instantiate $m (with "" (instance {exports})))))""")
    assert define.call_count == 1


def test_memories_are_counted_however_deep_they_lie():
    content = wat2wasm("(component (core module (memory 1) (memory 1)))")
    for _ in range(990):
        content = content[: binary.HEADER_SIZE] + b"\x04" + binary.encode_block(content)
    assert binary.census(content).memories == 2


def copy_to_itself(kind, count, types=""):
    """Writes `count` items to a stream of its own and reads them. It fails if they all moved."""
    options = f"async {wat.OPTIONS}"
    imports = f"""{types} (type $s (stream {kind})) (core func $new (canon stream.new $s))
      (core func $write (canon stream.write $s {options}))
      (core func $read (canon stream.read $s {options}))"""
    core = """(import "host" "new" (func $new (result i64)))
      (import "host" "write" (func $write (param i32 i32 i32) (result i32)))
      (import "host" "read" (func $read (param i32 i32 i32) (result i32)))"""
    writer = "(i32.wrap_i64 (i64.shr_u (local.get $ends) (i64.const 32)))"
    body = f"""(local $ends i64) (local.set $ends (call $new))
      (drop {call("write", writer, 0, count)})
      (i32.eq {call("read", "(i32.wrap_i64 (local.get $ends))", 0, count)}
        (i32.const {count << 4}))"""
    return wat.command(body, imports, ["new", "write", "read"], core)


@pytest.mark.parametrize("kind", ["", "u8", "s64", "f32"])
def test_a_guest_can_stream_numbers_to_itself(run, kind):
    assert isinstance(run(copy_to_itself(kind, 3)), Err)


@pytest.mark.parametrize("kind", ["bool", "string", "(option (option u8))"])
def test_as_in_the_specification_it_can_stream_nothing_else_to_itself(run, kind):
    with pytest.raises(Trap, match="both ends"):
        run(copy_to_itself(kind, 3))


def test_items_without_a_size_move_a_part_at_a_time(run):
    assert run(copy_to_itself("", (1 << 28) - 1)) == Ok()


def doubled_name(count):
    """The type number `count` spells out one long name 2 ** `count` times."""
    steps = (f"(type $t{index + 1} (tuple $t{index} $t{index}))" for index in range(count))
    name = f'(type $e (enum "{"a" * 50_000}")) (import "e" (type $t0 (eq $e)))'
    return f"{name} {' '.join(steps)}"


@pytest.mark.parametrize(
    "text",
    [
        copy_to_itself("$t10", 1, doubled_name(10)),
        f"""(component {doubled_name(10)}
          (import "{NAME}" (instance (export "text" (func (param "a" $t10))))))""",
    ],
    ids=["in a trap", "in a refusal"],
)
def test_a_long_name_that_a_type_repeats_is_never_written_out(run, text):
    tracemalloc.start()
    with pytest.raises(ComponentError, match="parts"):
        run(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
