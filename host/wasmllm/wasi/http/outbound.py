"""A guest's own requests. They run on an event loop, so a guest can have several under way."""

import logging
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from functools import partial

import httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from wasmllm.connecting import HandshakeGuard
from wasmllm.sandbox import Err, Guest, LimitExceeded, Ok
from wasmllm.wasi.http.bodies import HeldBody
from wasmllm.wasi.http.errors import HttpError
from wasmllm.wasi.http.fields import TOKEN, Entry, Fields, is_among, received
from wasmllm.wasi.http.messages import IncomingResponse, OutgoingRequest, RequestOptions
from wasmllm.wasi.http.pipe import Pipe
from wasmllm.wasi.io import Pollable

logger = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 32
_SELF = ("", "self.alt")
"""The hosts by which Spin's SDKs mean the app itself."""
CHAINED = ".spin.internal"
"""After a component's id, it names that component of the same app."""
_ERROR_CODES: dict[type[BaseException], str] = {
    ssl.SSLCertVerificationError: "TLS-certificate-error",
    ssl.SSLError: "TLS-protocol-error",
    socket.gaierror: "destination-not-found",
    httpx.ConnectTimeout: "connection-timeout",
    httpx.ReadTimeout: "connection-read-timeout",
    httpx.ConnectError: "connection-refused",
    httpx.NetworkError: "connection-terminated",
    httpx.ProtocolError: "HTTP-protocol-error",
}


@dataclass(frozen=True)
class Origin:
    """How an app reaches its own routes. A trigger that knows provides the guest with one."""

    authority: str
    signature: bytes
    """Follows the name in the Host header, and tells the trigger who is asking."""


class Network:
    """One app's connections, and the event loop that serves them. Apps share neither.

    A bare transport follows no redirect, keeps no cookie and decodes no body: all that is left to
    the guest, whose every request is then checked.
    """

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._lock = threading.Lock()
        self._opened: tuple[BlockingPortal, httpx.AsyncHTTPTransport] | None = None

    def start(
        self, transfer: Callable[[httpx.AsyncHTTPTransport], Awaitable[None]]
    ) -> Future[None]:
        with self._lock:  # On first use, since loading certificates is slow.
            portal, transport = self._opened = self._opened or self._open()
        return portal.start_task_soon(transfer, transport)

    def _open(self) -> tuple[BlockingPortal, httpx.AsyncHTTPTransport]:
        limits = httpx.Limits(max_keepalive_connections=_IDLE_CONNECTIONS)
        transport = httpx.AsyncHTTPTransport(limits=limits)
        loop = start_blocking_portal(backend_options={"use_uvloop": True})
        portal = self._resources.enter_context(loop)
        self._resources.callback(portal.call, transport.aclose)
        return portal, transport


class FutureResponse:
    def __init__(self, guest: Guest, upload: Pipe | bytes) -> None:
        self.upload = upload
        self.pipe = Pipe(guest)
        self.head: tuple[int, Fields] | None = None
        self.task: Future[None] = Future()
        self._guest = guest
        self._taken = False

    def ready(self) -> bool:
        return self.head is not None or self.pipe.ended

    def subscribe(self) -> Pollable:
        return Pollable(self._guest, self.ready)

    def get(self) -> Ok | Err | None:
        if not self.ready():
            return None
        if self._taken:
            return Err()
        self._taken = True
        if self.head is None:
            return Ok(Err(self.pipe.error and self.pipe.error.code))
        return Ok(Ok(IncomingResponse(self._guest, *self.head, self.pipe, self.stop)))

    def stop(self) -> None:
        if not self.pipe.ended:  # Anyio logs an error if a task is cancelled just as it returns.
            self.task.cancel()
        self.end(HttpError("connection-terminated"))

    def end(self, error: HttpError | None = None) -> None:
        self.pipe.end(error)
        if isinstance(self.upload, Pipe):
            self.upload.abandon()

    def close(self) -> None:
        if not self._taken:
            self.stop()


class Outbound:
    def __init__(
        self, guest: Guest, network: Network, allows: Callable[[httpx.URL], bool], allows_self: bool
    ) -> None:
        self._guest = guest
        self._network = network
        self._allows = allows
        self._allows_self = allows_self
        self._origin: Origin | None = guest.hosts.get(Origin)
        self._under_way: list[FutureResponse] = []
        self._denied = self._ran_out = False

    def handle(self, request: OutgoingRequest, options: RequestOptions | None) -> FutureResponse:
        method, scheme, path = request.method(), request.scheme(), request.path_with_query() or "/"
        try:
            if not path.startswith(("/", "?")):
                raise HttpError("HTTP-request-URI-invalid")
            scheme_name = (scheme.value or scheme.case).lower() if scheme else "https"
            url = f"{scheme_name}://{request.authority() or ''}{path}"
            name = method.value or method.case.upper()
            body = b"" if request.pipe is None else request.pipe
            return self._start(name, url, request.fields, body, options or RequestOptions())
        except HttpError:
            request.close()
            raise

    def fetch(
        self, method: str, url: str, headers: Iterable[Entry], body: bytes
    ) -> tuple[int, list[Entry], bytes]:
        """A whole exchange at once, for interfaces that do not stream. Raises `HttpError`."""
        entries = [x for x in headers if not is_among(x[0], ("host", "content-length"))]
        try:
            fields = Fields.checked(self._guest, entries)
        except Err as error:
            raise HttpError("internal-error", f"a header is {error.value}") from None
        future = self._start(method, url, fields, body, RequestOptions())
        try:
            content = HeldBody(self._guest, future.pipe)
        finally:
            future.stop()
        if future.head is None:
            raise HttpError("HTTP-response-incomplete")
        return future.head[0], future.head[1].entries(), bytes(content.data)

    def close(self) -> None:
        for future in self._under_way:
            future.stop()

    def _start(
        self, method: str, url: str, fields: Fields, body: Pipe | bytes, options: RequestOptions
    ) -> FutureResponse:
        if not TOKEN.fullmatch(method):
            raise HttpError("HTTP-request-method-invalid")
        target, host = self._destination(url)
        self._under_way = [future for future in self._under_way if not future.pipe.ended]
        if len(self._under_way) >= self._guest.limits.max_outbound_requests:
            raise HttpError("connection-limit-reached")
        request = httpx.Request(
            method, target, headers=[(b"host", host), *fields.on_the_wire()], stream=_Content(body)
        )
        future = FutureResponse(self._guest, body)
        future.task = self._network.start(partial(self._transfer, request, options, future))
        self._under_way.append(future)
        return future

    def _destination(self, text: str) -> tuple[httpx.URL, bytes]:
        """The URL that is checked is the very object that is sent, so no two parsers can differ."""
        try:
            url = httpx.URL(text)
            valid = url.scheme in ("http", "https", "") and (url.port or 0) < 1 << 16
            host, origin = url.host, self._origin
        except (httpx.InvalidURL, UnicodeError):
            valid = False
        if not valid or url.userinfo or (host and not url.scheme):
            raise HttpError("HTTP-request-URI-invalid")
        allowed = self._allows_self if host in _SELF else self._allows(url)
        if allowed and host not in _SELF and not host.endswith(CHAINED):
            return url, url.netloc
        if allowed and origin:
            own = httpx.URL(f"http://{origin.authority}", raw_path=url.raw_path)
            return own, url.raw_host + origin.signature
        if not self._denied:
            self._denied = True
            grant = (
                "http://self" if host in _SELF else f"{url.scheme}://{url.netloc.decode()[:300]}"
            )
            logger.warning(
                '%s was denied a request; to allow it, add "%s" to its `allowed_outbound_hosts`',
                self._guest.name,
                grant,
            )
        raise HttpError("HTTP-request-denied")

    async def _transfer(
        self,
        request: httpx.Request,
        options: RequestOptions,
        future: FutureResponse,
        transport: httpx.AsyncHTTPTransport,
    ) -> None:
        timeouts = {"connect": _seconds(options.connect), "read": _seconds(options.first_byte)}
        request.extensions.update(timeout=timeouts, trace=HandshakeGuard())
        try:
            await _frame(request, future.upload)
            async with aclosing(await transport.handle_async_request(request)) as response:
                timeouts["read"] = _seconds(options.between_bytes)
                future.head = response.status_code, self._response_fields(response)
                self._guest.wake()
                async for chunk in response.aiter_raw():
                    await future.pipe.send(chunk)
            future.end()
        except Exception as error:
            if isinstance(error, LimitExceeded) and not self._ran_out:
                self._ran_out = True  # Spin's own error has no room for the cause.
                logger.warning("a request of %s failed: %s", self._guest.name, error)
            future.end(_translate(error))

    def _response_fields(self, response: httpx.Response) -> Fields:
        try:
            return Fields(self._guest, received(response.headers.raw), mutable=True).view()
        except LimitExceeded:
            raise HttpError("HTTP-response-header-section-size") from None


class _Content(httpx.AsyncByteStream):
    def __init__(self, body: Pipe | bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if isinstance(self._body, bytes):
            yield self._body
        else:
            async for chunk in self._body:
                yield chunk


async def _frame(request: httpx.Request, body: Pipe | bytes) -> None:
    """Give the length where it is known in time, as many servers refuse a chunked request."""
    if "content-length" in request.headers:
        return
    rarely_has_body = request.method in ("GET", "HEAD", "OPTIONS", "TRACE", "CONNECT")
    if isinstance(body, Pipe) and not rarely_has_body:
        await body.changed.until(body.readable)
    whole = isinstance(body, bytes) or (body.ended and not body.error)
    if rarely_has_body and len(body) == 0:
        request.stream = _Content(b"")
    elif whole:
        request.headers["content-length"] = str(len(body))
    else:
        request.headers["transfer-encoding"] = "chunked"


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else min(nanoseconds / 1e9, 1e9)


def _translate(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return HttpError(*error.code)
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for kind, code in _ERROR_CODES.items():
        if any(isinstance(cause, kind) for cause in causes):
            return HttpError(code)
    return HttpError("internal-error", str(error))
