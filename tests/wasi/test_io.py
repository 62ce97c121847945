from wasmllm.sandbox import Guest
from wasmllm.wasi.io import Poll, Pollable


def test_a_pollable_that_is_listed_many_times_is_asked_as_if_listed_once():
    """It is asked under a lock that the event loop needs."""
    guest, asked = Guest("test"), []
    idle, ready = Pollable(guest, lambda: asked.append(1)), Pollable(guest, lambda: True)
    assert Poll(guest).poll([*[idle] * 1000, ready, idle, ready]) == [1000, 1002]
    assert len(asked) == 2
