"""wasi:io: pollables, and the rules that all streams share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from wasmllm.sandbox import Err, Guest, Interface, Trap, Variant

CHUNK_BYTES = 64 << 10
"""The most that one read or write moves. A component that runs whole pays 80 bytes for each."""


@dataclass(frozen=True)
class StreamFailure:
    message: str
    filesystem_code: str | None = None
    http_code: Variant | None = None

    def to_debug_string(self) -> str:
        return self.message


def stream_error(failure: StreamFailure | None = None) -> Err:
    return Err("closed" if failure is None else Variant("last-operation-failed", failure))


@dataclass(frozen=True)
class Pollable:
    """Ready when `condition` holds, or from the time `due` on."""

    guest: Guest
    condition: Callable[[], bool] = lambda: False
    due: float = math.inf

    def ready(self) -> bool:
        return self.condition() or time.monotonic() >= self.due

    def block(self) -> None:
        self.guest.wait(self.condition, self.due)


@dataclass(frozen=True)
class Poll:
    guest: Guest

    def poll(self, pollables: list[Pollable]) -> list[int]:
        if not pollables:
            raise Trap("it polled an empty list, which would wait for ever")
        # Whoever wakes the guest, the event loop too, waits while it looks. Handles are few, but a
        # list can name each a million times.
        distinct = {id(pollable): pollable for pollable in pollables}
        due = min(pollable.due for pollable in distinct.values())
        self.guest.wait(lambda: any(pollable.condition() for pollable in distinct.values()), due)
        ready = {key for key, pollable in distinct.items() if pollable.ready()}
        return [index for index, pollable in enumerate(pollables) if id(pollable) in ready]


class InputStream:
    """As it stands, a stream that has ended. Others override `readable` and `take`."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest

    def readable(self) -> bool:
        """Whether `take` has bytes, an end or an error to give."""
        return True

    def take(self, size: int) -> bytes:
        raise stream_error()

    def read(self, size: int) -> bytes:
        return self.take(min(size, CHUNK_BYTES))

    def blocking_read(self, size: int) -> bytes:
        self.guest.wait(self.readable)
        return self.read(size)

    def skip(self, size: int) -> int:
        return len(self.read(size))

    def blocking_skip(self, size: int) -> int:
        return len(self.blocking_read(size))

    def subscribe(self) -> Pollable:
        return Pollable(self.guest, self.readable)

    def close(self) -> None:
        """Most hold nothing."""


class OutputStream(ABC):
    """Whatever is written goes on to its reader at once, so a flush has nothing to wait for."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest

    @abstractmethod
    def room(self) -> int:
        """How many bytes `put` can take now; raises `stream_error()` if it never will."""

    @abstractmethod
    def put(self, data: bytes) -> None: ...

    def check_write(self) -> int:
        return min(self.room(), CHUNK_BYTES)

    def write(self, contents: bytes) -> None:
        self._permit(len(contents))
        self.put(contents)

    def write_zeroes(self, size: int) -> None:
        self._permit(size)
        self.put(bytes(size))

    def blocking_write_and_flush(self, contents: bytes) -> None:
        written = 0
        while written < len(contents):
            size = self._wait_for_room()
            self.put(contents[written : written + size])
            written += size

    def blocking_write_zeroes_and_flush(self, size: int) -> None:
        while size:
            self.guest.pace()
            zeroes = min(size, self._wait_for_room())
            self.put(bytes(zeroes))
            size -= zeroes

    def flush(self) -> None:
        self.room()

    def blocking_flush(self) -> None:
        self._wait_for_room()

    def splice(self, source: InputStream, size: int) -> int:
        data = source.read(min(size, self.check_write()))
        self.put(data)
        return len(data)

    def blocking_splice(self, source: InputStream, size: int) -> int:
        self._wait_for_room()
        self.guest.wait(source.readable)
        return self.splice(source, size)

    def subscribe(self) -> Pollable:
        return Pollable(self.guest, self._writable)

    def _writable(self) -> bool:
        try:
            return self.room() > 0
        except Err:
            return True

    def _wait_for_room(self) -> int:
        self.guest.wait(self._writable)
        return self.check_write()

    def _permit(self, size: int) -> None:
        if size > (permitted := self.check_write()):
            raise Trap(f"it wrote {size} bytes to a stream whose check-write allowed {permitted}")


INTERFACES = (
    Interface("wasi:io/error@0.2.6", resources={"error": StreamFailure}),
    Interface("wasi:io/poll@0.2.6", Poll, {"pollable": Pollable}),
    Interface(
        "wasi:io/streams@0.2.6",
        resources={"input-stream": InputStream, "output-stream": OutputStream},
    ),
)
