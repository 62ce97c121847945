"""Copies to and from a guest's memory, of which the large ones go another way."""

import random

import pytest

from wasmllm.sandbox import Trap
from wasmllm.sandbox.core.memory import Memory


@pytest.mark.parametrize("size", [0, 1 << 20, (1 << 20) + 1])
def test_a_copy_has_its_own_bytes_and_no_others(size):
    raw, data = bytearray(size + 5), random.Random(0).randbytes(size)
    memory = Memory(lambda: memoryview(raw))
    memory.write(3, data)
    assert raw == bytes(3) + data + bytes(2)
    assert memory.read(3, size) == data
    with pytest.raises(Trap):
        memory.write(6, data)
    with pytest.raises(Trap):
        memory.read(6, size)
