import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from wasmtime import Engine, Store, WasmtimeError, wat2wasm
from wasmtime.component import Component, Linker

from tests.support import wat
from wasmllm.config.limits import Limits
from wasmllm.errors import ComponentError
from wasmllm.sandbox import (
    Cancelled,
    Err,
    Guest,
    Interface,
    LimitExceeded,
    Ok,
    Spares,
    TimedOut,
    Trap,
    attach,
    link,
    wit,
)
from wasmllm.sandbox.command import RUN

WIT = """
package test:things@1.4.0;
interface things {
    make: func() -> thing;
    ask: func() -> result;
    resource thing { unused: func(); }
}
"""


class Thing:
    closed = 0

    def close(self):
        self.closed += 1

    def unused(self):
        """Few guests import this."""


class Things:
    def __init__(self, ask=lambda: None):
        self.ask = ask
        self.made = []

    def make(self):
        self.made.append(Thing())
        return self.made[-1]

    def ask(self):
        """Each test brings its own."""


THINGS = Interface(
    "test:things/things@1.4.0",
    Things,
    {"thing": Thing},
    errors={PermissionError: str},
    declaration=wit.parse([WIT])["test:things/things@1.4.0"],
)


def things_guest(body, version="1.0.2", ask="(result (result))", extra=""):
    imports = f"""
      (import "test:things/things@{version}" (instance $things
        (export "thing" (type $thing (sub resource)))
        (export "make" (func (result (own $thing))))
        (export "ask" (func {ask})) {extra}))
      (alias export $things "thing" (type $thing))
      (core func $make (canon lower (func $things "make")))
      (core func $ask (canon lower (func $things "ask")))
      (core func $drop (canon resource.drop $thing))"""
    core = """(import "host" "make" (func $make (result i32)))
      (import "host" "ask" (func $ask (result i32)))
      (import "host" "drop" (func $drop (param i32)))"""
    return wat.command(body, imports, ["make", "ask", "drop"], core)


@pytest.fixture
def load(sandbox, whole, tmp_path):
    path = tmp_path / "guest.wasm"
    return lambda text: sandbox.load(wat.write_component(path, text), [THINGS], whole=whole)


def run(program, host=None, guest=None):
    guest = guest or Guest("test")
    guest.provide(host or Things())
    with program.instantiate(guest) as instance:
        return instance.call(*RUN)


@pytest.mark.parametrize("ending", ["(i32.const 0)", "unreachable"])
def test_each_resource_is_closed_once_whether_dropped_or_left(load, ending):
    host = Things(ask=lambda: seen.extend(thing.closed for thing in host.made))
    seen = []
    body = f"(call $drop (call $make)) (drop (call $make)) (drop (call $ask)) {ending}"
    program = load(things_guest(body))
    if ending == "unreachable":
        with pytest.raises(Trap, match="crashed"):
            run(program, host)
    else:
        assert run(program, host) == Ok()
    assert seen == [1, 0]
    assert [thing.closed for thing in host.made] == [1, 1]


def test_hoarding_handles_traps_and_frees_them(load):
    host, program = Things(), load(things_guest("(loop (drop (call $make)) (br 0)) unreachable"))
    with pytest.raises(LimitExceeded, match=r"limits\.max_handles"):
        run(program, host, Guest("hoarder", Limits(max_handles=10)))
    assert [thing.closed for thing in host.made] == [1] * 11


def test_32_threads_each_get_their_own_result_or_exception(load):
    program, together = load(things_guest("(call $ask)")), threading.Barrier(32)

    def one(number):
        def ask():
            together.wait(60)
            if number % 4 == 1:
                raise PermissionError
            if number % 2 == 0:
                raise (KeyboardInterrupt if number % 4 else LookupError)(number)

        try:
            return "err" if isinstance(run(program, Things(ask)), Err) else "ok"
        except (LookupError, KeyboardInterrupt) as error:
            return error.args[0]

    with ThreadPoolExecutor(32) as pool:
        outcomes = list(pool.map(one, range(32 * 40)))
    assert outcomes == [{1: "err", 3: "ok"}.get(n % 4, n) for n in range(32 * 40)]


def test_a_spinning_guest_stops_at_its_own_deadline_or_cancellation(load):
    program = load(things_guest("(drop (call $ask)) (loop (br 0)) unreachable"))
    patient, started = Guest("patient"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run, program, Things(started.set), patient)
        assert started.wait(60)
        with pytest.raises(TimedOut, match="request_timeout_seconds"):
            run(program, guest=Guest("hasty", timeout=0.1))
        assert not other.done()
        patient.cancel("enough")
        with pytest.raises(Cancelled, match="enough"):
            other.result(60)


def test_a_guest_that_waits_in_a_host_call_stops_too(load):
    program = load(things_guest("(call $ask)"))
    guest = Guest("waiting", timeout=0.1)
    with pytest.raises(TimedOut):
        run(program, Things(lambda: guest.wait(lambda: False)), guest)

    blocked, released = Guest("blocked"), threading.Event()

    def block():
        with blocked.on_cancel(released.set):
            threading.Thread(target=blocked.cancel, args=["gone"]).start()
            assert released.wait(60)
        blocked.check()

    with pytest.raises(Cancelled):
        run(program, Things(block), blocked)


@pytest.mark.parametrize(
    ("spare", "pages", "fits"), [(0, 15, True), (0, 16, False), (1, 7, True), (1, 8, False)]
)
def test_all_of_a_components_memories_share_the_limit(load, spare, pages, fits):
    others = "(core module $spare (memory 1)) (core instance (instantiate $spare))" * spare
    body = f"(i32.eq (memory.grow (i32.const {pages})) (i32.const -1))"
    guest = Guest("greedy", Limits(instance_memory_mib=1))
    assert isinstance(run(load(wat.command(body, others)), guest=guest), Ok) == fits


def test_a_wrong_import_type_is_refused_at_load_with_both_types(load):
    with pytest.raises(ComponentError, match=r"`ask` of test:things.*-> u32.*-> result<_, _>"):
        load(things_guest("(call $ask)", ask="(result u32)"))


def test_an_incompatible_version_loads_and_fails_clearly_when_called(load):
    program = load(things_guest("(call $ask)", version="2.0.0"))
    assert program.unserved == ["test:things/things@2.0.0"]
    with pytest.raises(ComponentError, match=r"`ask` of test:things/things@2.0.0.*does not serve"):
        run(program)


def test_a_newer_version_with_more_functions_runs(load):
    assert run(load(things_guest("(call $ask)", "1.9.0", extra='(export "new" (func))'))) == Ok()


def test_a_wrong_or_missing_export_is_refused_at_load(load):
    with pytest.raises(ComponentError, match=r"exports `run`.*wrong type"):
        load(wat.command("(i32.const 0)").replace("(result (result))", "(result u8)")).require(*RUN)
    with pytest.raises(
        ComponentError, match=r"not export wasi:http/incoming-handler.*wasi:cli/run"
    ):
        load(wat.command("(i32.const 0)")).require("wasi:http/incoming-handler@0.2.6", "handle")


def test_a_stock_engine_refuses_streams_and_traps_without_a_guest():
    engine = Engine()
    streaming = things_guest("(call $ask)", extra='(export "new" (func (param "s" (stream u8))))')
    with pytest.raises(ComponentError, match="a stream"):
        link(Linker(engine), Component(engine, wat2wasm(streaming)), [THINGS])

    component = Component(engine, wat2wasm(things_guest("(drop (call $make)) (call $ask)")))
    linker, host, guest = Linker(engine), Things(ask=lambda: 1 / 0), Guest("stock")
    link(linker, component, [THINGS])
    index = component.get_export_index("run", component.get_export_index("wasi:cli/run@0.2.0"))

    def call(store):
        linker.instantiate(store, component).get_func(store, index)(store)

    with pytest.raises(WasmtimeError, match="no guest attached"):
        call(Store(engine))
    guest.provide(host)
    with attach(store := Store(engine), guest), pytest.raises(WasmtimeError, match="by zero"):
        call(store)
    assert [thing.closed for thing in host.made] == [1]


def test_one_linker_serves_many_components():
    engine = Engine()
    linker = Linker(engine)
    more = '(export "[method]thing.unused" (func (param "self" (borrow $thing))))'
    for extra in ("", more, ""):
        component = Component(engine, wat2wasm(things_guest("(call $ask)", extra=extra)))
        link(linker, component, [THINGS])
        index = component.get_export_index("run", component.get_export_index("wasi:cli/run@0.2.0"))
        guest, asked = Guest("one of many"), threading.Event()
        guest.provide(Things(asked.set))
        with attach(store := Store(engine), guest):
            linker.instantiate(store, component).get_func(store, index)(store)
        assert asked.is_set()


def test_a_guest_cannot_hoard_handles_to_resources_of_its_own(load, whole):
    own = "(type $own (resource (rep i32))) (core func $new (canon resource.new $own))"
    core = '(import "host" "new" (func $new (param i32) (result i32)))'
    body = "(loop (br_if 0 (i32.lt_u (call $new (i32.const 1)) (i32.const 2000000)))) (i32.const 0)"
    with pytest.raises(Trap if whole else LimitExceeded, match=r"handle limit|max_handles"):
        run(load(wat.command(body, own, ["new"], core)))


def run_spare(spares, guest=None, host=None):
    guest = guest or Guest("test")
    guest.provide(host or Things())
    try:
        with spares.instantiate(guest) as instance:
            return instance.call(*RUN)
    finally:
        spares.refill()


@pytest.fixture
def own_sandbox(sandbox):
    """Each test may use all the pools that a sandbox allows."""
    sandbox.pooling_engines.clear()
    return sandbox


@pytest.mark.parametrize("pages", [0, 1, 600], ids=["initial", "grown", "beyond what is kept"])
def test_nothing_that_a_guest_wrote_reaches_the_next_in_its_memory(own_sandbox, load, pages):
    at = f"(i32.const {pages << 16})"
    body = (
        f"(drop (memory.grow (i32.const {pages}))) (i32.load {at}) (i32.store {at} (i32.const 1))"
    )
    spares = Spares(own_sandbox, load(wat.command(body)), Limits())
    assert len(own_sandbox.pooling_engines) == 1
    assert [run_spare(spares) for _ in range(10)] == [Ok()] * 10


def test_spares_keep_the_limits_and_do_not_bound_how_many_run_at_once(own_sandbox, load):
    limits, together = Limits(instance_memory_mib=1), threading.Barrier(8)
    grows = "(br_if 0 (i32.const 1) (i32.ne (memory.grow (i32.const 16)) (i32.const -1))) drop"
    program = load(things_guest(f"(drop (call $ask)) {grows} (loop (br 0)) unreachable"))
    spares = Spares(own_sandbox, program, limits)

    def one(_):
        with pytest.raises(TimedOut):
            run_spare(spares, Guest("test", limits, 0.2), Things(lambda: together.wait(60)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(one, range(16)))


def test_spares_show_a_component_that_cannot_start_but_allow_one_that_needs_its_host(
    own_sandbox, load
):
    large = "(core module $large (memory 100)) (core instance (instantiate $large))"
    program = load(wat.command("(i32.const 0)", large))
    with pytest.raises(ComponentError, match=r"cannot start .*instance_memory_mib` is 1"):
        Spares(own_sandbox, program, Limits(instance_memory_mib=1))

    starts = '(func $start (drop (call $make))) (start $start) (func (export "run")'
    program = load(things_guest("(i32.const 0)").replace('(func (export "run")', starts))
    host = Things()
    assert run_spare(Spares(own_sandbox, program, Limits()), host=host) == Ok()
    assert len(host.made) == 1
