"""WASI preview 1, for core modules: the log, files and clocks of every guest, in the older form."""

import os
import struct
import time

from wasmllm.sandbox import PREVIEW_1, Err, Exit, Guest, Interface, Memory
from wasmllm.wasi.cli import Cli
from wasmllm.wasi.clocks import MonotonicClock, WallClock
from wasmllm.wasi.io import CHUNK_BYTES
from wasmllm.wasi.preview1.errors import ERRNO, errno
from wasmllm.wasi.preview1.files import MAX_BUFFERS, U32, U64, Files

_REALTIME, _MONOTONIC = 0, 1
_CLOCK = 0
_ABSOLUTE = 1
_SUBSCRIPTION = struct.Struct("<QB7xI4xQ8xH6x")
_EVENT = struct.Struct("<QHB5xQ8x")


class Preview1(Files):
    def __init__(self, guest: Guest, memory: Memory) -> None:
        super().__init__(guest, memory)
        self._cli: Cli = guest.host(Cli)

    @errno
    def args_get(self, pointers: int, text: int) -> None:
        self._put_strings(self._cli.get_arguments(), pointers, text)

    @errno
    def args_sizes_get(self, count: int, size: int) -> None:
        self._put_sizes(self._cli.get_arguments(), count, size)

    @errno
    def environ_get(self, pointers: int, text: int) -> None:
        self._put_strings(list(map("=".join, self._cli.get_environment())), pointers, text)

    @errno
    def environ_sizes_get(self, count: int, size: int) -> None:
        self._put_sizes(list(map("=".join, self._cli.get_environment())), count, size)

    @errno
    def clock_res_get(self, clock: int, out: int) -> None:
        _now(clock)
        source = self.guest.host(WallClock if clock == _REALTIME else MonotonicClock)
        self.memory.pack(U64, out, source.get_resolution())

    @errno
    def clock_time_get(self, clock: int, _precision: int, out: int) -> None:
        self.memory.pack(U64, out, _now(clock))

    @errno
    def random_get(self, buffer: int, size: int) -> None:
        self.memory.check(buffer, size)
        for start in range(0, size, CHUNK_BYTES):
            self.guest.pace()
            self.memory.write(buffer + start, os.urandom(min(CHUNK_BYTES, size - start)))

    @errno
    def poll_oneoff(self, subscriptions: int, events: int, count: int, out: int) -> None:
        """Every descriptor counts as ready: a read or a write waits by itself if it has to."""
        if not 0 < count <= MAX_BUFFERS:
            raise Err("invalid")
        listed = self.memory.read(subscriptions, count * _SUBSCRIPTION.size)
        now, awaited = time.monotonic(), []
        for token, kind, which, timeout, flags in _SUBSCRIPTION.iter_unpack(listed):
            if kind == _CLOCK:
                start = _now(which)
                due, error = now + (timeout - start * (flags & _ABSOLUTE)) / 1e9, 0
            else:
                due, error = now, 0 if which in self.table else ERRNO["bad-descriptor"]
            awaited.append((due, token, error, kind))
        self.guest.wait(lambda: False, min(awaited)[0])
        ready = [event for due, *event in awaited if due <= time.monotonic()]
        for index, event in enumerate(ready):
            self.memory.pack(_EVENT, events + index * _EVENT.size, *event, 1)
        self.memory.pack(U32, out, len(ready))

    def proc_exit(self, code: int) -> None:
        raise Exit(code)

    def proc_raise(self, _signal: int) -> int:
        return ERRNO["unsupported"]

    def sched_yield(self) -> int:
        return 0

    def sock_accept(self, number: int, *_: int) -> int:
        return ERRNO["not-socket" if number in self.table else "bad-descriptor"]

    sock_recv = sock_send = sock_shutdown = sock_accept

    def _put_strings(self, strings: list[str], pointers: int, text: int) -> None:
        for index, encoded in enumerate(map(_terminated, strings)):
            self.memory.write(text, encoded)
            self.memory.pack(U32, pointers + index * U32.size, text)
            text += len(encoded)

    def _put_sizes(self, strings: list[str], count: int, size: int) -> None:
        self.memory.pack(U32, count, len(strings))
        self.memory.pack(U32, size, sum(len(_terminated(each)) for each in strings))


def _terminated(text: str) -> bytes:
    return text.encode(errors="replace") + b"\0"


def _now(clock: int) -> int:
    if clock not in (_REALTIME, _MONOTONIC):
        raise Err("invalid")
    return time.time_ns() if clock == _REALTIME else time.monotonic_ns()


INTERFACE = Interface(PREVIEW_1, Preview1)
