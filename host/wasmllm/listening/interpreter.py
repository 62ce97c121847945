"""Keeps Python itself from stalling a server's requests."""

import gc
import sys
import time

from wasmllm import allocator

_SWITCH_SECONDS = 0.00025
"""By default the event loop would wait 5 ms for the GIL behind a guest in a long host call."""
_COLLECTING_PART = 0.01
"""Of the time, for full collections. Every thread stands still during one."""
_NEVER = 1 << 30


def tune() -> None:
    """For the rest of the process's life, once its modules are loaded."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Or full collections would walk all the modules.
    gc.callbacks.append(Rationing())
    allocator.keep_little_free_memory()


class Rationing:
    """Puts off each full collection by as much as the last one's length calls for.

    The collector counts objects, so a caller that sends long lists could keep it running.
    """

    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._began = self._due = 0.0

    def __call__(self, phase: str, collection: dict[str, int]) -> None:
        if collection["generation"] < 2:
            if self._due and time.monotonic() >= self._due:
                self._due = 0.0
                gc.set_threshold(*self._usual)
        elif phase == "start":
            self._began = time.thread_time()
        else:
            self._due = time.monotonic() + (time.thread_time() - self._began) / _COLLECTING_PART
            gc.set_threshold(*self._usual[:2], _NEVER)
