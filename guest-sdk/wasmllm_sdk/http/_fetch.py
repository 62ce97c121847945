"""A guest's own requests."""

from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from wasmllm_sdk import _host, _waiting
from wasmllm_sdk._bindings import Err, Ok
from wasmllm_sdk._bindings.imports import http_outgoing_handler, http_types
from wasmllm_sdk.http import _wire
from wasmllm_sdk.http._headers import Fields
from wasmllm_sdk.http._messages import Body, Request, Response, split_url
from wasmllm_sdk.http._responses import to_json

_SCHEMES: dict[str, http_types.Scheme] = {
    "http": http_types.Scheme_Http(),
    "https": http_types.Scheme_Https(),
}
_MAX_SECONDS = 1e9
_ALLOWED_IN_URLS = "!$%&'()*+,/:;=?@[]"


class FetchError(ConnectionError):
    """A request was denied, or got no whole response. An error status is not one of these."""


class ConnectTimeout(FetchError, TimeoutError):
    """No connection was made in time."""


class ReadTimeout(FetchError, TimeoutError):
    """The server was silent for too long."""


def fetch(
    url: str,
    *,
    method: str | None = None,
    headers: Fields = (),
    body: Body | None = None,
    json: Any = None,
    timeout: float = 30.0,
) -> Response:
    """Ask one of the component's `allowed_outbound_hosts`; a path alone asks the app itself.

    The method is POST if there is a `body` or `json`, else GET. `timeout` bounds each wait, in
    seconds. The response's body streams, and redirects are not followed.
    """
    if json is not None:
        if body is not None:
            raise TypeError("give `body` or `json`, not both")
        body = to_json(json)
    if not 0 < timeout <= _MAX_SECONDS:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout}")
    method = _host.text(method or ("GET" if body is None else "POST"), "the method").upper()
    request = Request(
        method, _host.text(url, "the URL"), headers=headers, body=b"" if body is None else body
    )
    if json is not None:
        request.headers.setdefault("content-type", "application/json")
    if body is not None and not request.is_streamed:
        request.headers["content-length"] = str(len(request.body))
    return send(request, timeout)


def seconds(timeout: object) -> float:
    """A library's time-out. Where it has none, the request's own time still ends the wait."""
    if not isinstance(timeout, int | float):
        return _MAX_SECONDS
    return min(max(0, timeout), _MAX_SECONDS)


def _exception(code: http_types.ErrorCode) -> FetchError:
    if isinstance(code, http_types.ErrorCode_HttpRequestDenied):
        return FetchError(
            "the request was denied; add its host to the component's `allowed_outbound_hosts` "
            "in spin.toml"
        )
    kinds: dict[type, type[FetchError]] = {
        http_types.ErrorCode_ConnectionTimeout: ConnectTimeout,
        http_types.ErrorCode_ConnectionReadTimeout: ReadTimeout,
    }
    return kinds.get(type(code), FetchError)(f"the request failed: {_wire.describe(code)}")


def send(request: Request, timeout: float) -> Response:
    with _start(request, timeout) as future:
        with future.subscribe() as ready:
            ready.block()
        return _response(future)


async def send_async(request: Request, timeout: float) -> Response:
    if not _waiting.can_wait():
        return send(request, timeout)
    with _start(request, timeout) as future:
        await _waiting.until_ready(future.subscribe)
        return _response(future)


@_host.translating(_exception, "FakeFetch")
def _start(request: Request, timeout: float) -> http_types.FutureIncomingResponse:
    outgoing = _outgoing(request)
    body = outgoing.body()
    options = http_types.RequestOptions()
    options.set_connect_timeout(nanoseconds := int(timeout * 1e9))
    options.set_first_byte_timeout(nanoseconds)
    options.set_between_bytes_timeout(nanoseconds)
    future = http_outgoing_handler.handle(outgoing, options)
    # If the server takes no more, the response or its error says why.
    with suppress(_wire.Disconnected), _wire.writing(body) as write:
        for chunk in request.chunks():
            write(chunk)
    return future


def _response(future: http_types.FutureIncomingResponse) -> Response:
    outcome = future.get()
    assert isinstance(outcome, Ok)
    if isinstance(outcome.value, Err):
        raise _exception(outcome.value.value)
    incoming = outcome.value.value
    headers = _wire.read_headers(incoming)
    return Response(_Download(incoming), status=incoming.status(), headers=headers)


def _outgoing(request: Request) -> http_types.OutgoingRequest:
    scheme, authority, target = split_url(request.url)
    outgoing = http_types.OutgoingRequest(_wire.host_headers(request.headers))
    try:
        outgoing.set_method(http_types.Method_Other(request.method))
        outgoing.set_path_with_query(quote(target or "/", safe=_ALLOWED_IN_URLS))
        if scheme:
            outgoing.set_scheme(_SCHEMES[scheme])
            outgoing.set_authority(authority)
    except (Err, KeyError):
        raise ValueError("fetch needs a method such as GET, and an http or https URL") from None
    return outgoing


class _Download:
    """A response's body, to be read in one way or the other. Dropping it stops the transfer."""

    def __init__(self, incoming: http_types.IncomingResponse) -> None:
        self._chunks = _read(incoming)
        self._async_chunks: AsyncIterator[bytes] | None = _read_async(incoming)

    def __iter__(self) -> Iterator[bytes]:
        self._async_chunks = None
        return self._chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._async_chunks is not None:
            async for chunk in self._async_chunks:
                yield chunk

    def close(self) -> None:
        self._async_chunks = None
        self._chunks.close()


def _read(incoming: http_types.IncomingResponse) -> Generator[bytes, None, None]:
    with _reading(), incoming:
        yield from _wire.read_body(incoming)


async def _read_async(incoming: http_types.IncomingResponse) -> AsyncIterator[bytes]:
    with _reading():
        async for chunk in _wire.read_body_async(incoming):
            yield chunk


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        kind = ReadTimeout if isinstance(error, _wire.Stalled) else FetchError
        raise kind(str(error)) from None
