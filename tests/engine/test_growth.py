"""What a grammar takes while it is followed counts against its request and its tenant."""

import gc
import mmap
import sys

import numpy as np
import pytest

from tests.support.engines import Driver, request
from tests.support.stand_ins import VOCABULARY, stand_in
from wasmllm.engine import growth
from wasmllm.errors import ErrorKind, InferenceError
from wasmllm.inference import Regex

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts by thread")


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    monkeypatch.setattr(growth, "REQUEST_MIB", 12)
    monkeypatch.setattr(growth, "TENANT_MIB", 20)


def touched(meter, mib):
    with meter:
        memory = mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)
    return memory


def test_a_tenants_requests_count_together_until_they_end():
    memory = growth.GrammarMemory()
    meters = [memory.meter(tenant) for tenant in "aab"]
    held = [touched(meter, 8) for meter in meters]
    with pytest.raises(InferenceError, match="over 20 MiB") as refusal:
        touched(memory.meter("a"), 8)
    assert refusal.value.kind is ErrorKind.QUOTA
    del meters[0], held[0]
    touched(memory.meter("a"), 8)


def test_memory_that_is_given_back_at_once_does_not_add_up():
    meter = growth.GrammarMemory().meter("a")
    for _ in range(20):
        with meter:
            touched(growth.GrammarMemory().meter("other"), 2).close()


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
def test_a_grammar_that_grows_with_each_token_fails_alone_and_is_freed_at_once():
    model = stand_in(lambda tokens: np.zeros(VOCABULARY))
    driver = Driver(model, max_total_tokens=4096)
    growing = Regex(r"[a-z ]*[a-m][a-z ]{90000}\x00")
    greedy = driver.submit(request(tenant="a", constraint=growing, seed=0))
    plain = driver.submit(request(tenant="a", constraint=Regex("[a-z ]{9}"), seed=0))
    driver.finish()
    assert "may take: 12 MiB of memory" in driver.endings[greedy].message
    assert len(driver.result(plain).text) == 9
    assert not driver.engine._intake._grammar_memory._accounts
