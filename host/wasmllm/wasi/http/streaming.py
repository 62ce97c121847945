"""wasi:http 0.3, where one kind of request or response goes both ways, and a body is a stream.

Every body passes through a pipe, so any message can be read, sent on or answered with.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from wasmllm.sandbox import Err, Guest, Interface, Ok, Pending, Stream, Variant
from wasmllm.wasi.http.errors import HttpError
from wasmllm.wasi.http.fields import Fields
from wasmllm.wasi.http.messages import (
    OutgoingRequest,
    OutgoingResponse,
    RequestHead,
    RequestOptions,
    Types,
    method_case,
)
from wasmllm.wasi.http.outbound import FutureResponse, Outbound
from wasmllm.wasi.http.pipe import Pipe


@dataclass(frozen=True)
class Body:
    """The reading end. `abandon` ends the transfer, when the guest wants no more of it."""

    pipe: Pipe
    abandon: Callable[[], object]

    def readable(self) -> bool:
        return self.pipe.readable()

    def exhausted(self) -> bool:
        return self.pipe.exhausted()

    def take(self, size: int) -> bytes:
        return self.pipe.take(size)

    def outcome(self) -> Pending:
        """Neither the HTTP server nor the client passes trailers on."""
        pipe = self.pipe
        return Pending(lambda: pipe.ended, lambda: Err(pipe.error.code) if pipe.error else Ok())


class _Filler:
    """Fills a pipe from the guest's stream. It ends well if that and its trailers both do."""

    def __init__(self, guest: Guest, headers: Fields, size_error: str) -> None:
        self.pipe = Pipe(guest)
        self._length = headers.content_length()
        self._limit = guest.limits.response_body_mib << 20
        self._size_error = size_error
        self._written = 0
        self._awaited = 2
        self._error: HttpError | None = None

    def fill(self, contents: Stream | None, trailers: Stream) -> Body:
        trailers.then(self._receive_trailers, lost=lambda: self.finish(False))
        if contents:
            contents.forward(self)
        else:
            self.finish(True)
        return Body(self.pipe, self.pipe.abandon)

    @property
    def abandoned(self) -> bool:
        return self.pipe.abandoned or self.pipe.ended

    def room(self) -> int:
        return self.pipe.room()

    def put(self, data: bytes) -> None:
        self._written += len(data)
        if self._written > self._limit or (
            self._length is not None and self._written > self._length
        ):
            self.pipe.overflow(self._size_error, self._written)
        else:
            self.pipe.put(data)

    def finish(self, complete: bool) -> None:
        if not complete:
            self._error = HttpError("internal-error", "the guest ended before the body did")
        self._awaited -= 1
        if not self._awaited:
            is_short = self._length not in (None, self._written)
            short = HttpError(self._size_error, self._written) if is_short else None
            self.pipe.end(self._error or short)

    def _receive_trailers(self, ending: Ok | Err) -> None:
        if isinstance(ending, Err):
            self._error = _brief(ending.value)
        self.finish(True)


def _brief(code: Variant) -> HttpError:
    """A pipe keeps its error uncharged, so the guest's own text in it is cut short."""
    if code.case == "internal-error" or code.value is None or isinstance(code.value, int):
        return HttpError(code.case, code.value[:500] if isinstance(code.value, str) else code.value)
    return HttpError("internal-error", code.case)


class Options(RequestOptions):
    get_connect_timeout = RequestOptions.connect_timeout
    get_first_byte_timeout = RequestOptions.first_byte_timeout
    get_between_bytes_timeout = RequestOptions.between_bytes_timeout

    def clone(self) -> "Options":
        return replace(self, is_frozen=False)


class Request(OutgoingRequest):
    def __init__(self, guest: Guest, headers: Fields, body: Body, options: Options | None) -> None:
        super().__init__(guest, headers)
        self.contents, self.pipe = body, body.pipe
        self._options = options and replace(options, is_frozen=True)

    @classmethod
    def arriving(cls, guest: Guest, head: RequestHead, pipe: Pipe) -> "Request":
        request = cls(guest, Fields(guest, head.headers), Body(pipe, pipe.abandon), None)
        request._method, request._scheme = method_case(head.method), Variant(head.scheme.upper())
        request._authority, request._path = head.authority, head.path_with_query
        return request

    def get_options(self) -> Options | None:
        return self._options

    get_method = OutgoingRequest.method
    get_path_with_query = OutgoingRequest.path_with_query
    get_scheme = OutgoingRequest.scheme
    get_authority = OutgoingRequest.authority
    get_headers = OutgoingRequest.headers


class Response(OutgoingResponse):
    def __init__(self, guest: Guest, headers: Fields, body: Body, status: int = 200) -> None:
        super().__init__(guest, headers)
        self.contents, self.pipe = body, body.pipe
        self._status = status

    def close(self) -> None:
        self.contents.abandon()
        super().close()

    get_status_code = OutgoingResponse.status_code
    get_headers = OutgoingResponse.headers


class Messages(Types):
    """The constructors and static functions, and the client."""

    def new_request_options(self) -> Options:
        return Options()

    def request_new(
        self, headers: Fields, contents: Stream | None, trailers: Stream, options: Options | None
    ) -> tuple[Request, Pending]:
        body = _Filler(self.guest, headers, "HTTP-request-body-size").fill(contents, trailers)
        return Request(self.guest, headers, body, options), body.outcome()

    def response_new(
        self, headers: Fields, contents: Stream | None, trailers: Stream
    ) -> tuple[Response, Pending]:
        body = _Filler(self.guest, headers, "HTTP-response-body-size").fill(contents, trailers)
        return Response(self.guest, headers, body), body.outcome()

    def request_consume_body(
        self, message: Request | Response, receipt: Stream
    ) -> tuple[Body, Pending]:
        receipt.then(lambda _: None)  # HTTP has no way to tell the sender.
        return message.contents, message.contents.outcome()

    response_consume_body = request_consume_body

    def send(self, request: Request) -> Pending:
        future: FutureResponse = self.guest.host(Outbound).handle(request, request.get_options())

        def response() -> Response | Err:
            if future.head is None:
                return Err(future.pipe.error and future.pipe.error.code)
            status, headers = future.head
            return Response(self.guest, headers, Body(future.pipe, future.stop), status)

        return Pending(future.ready, response, future.stop)


INTERFACES = (
    Interface(
        "wasi:http/types@0.3.0",
        Messages,
        {"fields": Fields, "request": Request, "response": Response, "request-options": Options},
    ),
    Interface("wasi:http/client@0.3.0", Messages, errors={HttpError: lambda error: error.code}),
)
