"""wasi:clocks."""

import math
import time
from dataclasses import dataclass
from typing import Literal

from wasmllm.sandbox import Guest, Interface, Pending
from wasmllm.wasi.io import Pollable

_BILLION = 10**9


def datetime(nanoseconds: int) -> dict[str, int]:
    seconds, rest = divmod(max(0, nanoseconds), _BILLION)
    return {"seconds": seconds, "nanoseconds": rest}


def _resolution(clock: Literal["monotonic", "time"]) -> int:
    return math.ceil(time.get_clock_info(clock).resolution * _BILLION)


@dataclass(frozen=True)
class MonotonicClock:
    guest: Guest

    def now(self) -> int:
        return time.monotonic_ns()

    def resolution(self) -> int:
        return _resolution("monotonic")

    def subscribe_instant(self, when: int) -> Pollable:
        return Pollable(self.guest, due=when / _BILLION)

    def subscribe_duration(self, duration: int) -> Pollable:
        return self.subscribe_instant(self.now() + duration)

    def wait_until(self, when: int) -> Pending:
        return Pending(lambda: False, due=when / _BILLION)

    def wait_for(self, duration: int) -> Pending:
        return self.wait_until(self.now() + duration)

    get_resolution = resolution


class WallClock:
    def now(self) -> dict[str, int]:
        return datetime(time.time_ns())

    def resolution(self) -> dict[str, int]:
        return datetime(self.get_resolution())

    def get_resolution(self) -> int:
        return _resolution("time")


INTERFACES = (
    Interface("wasi:clocks/monotonic-clock@0.2.6", MonotonicClock),
    Interface("wasi:clocks/wall-clock@0.2.6", WallClock),
    Interface("wasi:clocks/monotonic-clock@0.3.0", MonotonicClock),
    Interface("wasi:clocks/system-clock@0.3.0", WallClock),
)
