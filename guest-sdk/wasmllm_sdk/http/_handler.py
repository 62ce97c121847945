"""Guests that answer requests, as `wasi:http/incoming-handler`."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cached_property
from typing import TypeVar

from wasmllm_sdk import llm
from wasmllm_sdk._bindings import Ok
from wasmllm_sdk._bindings.imports import http_types
from wasmllm_sdk.http import _wire
from wasmllm_sdk.http._headers import Headers
from wasmllm_sdk.http._messages import HttpError, Request, Response

Answer = Callable[[Request], Response]
Handle = TypeVar("Handle", bound=Answer)

_STATUSES: dict[type[Exception], int] = {
    llm.InvalidInputError: 400,
    llm.TooLongError: 413,
    llm.QuotaError: 429,
    llm.OverloadedError: 503,
    llm.TimedOutError: 504,
}
"""The model's errors that a client can do something about."""


def handler(handle: Handle) -> Handle:
    """Make `handle` what `wasmllm up` calls for a request. It stays an ordinary function.

    The response starts when the first piece of its body is ready. An exception before that becomes
    an error status; one after it cuts the stream.
    """

    class IncomingHandler:
        def handle(
            self, request: http_types.IncomingRequest, outparam: http_types.ResponseOutparam
        ) -> None:
            try:
                _serve(handle, request, outparam)
            except _wire.Disconnected:
                pass
            except BaseException as error:
                _log(error)  # Left to escape, it would reach the host as a bare trap.
            finally:
                sys.stdout.flush()

    # componentize-py looks for the export under this name, in the app's module.
    vars(sys.modules[handle.__module__])["IncomingHandler"] = IncomingHandler
    return handle


def _serve(
    handle: Answer, incoming: http_types.IncomingRequest, outparam: http_types.ResponseOutparam
) -> None:
    try:
        response = handle(_Received(incoming))
        if not isinstance(response, Response):
            raise TypeError(f"a handler returns an http.Response, not {type(response).__name__}")
        outgoing, chunks = _begin(response)
    except Exception as error:
        response = _failure(error)
        outgoing, chunks = _begin(response)
    with closing(response):
        body = outgoing.body()
        http_types.ResponseOutparam.set(outparam, Ok(outgoing))
        _wire.write_body(body, chunks)


class _Received(Request):
    """Each part crosses from the host only if the app reads it."""

    def __init__(self, incoming: http_types.IncomingRequest) -> None:
        super().__init__("", "", body=_wire.read_body(incoming))
        self._incoming = incoming
        del self.method, self.url, self.headers

    @cached_property
    def method(self) -> str:  # type: ignore[override]
        return _name(self._incoming.method())

    @cached_property
    def url(self) -> str:  # type: ignore[override]
        if (scheme := self._incoming.scheme()) and (authority := self._incoming.authority()):
            return f"{_name(scheme).lower()}://{authority}{self._target}"
        return self._target

    @cached_property
    def headers(self) -> Headers:  # type: ignore[override]
        return _wire.read_headers(self._incoming)

    @cached_property
    def _target(self) -> str:
        return (self._incoming.path_with_query() or "/").partition("#")[0]


def _name(case: http_types.Method | http_types.Scheme) -> str:
    return getattr(case, "value", None) or type(case).__name__.partition("_")[2].upper()


def _begin(response: Response) -> tuple[http_types.OutgoingResponse, Iterable[bytes]]:
    chunks = response.chunks()
    first = next(chunks, b"")
    if first:
        # Or a browser could take a user's text for a page.
        response.headers.setdefault("content-type", "text/plain; charset=utf-8")
    if not response.is_streamed:
        response.headers["content-length"] = str(len(first))
    outgoing = http_types.OutgoingResponse(_wire.host_headers(response.headers))
    if response.status != 200:
        outgoing.set_status_code(response.status)
    return outgoing, itertools.chain((first,), chunks)


def _failure(error: Exception) -> Response:
    status = error.status if isinstance(error, HttpError) else _STATUSES.get(type(error))
    if status is None:
        _log(error)
        return Response("The app failed; the host's log says why.\n", status=500)
    response = Response(f"{error}\n".encode(errors="replace"), status=status)
    if isinstance(error, llm.LlmError) and error.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    return response


def _log(error: BaseException) -> None:
    if isinstance(error, llm.LlmError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.excepthook(type(error), error, error.__traceback__)
