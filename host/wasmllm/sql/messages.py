"""What the host and a SQL worker say to each other. Never pickles: a worker runs hostile input."""

import socket
from typing import Any, Generic, Literal, TypeVar

import msgspec

from wasmllm.sql.connection import Busy, Full, Row, StateError

T = TypeVar("T")

_HEAD_BYTES = 8
_READ_BYTES = 64 << 10


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Execute(_Message, frozen=True):
    connection: int
    path: bytes
    """What to open, if the connection's number is new."""
    statement: str
    parameters: list[Any]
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


FailureKind = Literal["busy", "full", "other"]
FAILURES: dict[FailureKind, type[StateError]] = {"busy": Busy, "full": Full, "other": StateError}


class Executed(_Message, frozen=True):
    columns: list[str]
    rows: list[Row]
    failure: tuple[FailureKind, str] | None
    is_writing: bool
    heap_bytes: int
    peak_heap_bytes: int
    temporary_bytes: int


Command = Execute | Close | Verdict
Report = Started | WantsDisk | Executed


class Channel(Generic[T]):
    """Raises `EOFError` once the other end has gone, or has said what it never would."""

    def __init__(self, end: socket.socket, decoder: msgspec.msgpack.Decoder[T], most: int) -> None:
        self.socket = end
        self.largest = 0
        """The size of the largest message so far, in either direction."""
        self._received = bytearray()
        self._decoder, self._most = decoder, most

    def send(self, message: _Message) -> None:
        data = bytearray(_HEAD_BYTES)
        msgspec.msgpack.Encoder().encode_into(message, data, _HEAD_BYTES)
        data[:_HEAD_BYTES] = (len(data) - _HEAD_BYTES).to_bytes(_HEAD_BYTES)
        self.largest = max(self.largest, len(data))
        self.socket.sendall(data)

    def receive(self) -> T:
        """After a `TimeoutError` of the socket's, it can be called again."""
        self._fill(_HEAD_BYTES)
        size = int.from_bytes(self._received[:_HEAD_BYTES])
        if size > self._most:
            raise EOFError
        self.largest = max(self.largest, size)
        self._fill(end := _HEAD_BYTES + size)
        received, self._received = self._received, self._received[end:]
        try:
            return self._decoder.decode(memoryview(received)[_HEAD_BYTES:end])
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise EOFError from None

    def close(self) -> None:
        self.socket.close()

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            if not (data := self.socket.recv(_READ_BYTES)):
                raise EOFError
            self._received += data
