"""Requests and responses, as wasi:http/types shows them to a guest."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from wasmllm.sandbox import Err, Guest, Ok, Trap, Variant
from wasmllm.waking import Signal
from wasmllm.wasi.http.bodies import FutureTrailers, IncomingBody, OutgoingBody
from wasmllm.wasi.http.fields import TOKEN, Entry, Fields
from wasmllm.wasi.http.pipe import Pipe
from wasmllm.wasi.io import StreamFailure

AUTHORITY = re.compile(r"[\w.~%!$&'()*+,;=:@\[\]-]*", re.ASCII)
_PATH = re.compile(r"[^\x00-\x20\x7f]*")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*")
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH")


@dataclass(frozen=True)
class RequestHead:
    method: str
    scheme: str
    authority: str
    path_with_query: str
    headers: list[Entry]


def method_case(method: str) -> Variant:
    return Variant(method.lower()) if method in _METHODS else Variant("other", method)


class _Incoming:
    def __init__(
        self, guest: Guest, headers: Fields, pipe: Pipe, stop: Callable[[], object]
    ) -> None:
        self._headers = headers
        self._body: IncomingBody | None = IncomingBody(guest, pipe, stop)

    def headers(self) -> Fields:
        return self._headers

    def consume(self) -> IncomingBody:
        body, self._body = self._body, None
        if body is None:
            raise Err
        return body

    def close(self) -> None:
        if self._body:
            self._body.close()


class IncomingRequest(_Incoming):
    outlast_requests = True
    """Without its body. A guest that collects garbage may drop it only some requests later."""

    def __init__(self, guest: Guest, head: RequestHead, pipe: Pipe) -> None:
        super().__init__(guest, Fields(guest, head.headers), pipe, pipe.abandon)
        self._head = head

    def end_request(self) -> None:
        self.close()
        self._body = None

    def method(self) -> Variant:
        return method_case(self._head.method)

    def scheme(self) -> Variant:
        return Variant(self._head.scheme.upper())

    def authority(self) -> str:
        return self._head.authority

    def path_with_query(self) -> str:
        return self._head.path_with_query


class IncomingResponse(_Incoming):
    def __init__(
        self, guest: Guest, status: int, headers: Fields, pipe: Pipe, stop: Callable[[], object]
    ) -> None:
        super().__init__(guest, headers, pipe, stop)
        self._status = status

    def status(self) -> int:
        return self._status


class _Outgoing:
    def __init__(self, guest: Guest, headers: Fields, size_error: str) -> None:
        self.fields = headers.view()
        self.pipe: Pipe | None = None
        """None as long as the guest has not asked for a body."""
        self._guest = guest
        self._size_error = size_error

    def headers(self) -> Fields:
        return self.fields

    def body(self) -> OutgoingBody:
        if self.pipe is not None:
            raise Err
        self.pipe = Pipe(self._guest)
        return OutgoingBody(self._guest, self.pipe, self.fields.content_length(), self._size_error)

    def close(self) -> None:
        if self.pipe is not None:
            self.pipe.abandon()


class OutgoingResponse(_Outgoing):
    def __init__(self, guest: Guest, headers: Fields) -> None:
        super().__init__(guest, headers, "HTTP-response-body-size")
        self._status = 200

    @classmethod
    def with_status(cls, guest: Guest, headers: Fields, status: int) -> "OutgoingResponse":
        """For interfaces that cannot refuse one."""
        response = cls(guest, headers)
        try:
            response.set_status_code(status)
        except Err:
            raise Trap(f"it answered with the status {status}, which HTTP lacks") from None
        return response

    def status_code(self) -> int:
        return self._status

    def set_status_code(self, status: int) -> None:
        if not 100 <= status <= 599:
            raise Err
        self._status = status


class OutgoingRequest(_Outgoing):
    def __init__(self, guest: Guest, headers: Fields) -> None:
        super().__init__(guest, headers, "HTTP-request-body-size")
        self._method = Variant("get")
        self._scheme: Variant | None = None
        self._authority: str | None = None
        self._path: str | None = None
        self._sizes: dict[re.Pattern[str], int] = {}
        self._charge = guest.charge()

    def method(self) -> Variant:
        return self._method

    def set_method(self, method: Variant) -> None:
        self._admit(TOKEN, method.value)
        self._method = method

    def scheme(self) -> Variant | None:
        return self._scheme

    def set_scheme(self, scheme: Variant | None) -> None:
        self._admit(_SCHEME, scheme and scheme.value)
        self._scheme = scheme

    def authority(self) -> str | None:
        return self._authority

    def set_authority(self, authority: str | None) -> None:
        self._admit(AUTHORITY, authority)
        self._authority = authority

    def path_with_query(self) -> str | None:
        return self._path

    def set_path_with_query(self, path: str | None) -> None:
        self._admit(_PATH, path)
        self._path = path

    def _admit(self, syntax: re.Pattern[str], text: str | None) -> None:
        limit = self._guest.limits.headers_kib << 10
        if text is not None and (len(text) > limit or not syntax.fullmatch(text)):
            raise Err
        self._sizes[syntax] = len(text or "")
        self._charge.resize(sum(self._sizes.values()))


@dataclass
class RequestOptions:
    """Time-outs in nanoseconds."""

    connect: int | None = None
    first_byte: int | None = None
    between_bytes: int | None = None
    is_frozen: bool = False

    def connect_timeout(self) -> int | None:
        return self.connect

    def set_connect_timeout(self, duration: int | None) -> None:
        self.connect = self._admit(duration)

    def first_byte_timeout(self) -> int | None:
        return self.first_byte

    def set_first_byte_timeout(self, duration: int | None) -> None:
        self.first_byte = self._admit(duration)

    def between_bytes_timeout(self) -> int | None:
        return self.between_bytes

    def set_between_bytes_timeout(self, duration: int | None) -> None:
        self.between_bytes = self._admit(duration)

    def _admit(self, duration: int | None) -> int | None:
        if self.is_frozen:
            raise Err("immutable")
        return duration


class ResponseOutparam:
    def __init__(self) -> None:
        self.answer: OutgoingResponse | Variant | None = None
        """The response, or the guest's `error-code`."""
        self.changed = Signal()

    def set(self, answer: OutgoingResponse | Variant) -> None:
        self.answer = answer
        self.changed.notify()

    def set_with_body(self, response: OutgoingResponse, pipe: Pipe, guest: Guest) -> None:
        """The event loop hears of it with the body's first bytes, or when the guest pauses.

        Woken now, it would only take the GIL from a guest that is about to write them.
        """
        pipe.changed, self.answer = self.changed, response

        def tell() -> None:
            guest.on_pause = None
            self.changed.notify()

        guest.on_pause = tell


@dataclass(frozen=True)
class Types:
    """The constructors and static functions."""

    guest: Guest

    def new_fields(self) -> Fields:
        return Fields.checked(self.guest, [])

    def fields_from_list(self, entries: list[Entry]) -> Fields:
        return Fields.checked(self.guest, entries)

    def new_outgoing_request(self, headers: Fields) -> OutgoingRequest:
        return OutgoingRequest(self.guest, headers)

    def new_outgoing_response(self, headers: Fields) -> OutgoingResponse:
        return OutgoingResponse(self.guest, headers)

    def new_request_options(self) -> RequestOptions:
        return RequestOptions()

    def response_outparam_set(self, outparam: ResponseOutparam, answer: Ok | Err) -> None:
        pipe = answer.value.pipe if isinstance(answer, Ok) else None
        if pipe is None or pipe.readable():
            outparam.set(answer.value)
        else:
            outparam.set_with_body(answer.value, pipe, self.guest)

    def incoming_body_finish(self, body: IncomingBody) -> FutureTrailers:
        return body.finish()

    def outgoing_body_finish(self, body: OutgoingBody, _trailers: Fields | None) -> None:
        try:
            body.finish()
        finally:
            body.close()

    def http_error_code(self, failure: StreamFailure) -> Variant | None:
        return failure.http_code
