"""Between our messages and the resources of wasi:http."""

import io
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from wasmllm_sdk import _waiting
from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import http_types, io_streams
from wasmllm_sdk.http._headers import Headers

Incoming = http_types.IncomingRequest | http_types.IncomingResponse

_CHUNK_BYTES = 64 << 10
# Compiled at import, which is kept in the component. What is cached later lasts for one request.
_WORD = re.compile("[A-Z][a-z]*")
HOSTS_OWN = frozenset(
    {
        "connection",
        "host",
        "http2-settings",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "transfer-encoding",
        "upgrade",
    }
)
"""They describe one connection, so the host writes them and refuses a guest's."""


class Disconnected(ConnectionError):
    """The other end takes no more of a body."""


class Stalled(ConnectionError):
    """The other end sent no more of a body in time."""


class Incomplete(ValueError):
    """A body ended short of its `content-length`."""


def read_headers(message: Incoming) -> Headers:
    with message.headers() as fields:
        return Headers((name, value.decode(errors="replace")) for name, value in fields.entries())


def host_headers(headers: Headers) -> http_types.Fields:
    entries = [(name, text.encode()) for name, text in headers.entries() if name not in HOSTS_OWN]
    try:
        return http_types.Fields.from_list(entries)
    except Err as failure:
        raise ValueError(f"the host refused a header ({describe(failure.value)})") from None


def read_body(message: Incoming) -> Iterator[bytes]:
    with message.consume() as body, body.stream() as stream:
        while (chunk := _read(stream)) is not None:
            yield chunk


async def read_body_async(message: Incoming) -> AsyncIterator[bytes]:
    with message.consume() as body, body.stream() as stream:
        while True:
            await _waiting.until_ready(stream.subscribe)
            if (chunk := _read(stream)) is None:
                return
            yield chunk


@contextmanager
def writing(body: http_types.OutgoingBody) -> Iterator[Callable[[bytes], None]]:
    """If the block raises, the body is dropped unfinished, and its reader sees a cut stream."""
    try:
        with body.write() as stream:
            yield partial(_write, stream)
    except BaseException:
        with body:
            raise
    try:
        http_types.OutgoingBody.finish(body, None)
    except Err as failure:
        raise Incomplete(f"the body is not complete ({describe(failure.value)})") from None


def as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Reader(chunks))


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(left), len(buffer))
        buffer[:size], self._left = left[:size], left[size:]
        return size

    def close(self) -> None:
        self._chunks = iter(())  # A generator ends with its last reference.
        super().close()


def describe(case: object) -> str:
    """`ErrorCode_ConnectionRefused()` as `connection refused`."""
    words = " ".join(_WORD.findall(type(case).__name__.partition("_")[2])).lower()
    detail = getattr(case, "value", None)
    return f"{words}: {detail}" if isinstance(detail, str) else words


def _read(stream: io_streams.InputStream) -> bytes | None:
    try:
        return stream.blocking_read(_CHUNK_BYTES)
    except Err as failure:
        if isinstance(failure.value, io_streams.StreamError_Closed):
            return None
        with failure.value.value as error:
            code = http_types.http_error_code(error)
            timed_out = isinstance(code, http_types.ErrorCode_ConnectionReadTimeout)
            kind = Stalled if timed_out else ConnectionError
            raise kind(f"the body was cut: {error.to_debug_string()}") from None


def _write(stream: io_streams.OutputStream, chunk: bytes) -> None:
    written = 0
    try:
        while written < len(chunk):
            if room := stream.check_write():
                stream.write(chunk[written : written + room])
                written += room
            else:
                stream.blocking_flush()
    except Err:
        raise Disconnected from None
