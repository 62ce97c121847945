"""A guest's own requests."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from wasmllm_sdk import _host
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
_ALLOWED_IN_URLS = "!$%&'()*+,/:;=?@[]"


class FetchError(ConnectionError):
    """A request was denied, or got no whole response. An error status is not one of these."""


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
    if not 0 < timeout <= 1e9:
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


def _exception(code: http_types.ErrorCode) -> FetchError:
    if isinstance(code, http_types.ErrorCode_HttpRequestDenied):
        return FetchError(
            "the request was denied; add its host to the component's `allowed_outbound_hosts` "
            "in spin.toml"
        )
    return FetchError(f"the request failed: {_wire.describe(code)}")


@_host.translating(_exception, "FakeFetch")
def send(request: Request, timeout: float) -> Response:
    outgoing = _outgoing(request)
    body = outgoing.body()
    options = http_types.RequestOptions()
    options.set_connect_timeout(nanoseconds := int(timeout * 1e9))
    options.set_first_byte_timeout(nanoseconds)
    options.set_between_bytes_timeout(nanoseconds)
    with http_outgoing_handler.handle(outgoing, options) as future:
        with suppress(_wire.Disconnected):  # The response or its error says why.
            _wire.write_body(body, request.chunks())
        with future.subscribe() as ready:
            ready.block()
        outcome = future.get()
    assert isinstance(outcome, Ok)
    if isinstance(outcome.value, Err):
        raise _exception(outcome.value.value)
    incoming = outcome.value.value
    headers = _wire.read_headers(incoming)
    return Response(_read(incoming), status=incoming.status(), headers=headers)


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


def _read(incoming: http_types.IncomingResponse) -> Iterator[bytes]:
    with incoming:
        try:
            yield from _wire.read_body(incoming)
        except ConnectionError as error:
            raise FetchError(str(error)) from None
