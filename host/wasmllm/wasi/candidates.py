"""Where the two release candidates of WASI 0.2 differ from it. All the rest is WASI 0.2's own."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from wasmllm.sandbox import Err, Guest, Interface, Ok, Record, Trap, Variant
from wasmllm.wasi import filesystem
from wasmllm.wasi.clocks import MonotonicClock
from wasmllm.wasi.http import HttpError, Outbound
from wasmllm.wasi.http.bodies import FutureTrailers, OutgoingBody
from wasmllm.wasi.http.fields import Entry, Fields
from wasmllm.wasi.http.messages import (
    OutgoingRequest,
    OutgoingResponse,
    RequestOptions,
    ResponseOutparam,
    Types,
)
from wasmllm.wasi.http.outbound import FutureResponse
from wasmllm.wasi.io import CHUNK_BYTES, InputStream, OutputStream, Poll, Pollable

_MILLION = 10**6


@dataclass(frozen=True)
class October:
    """0.2.0-rc-2023-10-18, where much that can fail has no way to say so."""

    guest: Guest

    def poll_list(self, pollables: list[Pollable]) -> list[int]:
        return Poll(self.guest).poll(pollables)

    def poll_one(self, pollable: Pollable) -> None:
        pollable.block()

    def subscribe(self, when: int, is_absolute: bool) -> Pollable:
        clock = MonotonicClock(self.guest)
        return clock.subscribe_instant(when) if is_absolute else clock.subscribe_duration(when)

    def output_stream_splice(self, stream: OutputStream, source: InputStream, size: int) -> int:
        try:
            return stream.splice(source, size)
        finally:
            source.close()

    def output_stream_blocking_splice(
        self, stream: OutputStream, source: InputStream, size: int
    ) -> int:
        try:
            return stream.blocking_splice(source, size)
        finally:
            source.close()

    def output_stream_forward(self, stream: OutputStream, source: InputStream) -> int:
        total = 0
        try:
            while True:
                self.guest.pace()
                total += stream.blocking_splice(source, CHUNK_BYTES)
        except Err as error:
            if error.value != "closed":
                raise
        finally:
            source.close()
        return total

    def descriptor_open_at(
        self,
        folder: filesystem.Descriptor,
        lookup: frozenset[str],
        path: str,
        how: frozenset[str],
        access: frozenset[str],
        _modes: frozenset[str],
    ) -> filesystem.Descriptor:
        return folder.open_at(lookup, path, how, access)

    def new_fields(self, entries: Iterable[Entry]) -> Fields:
        return Fields.lenient(self.guest, entries)

    def fields_set(self, fields: Fields, name: str, values: list[bytes]) -> None:
        with suppress(Err):
            fields.set(name, values)

    def fields_delete(self, fields: Fields, name: str) -> None:
        self.fields_set(fields, name, [])

    def fields_append(self, fields: Fields, name: str, value: bytes) -> None:
        with suppress(Err):
            fields.append(name, value)

    def new_outgoing_request(
        self,
        method: Variant,
        path: str | None,
        scheme: Variant | None,
        authority: str | None,
        headers: Fields,
    ) -> OutgoingRequest:
        request = OutgoingRequest(self.guest, headers.clone())
        try:
            request.set_method(method)
            request.set_path_with_query(path)
            request.set_scheme(scheme)
            request.set_authority(authority)
        except Err:
            raise Trap("it made a request whose method or URL is malformed") from None
        return request

    def new_outgoing_response(self, status: int, headers: Fields) -> OutgoingResponse:
        return OutgoingResponse.with_status(self.guest, headers.clone(), status)

    def outgoing_request_write(self, message: OutgoingRequest | OutgoingResponse) -> OutgoingBody:
        return message.body()

    outgoing_response_write = outgoing_request_write

    def outgoing_body_finish(self, body: OutgoingBody, trailers: Fields | None) -> None:
        with suppress(Err):  # The body's reader hears of it.
            Types(self.guest).outgoing_body_finish(body, trailers)

    def response_outparam_set(self, outparam: ResponseOutparam, answer: Ok | Err) -> None:
        is_ok = isinstance(answer, Ok)
        outparam.set(answer.value if is_ok else Variant("internal-error", answer.value.value))

    def future_trailers_get(self, future: FutureTrailers) -> object:
        if (ending := future.ending()) is None:
            return None
        return _translated(ending) if isinstance(ending, Err) else Ok(self.new_fields([]))

    def future_incoming_response_get(self, future: FutureResponse) -> Ok | Err | None:
        found = future.get()
        is_failure = isinstance(found, Ok) and isinstance(found.value, Err)
        return Ok(_translated(found.value)) if found and is_failure else found

    def handle(self, request: OutgoingRequest, given: Record | None) -> FutureResponse:
        options = RequestOptions()
        for name, milliseconds in vars(given or Record()).items():
            if milliseconds is not None:
                setattr(options, name.removesuffix("_timeout_ms"), milliseconds * _MILLION)
        outbound: Outbound = self.guest.host(Outbound)
        return outbound.handle(request, options)


class November:
    """0.2.0-rc-2023-11-10."""

    request_options_connect_timeout_ms = staticmethod(RequestOptions.connect_timeout)
    request_options_set_connect_timeout_ms = staticmethod(RequestOptions.set_connect_timeout)
    request_options_first_byte_timeout_ms = staticmethod(RequestOptions.first_byte_timeout)
    request_options_set_first_byte_timeout_ms = staticmethod(RequestOptions.set_first_byte_timeout)
    request_options_between_bytes_timeout_ms = staticmethod(RequestOptions.between_bytes_timeout)
    request_options_set_between_bytes_timeout_ms = staticmethod(
        RequestOptions.set_between_bytes_timeout
    )
    future_trailers_get = staticmethod(FutureTrailers.ending)


def _error(error: HttpError) -> Variant:
    case = error.code.case
    words = {"URI": "invalid-url", "timeout": "timeout-error", "protocol": "protocol-error"}
    return Variant(next((words[x] for x in words if x in case), "unexpected-error"), str(error))


def _translated(failure: Err) -> Err:
    return Err(_error(HttpError(*failure.value)))


_OCTOBER = "wasi:{}@0.2.0-rc-2023-10-18"
INTERFACES = (
    *(
        Interface(_OCTOBER.format(name), October)
        for name in ("io/poll", "io/streams", "clocks/monotonic-clock", "http/types")
    ),
    Interface(_OCTOBER.format("filesystem/types"), October, {}, {OSError: filesystem.error_code}),
    Interface(_OCTOBER.format("http/outgoing-handler"), October, {}, {HttpError: _error}),
    Interface("wasi:http/types@0.2.0-rc-2023-11-10", November),
)
