"""Guests that answer requests, as `wasi:http/incoming-handler`."""

import inspect
import math
import sys
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any, TypeVar

from wasmllm_sdk import _waiting, llm
from wasmllm_sdk._bindings import Ok
from wasmllm_sdk._bindings.imports import http_types
from wasmllm_sdk.http import _wire, _wsgi
from wasmllm_sdk.http._headers import Headers
from wasmllm_sdk.http._messages import HttpError, Request, Response

Answer = Callable[[Request], Response | Awaitable[Response]]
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

    It may be async. The response starts when the first piece of its body is ready. An exception
    before that becomes an error status; one after it cuts the stream.
    """
    _export(handle, vars(sys.modules[handle.__module__]))
    return handle


def serve(app: Callable[..., Any]) -> None:
    """At the top level of the app's module: make a WSGI or ASGI app the handler."""
    if not callable(app):
        raise TypeError(f"serve takes a WSGI or ASGI app, not {type(app).__name__}")
    if _is_asgi(app):
        from wasmllm_sdk.http import _asgi  # Only here, since it imports asyncio.

        _export(partial(_asgi.answer, app), sys._getframe(1).f_globals)
    else:
        _export(partial(_wsgi.answer, app), sys._getframe(1).f_globals)


def _is_asgi(app: Callable[..., Any]) -> bool:
    if inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__):
        return True
    try:
        inspect.signature(app).bind("environ", "start_response")
    except TypeError:
        return True
    return False


def _export(handle: Answer, module: dict[str, Any]) -> None:
    class IncomingHandler:
        def handle(
            self, request: http_types.IncomingRequest, outparam: http_types.ResponseOutparam
        ) -> None:
            try:
                _serve(handle, _Received(request), outparam)
            except BaseException as error:
                _log(error)  # Left to escape, it would reach the host as a bare trap.
            finally:
                sys.stdout.flush()

    # componentize-py looks for the export under this name, in the app's module.
    module["IncomingHandler"] = IncomingHandler


def _serve(handle: Answer, request: Request, outparam: http_types.ResponseOutparam) -> None:
    try:
        answer = handle(request)
    except Exception as error:
        answer = _failure(error)
    if inspect.iscoroutine(answer) or (isinstance(answer, Response) and answer._needs_loop):
        _waiting.run(_send_async(answer, request, outparam))
    else:
        _send(answer, request, outparam)


def _send(answer: object, request: Request, outparam: http_types.ResponseOutparam) -> None:
    try:
        response = _checked(answer)
        chunks = response.chunks()
        outgoing = _head(response, first := next(chunks, b""))
    except Exception as error:
        return _send(_failure(error), request, outparam)
    try:
        with _wire.writing(_begin(outgoing, outparam)) as write:
            write(first)
            for chunk in chunks:
                write(chunk)
    except Exception as error:
        _log_cut(error, request, response)
    response.close()


async def _send_async(
    answer: object, request: Request, outparam: http_types.ResponseOutparam
) -> None:
    """All in one task, since a time-out or a task group may span the pieces of a body."""
    try:
        response = _checked(await answer if inspect.iscoroutine(answer) else answer)
        chunks = aiter(response)
        outgoing = _head(response, first := await anext(chunks, b""))
    except Exception as error:
        return _send(_failure(error), request, outparam)
    try:
        with _wire.writing(_begin(outgoing, outparam)) as write:
            write(first)
            async for chunk in chunks:
                write(chunk)
    except Exception as error:
        _log_cut(error, request, response)
    await response._close_async()
    await _waiting.other_tasks()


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


def _checked(response: object) -> Response:
    if not isinstance(response, Response):
        raise TypeError(f"a handler returns an http.Response, not {type(response).__name__}")
    return response


def _head(response: Response, first: bytes) -> http_types.OutgoingResponse:
    if first:
        # Or a browser could take a user's text for a page.
        response.headers.setdefault("content-type", "text/plain; charset=utf-8")
    if not response.is_streamed:
        response.headers["content-length"] = str(len(first))
    outgoing = http_types.OutgoingResponse(_wire.host_headers(response.headers))
    if response.status != 200:
        outgoing.set_status_code(response.status)
    return outgoing


def _begin(
    outgoing: http_types.OutgoingResponse, outparam: http_types.ResponseOutparam
) -> http_types.OutgoingBody:
    body = outgoing.body()
    http_types.ResponseOutparam.set(outparam, Ok(outgoing))
    return body


def _failure(error: Exception) -> Response:
    status = error.status if isinstance(error, HttpError) else _STATUSES.get(type(error))
    if status is None:
        _log(error)
        return Response("The app failed; the host's log says why.\n", status=500)
    response = Response(f"{error}\n".encode(errors="replace"), status=status)
    if isinstance(error, llm.LlmError) and error.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    return response


def _log_cut(error: Exception, request: Request, response: Response) -> None:
    """Some responses give the length of a body that they leave out."""
    if isinstance(error, _wire.Incomplete) and (request.method == "HEAD" or response.status == 304):
        return
    if not isinstance(error, _wire.Disconnected):
        _log(error)


def _log(error: BaseException) -> None:
    if isinstance(error, llm.LlmError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.excepthook(type(error), error, error.__traceback__)
