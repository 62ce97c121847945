"""Between our messages and the resources of wasi:http."""

import re
from collections.abc import Iterable, Iterator

from wasmllm_sdk._bindings import Err
from wasmllm_sdk._bindings.imports import http_types, io_streams
from wasmllm_sdk.http._headers import Headers

Incoming = http_types.IncomingRequest | http_types.IncomingResponse

_CHUNK_BYTES = 64 << 10
# Compiled at import, which is kept in the component. What is cached later lasts for one request.
_WORD = re.compile("[A-Z][a-z]*")
_HOSTS_OWN = frozenset(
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


def read_headers(message: Incoming) -> Headers:
    with message.headers() as fields:
        return Headers((name, value.decode(errors="replace")) for name, value in fields.entries())


def host_headers(headers: Headers) -> http_types.Fields:
    entries = [(name, text.encode()) for name, text in headers.entries() if name not in _HOSTS_OWN]
    try:
        return http_types.Fields.from_list(entries)
    except Err as failure:
        raise ValueError(f"the host refused a header ({describe(failure.value)})") from None


def read_body(message: Incoming) -> Iterator[bytes]:
    with message.consume() as body, body.stream() as stream:
        while True:
            try:
                chunk = stream.blocking_read(_CHUNK_BYTES)
            except Err as failure:
                if isinstance(failure.value, io_streams.StreamError_Closed):
                    return
                with failure.value.value as error:
                    raise ConnectionError(f"the body was cut: {error.to_debug_string()}") from None
            yield chunk


def write_body(body: http_types.OutgoingBody, chunks: Iterable[bytes]) -> None:
    """If `chunks` raises, the body is dropped unfinished, and its reader sees a cut stream."""
    try:
        with body.write() as stream:
            for chunk in chunks:
                _write(stream, chunk)
    except BaseException:
        with body:
            raise
    try:
        http_types.OutgoingBody.finish(body, None)
    except Err as failure:
        raise ValueError(f"the body is not complete ({describe(failure.value)})") from None


def describe(case: object) -> str:
    """`ErrorCode_ConnectionRefused()` as `connection refused`."""
    words = " ".join(_WORD.findall(type(case).__name__.partition("_")[2])).lower()
    detail = getattr(case, "value", None)
    return f"{words}: {detail}" if isinstance(detail, str) else words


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
