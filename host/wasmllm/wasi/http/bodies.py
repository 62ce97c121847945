"""The guest's ends of a pipe."""

from collections.abc import Callable

from wasmllm.sandbox import Err, Guest, Ok, Trap
from wasmllm.wasi.http.errors import HttpError
from wasmllm.wasi.http.pipe import CAPACITY, Pipe
from wasmllm.wasi.io import InputStream, OutputStream, Pollable, StreamFailure, stream_error


def _failed(error: HttpError) -> Err:
    return stream_error(StreamFailure(str(error), http_code=error.code))


class _BodyReader(InputStream):
    def __init__(self, guest: Guest, pipe: Pipe) -> None:
        super().__init__(guest)
        self.open = True
        self._pipe = pipe
        self._failed = False

    def readable(self) -> bool:
        return self._pipe.readable()

    def take(self, size: int) -> bytes:
        if not self._pipe.exhausted():
            return self._pipe.take(size)
        if self._pipe.error and not self._failed:
            self._failed = True
            raise _failed(self._pipe.error)
        raise stream_error()

    def close(self) -> None:
        self.open = False


class HeldBody(InputStream):
    """A whole body, for interfaces that do not stream. Raises `HttpError` if it is cut short."""

    def __init__(self, guest: Guest, pipe: Pipe) -> None:
        super().__init__(guest)
        self.data = bytearray()
        self._charge = guest.charge()
        self._taken = 0
        while not pipe.exhausted():
            guest.wait(pipe.readable)
            chunk = pipe.take(CAPACITY)
            self._charge.resize(len(self.data) + len(chunk))
            self.data += chunk
        if pipe.error:
            raise HttpError(*pipe.error.code)

    def take(self, size: int) -> bytes:
        if self._taken == len(self.data):
            raise stream_error()
        data = memoryview(self.data)[self._taken : self._taken + size].tobytes()
        self._taken += len(data)
        return data


class IncomingBody:
    def __init__(self, guest: Guest, pipe: Pipe, stop: Callable[[], object]) -> None:
        """`stop` ends the transfer, when the guest wants no more of it."""
        self._guest = guest
        self._pipe = pipe
        self._stop = stop
        self._reader: _BodyReader | None = None

    def stream(self) -> InputStream:
        if self._reader:
            raise Err
        self._reader = _BodyReader(self._guest, self._pipe)
        return self._reader

    def finish(self) -> "FutureTrailers":
        if self._reader and self._reader.open:
            raise Trap("it finished an incoming body before dropping the body's stream")
        self._pipe.abandon()
        return FutureTrailers(self._guest, self._pipe, self._stop)

    def close(self) -> None:
        self._stop()


class FutureTrailers:
    """Says how a body ended. Neither the HTTP server nor the client passes trailers on."""

    def __init__(self, guest: Guest, pipe: Pipe, stop: Callable[[], object]) -> None:
        self._guest = guest
        self._pipe = pipe
        self._taken = False
        self.close = stop

    def subscribe(self) -> Pollable:
        return Pollable(self._guest, lambda: self._pipe.ended)

    def ending(self) -> Ok | Err | None:
        if not self._pipe.ended:
            return None
        return Err(self._pipe.error.code) if self._pipe.error else Ok()

    def get(self) -> Ok | Err | None:
        if not self._pipe.ended:
            return None
        if self._taken:
            return Err()
        self._taken = True
        return Ok(self.ending())


class _BodyWriter(OutputStream):
    def __init__(self, guest: Guest, pipe: Pipe, limit: int, size_error: str) -> None:
        super().__init__(guest)
        self.open = True
        self.written = 0
        self._pipe = pipe
        self._limit = limit
        self._size_error = size_error

    def room(self) -> int:
        if self._pipe.ended:
            raise stream_error()
        return self._pipe.room()

    def put(self, data: bytes) -> None:
        self.written += len(data)
        if self.written > self._limit:
            raise _failed(self._pipe.overflow(self._size_error, self.written))
        self._pipe.put(data)

    def close(self) -> None:
        self.open = False


class OutgoingBody:
    def __init__(self, guest: Guest, pipe: Pipe, length: int | None, size_error: str) -> None:
        limit = guest.limits.response_body_mib << 20
        self._pipe = pipe
        self._length = length
        self._size_error = size_error
        self._writer = _BodyWriter(
            guest, pipe, limit if length is None else min(length, limit), size_error
        )
        self._lent = False

    def write(self) -> OutputStream:
        if self._lent:
            raise Err
        self._lent = True
        return self._writer

    def finish(self) -> None:
        if self._lent and self._writer.open:
            raise Trap("it finished an outgoing body before dropping the body's stream")
        written = self._writer.written
        complete = self._length in (None, written)
        self._pipe.end(None if complete else HttpError(self._size_error, written))
        if not complete or self._pipe.error:
            raise Err(HttpError(self._size_error, written).code)

    def close(self) -> None:
        self._pipe.end(HttpError("internal-error", "the body was dropped before it was finished"))
