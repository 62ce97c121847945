import gc
import time

from wasmllm.listening.interpreter import Rationing


def test_a_long_full_collection_puts_off_the_next_but_not_for_ever(monkeypatch):
    usual, now, full = gc.get_threshold(), 0.0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(time, "thread_time", lambda: now)

    def take_a_second(phase, collection):
        nonlocal now
        if (phase, collection["generation"]) == ("start", 2):
            full.append(now := now + 1)

    def fill():
        return [[] for _ in range(400_000)]

    gc.callbacks.extend([Rationing(), take_a_second])
    gc.freeze()
    try:
        gc.collect()
        fill()
        assert full == [1]
        now += 100
        fill()
        assert full == [1, 102]
    finally:
        del gc.callbacks[-2:]
        gc.unfreeze()
        gc.set_threshold(*usual)
