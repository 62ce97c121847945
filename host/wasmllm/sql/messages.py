"""What the host and a SQL worker say to each other. Never pickles: a worker runs hostile input."""

import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeVar

import msgspec

from wasmllm.sql.connection import Busy, Full, FullLog, Row, StateError

T = TypeVar("T")

_HEAD = struct.Struct("Q")
_HEAD_BYTES = _HEAD.size
_READ_BYTES = 64 << 10
_BATCH_VALUES = 4096
"""Decoding holds the GIL, for under a millisecond with so many small values."""
_ROWS = msgspec.msgpack.Decoder(list[Row])


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Execute(_Message, frozen=True):
    connection: int
    path: bytes
    """What to open, if the connection's number is new."""
    statement: str
    parameters: Sequence[Any]
    heap_limit: int


class Close(_Message, frozen=True):
    """It gets no reply."""

    connection: int


class Verdict(_Message, frozen=True):
    granted: bool


class Started(_Message, frozen=True):
    pid: int


class WantsDisk(_Message, frozen=True):
    """In the middle of a statement, which waits for the `Verdict`."""

    temporary_bytes: int


FailureKind = Literal["log", "busy", "full", "other"]
FAILURES: dict[FailureKind, type[StateError]] = {
    "log": FullLog,
    "busy": Busy,
    "full": Full,
    "other": StateError,
}


class Executed(_Message, frozen=True):
    columns: list[str]
    rows: list[Row]
    later_batches: list[msgspec.Raw]
    failure: tuple[FailureKind, str] | None
    is_writing: bool
    heap_bytes: int
    peak_heap_bytes: int
    temporary_bytes: int


Command = Execute | Close | Verdict
Report = Started | WantsDisk | Executed


def in_batches(rows: list[Row]) -> tuple[list[Row], list[msgspec.Raw]]:
    """The first rows as they are, and the rest for `read_batch`."""
    step = _BATCH_VALUES // max(1, len(rows[0])) if rows else 1  # A pragma's rows can be empty.
    later = (rows[start : start + step] for start in range(step, len(rows), step))
    return rows[:step], [msgspec.Raw(msgspec.msgpack.encode(batch)) for batch in later]


def read_batch(batch: msgspec.Raw) -> list[Row]:
    return _decoded(_ROWS, batch)


def _decoded(decoder: msgspec.msgpack.Decoder[T], data: msgspec.Raw | memoryview) -> T:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise EOFError from None


class Channel(Generic[T]):
    """Raises `EOFError` once the other end has gone, or has said what it never would."""

    def __init__(self, end: socket.socket, decoder: msgspec.msgpack.Decoder[T], most: int) -> None:
        self.socket = end
        self.largest = 0
        """The size of the largest message so far, in either direction."""
        self._received = b""
        self._encode, self._decoder = msgspec.msgpack.Encoder().encode_into, decoder
        self._most = most

    def tick_every(self, seconds: float) -> None:
        """From now on, `send` and `receive` call their `tick` when they have waited this long."""
        # Python's own time-outs would add a call of poll, and a change of the GIL, to each.
        interval = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, message: _Message, tick: Callable[[], object] = bool) -> None:
        data = bytearray()
        self._encode(message, data, _HEAD_BYTES)
        _HEAD.pack_into(data, 0, len(data) - _HEAD_BYTES)
        if len(data) > self.largest:
            self.largest = len(data)
        rest: bytearray | memoryview = data
        while True:
            try:
                if (sent := self.socket.send(rest)) == len(rest):
                    return
                rest = memoryview(rest)[sent:]
            except BlockingIOError:
                pass
            tick()

    def receive(self, tick: Callable[[], object] = bool) -> T:
        data: bytes | bytearray = self._received
        while len(data) < _HEAD_BYTES:
            data += self._read(tick)
        [size] = _HEAD.unpack_from(data)
        if size > self._most:
            raise EOFError
        if size > self.largest:
            self.largest = size
        if len(data) < (end := _HEAD_BYTES + size):
            data = bytearray(data)
            while len(data) < end:
                data += self._read(tick)
        self._received = bytes(data[end:])
        return _decoded(self._decoder, memoryview(data)[_HEAD_BYTES:end])

    def close(self) -> None:
        self.socket.close()

    def _read(self, tick: Callable[[], object]) -> bytes:
        while True:
            try:
                if data := self.socket.recv(_READ_BYTES):
                    return data
                raise EOFError
            except BlockingIOError:
                pass
            tick()
