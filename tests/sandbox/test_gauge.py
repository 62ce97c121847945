"""`limits.app_memory_mib` counts an instance's memory, wherever the guest keeps it."""

from contextlib import ExitStack, closing

import pytest

from tests.support import wat
from wasmllm.config.limits import Limits
from wasmllm.config.tenants import TenantSettings
from wasmllm.ledger import Ledger
from wasmllm.sandbox import RUN, Guest, LimitExceeded, Sandbox, Spares

MIB = 1 << 20
LIMITS = Limits(instance_memory_mib=100, app_memory_mib=150)
SPIN = "(loop $again (br $again))"


def module(extra="", body=""):
    return f'(module (memory (export "memory") 16) {extra} (func (export "_start") {body}))'


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as opened:
        yield opened


@pytest.fixture
def load(sandbox, tmp_path):
    def load(text, **options):
        return sandbox.load(wat.write_component(tmp_path / "guest.wasm", text), [], **options)

    return load


@pytest.fixture
def ledger():
    yield (ledger := Ledger("a", TenantSettings(), memory_mib=LIMITS.app_memory_mib))
    assert not ledger.memory.held


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        pytest.param(module(), 1 + 1, id="its memory and its stack"),
        pytest.param(module('(export "again" (memory 0))'), 2, id="under two names"),
        pytest.param(module("(memory 0)"), 2 + 50, id="a memory that is not exported"),
        pytest.param(module("(table 0 funcref) " * 2), 2 + 3, id="tables"),
        pytest.param(module("(type (array i8))"), 2 + 100, id="a collected heap"),
        pytest.param(module("(tag)"), 2 + 100, id="exceptions"),
    ],
)
def test_what_an_instance_counts_for(load, ledger, text, mib):
    with load(text).instantiate(Guest("a", LIMITS, ledger=ledger)):
        assert ledger.memory.held // MIB == mib


def test_a_component_that_runs_whole_counts_as_fully_grown(load, ledger):
    program = load(wat.command("(i32.const 0)"), whole=True)
    with pytest.raises(LimitExceeded), program.instantiate(Guest("a", LIMITS, ledger=ledger)):
        pass


@pytest.mark.parametrize("while_starting", [False, True])
def test_the_guest_that_grows_past_the_limit_is_stopped(load, ledger, while_starting):
    grow = f"(drop (memory.grow (i32.const {90 * 16}))) {SPIN}"
    text = module(f"(func $grow {grow}) (start $grow)") if while_starting else module(body=grow)
    with ExitStack() as stack:
        stack.enter_context(closing(other := Guest("other", LIMITS, ledger=ledger)))
        stack.enter_context(closing(other.charge(60 * MIB)))
        with (
            pytest.raises(LimitExceeded, match=r"over 150 MiB together.*limits\.app_memory_mib"),
            load(text).instantiate(Guest("a", LIMITS, 60, ledger)) as instance,
        ):
            instance.call(*RUN)
        assert ledger.memory.held == 60 * MIB


@pytest.mark.parametrize(("pages", "is_kept"), [(16, True), (70 * 16, False)])
def test_no_large_instance_is_kept_spare(sandbox, load, pages, is_kept):
    with closing(Spares(sandbox, load(module().replace("16", str(pages))), LIMITS)) as spares:
        assert bool(spares._ready) == is_kept
